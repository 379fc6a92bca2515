"""Rows on which a conversion is likeliest to be wrong: at thresholds, with gaps, and unseen."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from onnxd.runtime.dtypes import DTYPES, Dtype
from onnxd.worker.export.tables.encoders import is_textual
from onnxd.worker.export.tables.forest import Splits
from onnxd.worker.export.tables.graph import (
    GAP_TEXT,
    NUMBERS,
    STRINGS,
    Feature,
    Graph,
    Origin,
    RawColumn,
)
from onnxd.worker.values import Array, Values

# A walk down a tree ends at each node with this chance, so that the upper splits are tried too.
_CHANCE_TO_STOP = 0.1
_ODD_CELL_SHARE = 0.2
_DTYPE_MIXES = 4
# Where a step is not exact to the last bit, a row keeps this far from a threshold.
_INEXACT_DISTANCE = 1e-5
# Trees that only test for a gap have thresholds beyond this, and the libraries refuse such values.
_MAX_VALUE = 1e30


def _beside(thresholds: Array, origin: Origin, rng: np.random.Generator) -> Array:
    """For each threshold, the value itself or a neighbour among the doubles or the float32s."""
    if not origin.is_exact:
        distances = _INEXACT_DISTANCE * np.maximum(np.abs(thresholds), 1)
        return np.asarray(thresholds + rng.choice([-1, 1], len(thresholds)) * distances)
    floats = thresholds.astype(np.float32)
    choices = [thresholds, floats]
    choices += [
        np.nextafter(base, base.dtype.type(end)) for base in choices for end in (-np.inf, np.inf)
    ]
    return np.choose(rng.integers(len(choices), size=len(thresholds)), choices)


def _fits_float32(column: RawColumn) -> bool:
    if column.is_pandas_category or column.holds_objects or column.input == STRINGS:
        return False
    if column.needs_float64:
        return False
    cells = [column.filler, *column.categories]
    return not is_textual(cells) and np.array_equal(np.array(cells, np.float32), cells)


class RowMaker:
    def __init__(self, graph: Graph, features: Sequence[Feature], splits: Splits) -> None:
        self._graph, self._splits, self._rng = graph, splits, np.random.default_rng(20263)
        self.columns = [column for column in graph.columns if column.input]
        for index, tested in splits.categories.items():
            if (origin := features[index].origin) and not origin.column.categories:
                origin.column.categories = [*range(max(tested, default=0) + 1)]
        # The features that can be given any value, through their column.
        self._origins = {
            index: feature.origin
            for index, feature in enumerate(features)
            if feature.origin and not feature.origin.column.categories
        }
        self._usual = {column: self._usual_cells(column) for column in self.columns}

    def _usual_cells(self, column: RawColumn) -> Array:
        """Its categories, fitted values, values around its thresholds, or small scaled values."""
        if column.categories:
            return np.array(column.categories, object if column.input == STRINGS else float)
        if column.fitted_cells:
            return np.concatenate(column.fitted_cells)
        low, high = (-2, 2) if column.is_centred else (0.05, 1)
        small = self._rng.uniform(low, high, 256)
        for index, origin in self._origins.items():
            if origin.column is column:
                tested = self._splits.thresholds[self._splits.features == index]
                if len(tested := tested[np.abs(tested) < _MAX_VALUE]):
                    spread = tested.std() or 1
                    small = self._rng.choice(tested, 256) + self._rng.normal(0, spread / 10, 256)
                raw = origin.to_raw(small)
                return raw if origin.is_exact else raw.clip(min=0)
        return small

    def usual(self, count: int) -> dict[RawColumn, Array]:
        return {column: self._rng.choice(cells, count) for column, cells in self._usual.items()}

    def at_thresholds(self, count: int) -> dict[RawColumn, Array]:
        """Each row walks down one tree, with a value at or beside each threshold on its way."""
        cells, splits, rng = self.usual(count), self._splits, self._rng
        rows = np.arange(count if len(splits.roots) else 0)
        nodes = rng.choice(splits.roots, len(rows))
        while len(rows):
            thresholds, features = splits.thresholds[nodes], splits.features[nodes]
            goes_left = rng.random(len(rows)) < 0.5
            for index in self._origins.keys() & set(features.tolist()):
                origin = self._origins[index]
                is_set = (features == index) & (np.abs(thresholds) < _MAX_VALUE)
                values = _beside(thresholds[is_set], origin, rng)
                cells[origin.column][rows[is_set]] = origin.to_raw(values)
                goes_left[is_set] = values <= thresholds[is_set]
            nodes = np.where(goes_left, splits.left[nodes], splits.right[nodes])
            goes_on = (nodes >= 0) & (rng.random(len(rows)) > _CHANCE_TO_STOP)
            rows, nodes = rows[goes_on], nodes[goes_on]
        return cells

    def with_cells(self, count: int, odd: dict[RawColumn, Any]) -> dict[RawColumn, Array]:
        """Usual rows, with a column's `odd` cell in some of them, and in the first row all."""
        cells = self.usual(count)
        for column, cell in odd.items():
            is_odd = self._rng.random(count) < _ODD_CELL_SHARE
            is_odd[0] = True
            cells[column][is_odd] = cell
        return cells

    def gaps(self) -> dict[RawColumn, Any]:
        return {column: GAP_TEXT if column.input == STRINGS else np.nan for column in self.columns}

    def unseen(self) -> dict[RawColumn, Any]:
        return {
            column: "An unseen category" if column.input == STRINGS else max(column.categories) + 1
            for column in self.columns
            if column.categories and not isinstance(column.categories[0], bool)
        }

    def zeros(self) -> dict[RawColumn, Any]:
        """A sparse matrix or an option may give zero a meaning of its own."""
        inexact = {origin.column for origin in self._origins.values() if not origin.is_exact}
        return {
            column: 0 for column in self.columns if not column.categories and column not in inexact
        }

    def dtype_mixes(self) -> Iterator[Array]:
        """A Dtype for each column: float32 wherever it can be, and then some others among them."""
        columns = self._graph.columns
        widest = np.array([Dtype.FLOAT32 if _fits_float32(c) else Dtype.FLOAT64 for c in columns])
        is_frame = any(column.name for column in columns)
        if is_frame or (widest == Dtype.FLOAT32).all():
            yield widest
        is_free = (widest == Dtype.FLOAT32) & [not column.categories for column in columns]
        for _ in range(_DTYPE_MIXES if is_frame else 0):
            is_small = is_free & (self._rng.random(len(columns)) < 0.5)
            mix = np.where(is_small, Dtype.SMALL_INTEGER, widest)
            mix[self._rng.integers(len(columns))] = Dtype.FLOAT64
            yield mix

    def narrow_feeds(self, cells: dict[RawColumn, Array], dtypes: Array) -> Values:
        """The cells as those dtypes hold them. A gap is lost in a column of whole numbers."""
        held = dict(cells)
        for column, dtype in zip(self._graph.columns, dtypes, strict=True):
            if column.input and dtype == Dtype.FLOAT32:
                held[column] = cells[column].astype(np.float32).astype(float)
            elif column.input and dtype == Dtype.SMALL_INTEGER:
                held[column] = np.nan_to_num(cells[column]).round().clip(-(2**15), 2**15 - 1)
        count = len(next(iter(cells.values())))
        return self.feeds(held) | {DTYPES: np.tile(dtypes.astype(np.int32), (count, 1))}

    def feeds(self, cells: dict[RawColumn, Array]) -> Values:
        return {
            name: np.stack([cells[column] for column in columns], 1)
            for name in (NUMBERS, STRINGS)
            if (columns := self._graph.columns_of(name))
        }
