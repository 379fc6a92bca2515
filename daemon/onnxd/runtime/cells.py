"""A table's cells as the texts or numbers of one input."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .engine import Port
from .table import Column, Table


def _is_gap(cell: Any) -> bool:
    # pandas' NA is unequal to itself too, but has no truth value.
    return cell is None or str(cell != cell) != "False"


def title(column: Column, table: Table) -> str:
    if column.name:
        return f"Column {column.name!r}"
    return f"Column {[other is column for other in table.columns].index(True)}"


class CellReader:
    """Turns the cells of one input's columns into that input, and refuses what the model would."""

    def __init__(self, port: Port, table: Table) -> None:
        self.name, self._table, self._dtype = port.name, table, np.dtype(port.dtype)
        self.columns = table.columns_of(port.name)
        self._shape = (-1, len(self.columns)) if len(port.shape) > 1 else (-1,)
        self._gapless = [place for place, entry in enumerate(self.columns) if not entry.takes_gaps]
        self._categories = {
            place: frozenset(column.categories)
            for place, column in enumerate(self.columns)
            if column.categories is not None
        }

    def read(self, cells: Any) -> Any:
        """`cells` has a row for each row, and this input's columns in their order."""
        array = self._texts(cells) if self._dtype.kind == "O" else self._numbers(cells)
        for place, known in self._categories.items():
            for cell in set(array[:, place].tolist()) - known:
                if cell != self._table.gap_text and not _is_gap(cell):
                    raise self._refusal(place, f"holds {cell!r}, which the model was not fitted on")
        return array.reshape(self._shape)

    def _refusal(self, place: int, problem: str) -> ValueError:
        return ValueError(f"{title(self.columns[place], self._table)} {problem}.")

    def _refuse_gaps(self, is_gap: Any, places: Sequence[int]) -> None:
        if is_gap.any():
            for place in places:
                if is_gap[:, place].any():
                    raise self._refusal(place, "has a gap, and the model takes none there")

    def _texts(self, cells: Any) -> Any:
        gap = self._table.gap_text
        texts = [
            [cell if type(cell) is str else gap if _is_gap(cell) else str(cell) for cell in row]
            for row in cells
        ]
        array = np.array(texts, object)
        if self._gapless:
            self._refuse_gaps(array == gap, self._gapless)
        return array

    def _numbers(self, cells: Any) -> Any:
        if self._dtype.kind == "i" and np.asarray(cells).dtype == self._dtype:
            return np.asarray(cells)  # A float64 would round the largest.
        try:
            array = np.asarray(cells, np.float64)
        except (TypeError, ValueError):
            array = np.array([[self._number(*entry) for entry in enumerate(row)] for row in cells])
        if self._dtype.kind == "f":
            if self._gapless:
                self._refuse_gaps(np.isnan(array), self._gapless)
            return array
        self._refuse_gaps(np.isnan(array), range(len(self.columns)))
        whole = array.astype(self._dtype)
        if (misfits := (whole != array).any(0)).any():
            raise self._refusal(int(misfits.argmax()), f"holds a number that is no {self._dtype}")
        return whole

    def _number(self, place: int, cell: Any) -> float:
        try:
            return float(cell)
        except (TypeError, ValueError):
            if isinstance(cell, str) and not cell.strip():
                return math.nan
            if not isinstance(cell, str | Sequence | np.ndarray) and _is_gap(cell):
                return math.nan
            raise self._refusal(place, f"holds {cell!r:.40}, which is no number") from None
