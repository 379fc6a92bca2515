"""A caller's rows as a graph's inputs: a DataFrame, dicts, columns or an array."""

import functools
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from .cells import CellReader, title
from .dtypes import DTYPES, FOR_GRAPH, Dtype, dtypes_of
from .engine import Port
from .table import Table, find_names

_MAX_NAMES_IN_ERROR = 10
_MAX_REMEMBERED_HEADERS = 64
_CELL_TYPES = (str, int, float, np.generic)


def is_one_row(rows: Any) -> bool:
    """Whether this is a dict of cells and not of columns, or the only cell of a row."""
    if not isinstance(rows, Mapping):
        return isinstance(rows, str)
    return any(value is None or isinstance(value, _CELL_TYPES) for value in rows.values())


def _listed(names: Sequence[Any]) -> str:
    more = ", …" if len(names) > _MAX_NAMES_IN_ERROR else ""
    return ", ".join(map(repr, names[:_MAX_NAMES_IN_ERROR])) + more


class RowReader:
    def __init__(self, table: Table, ports: Sequence[Port]) -> None:
        self._table, self._has_names = table, table.has_names
        self._inputs = [CellReader(port, table) for port in ports]
        self._names = [column.name for column in table.columns if column.input]
        # For each input, the positions of its columns in a row that has the model's own order.
        self._own_positions = [
            [place for place, column in enumerate(table.columns) if column.input == port.name]
            for port in ports
        ]
        self._positions_by_header: dict[tuple[Any, ...], list[list[int]]] = {}
        self._minds_dtypes = table.reads_dtypes or any(c.needs_float64 for c in table.columns)
        self._dtype_row = functools.lru_cache(_MAX_REMEMBERED_HEADERS)(self._in_own_order)

    def read(self, rows: Any) -> dict[str, Any]:
        """Arrays by input name. There are none if there is no row."""
        if isinstance(rows, np.ndarray) and not rows.dtype.names:
            parts = self._from_array(rows)
        elif isinstance(rows, Mapping):
            parts = self._from_columns(rows)
        elif hasattr(rows, "columns"):
            parts = self._from_frame(rows)
        elif isinstance(rows, np.ndarray):
            parts = self._from_columns({name: rows[name] for name in rows.dtype.names or ()})
        else:
            rows = list(rows)
            is_dicts = bool(rows) and isinstance(rows[0], Mapping)
            parts = self._from_dicts(rows) if is_dicts else self._from_array(np.array(rows, object))
        if not len(parts[0]):
            return {}
        pairs = zip(self._inputs, parts, strict=True)
        arrays = {model_input.name: model_input.read(cells) for model_input, cells in pairs}
        if self._minds_dtypes and {*(dtypes := dtypes_of(rows))} != {Dtype.FLOAT64}:
            row = self._dtype_row(self._header(rows), tuple(dtypes))
            if self._table.reads_dtypes:
                arrays[DTYPES] = row.repeat(len(parts[0]), 0)
        return arrays

    def _header(self, rows: Any) -> tuple[Any, ...]:
        """The names of the rows' columns. Empty if they are in the model's own order."""
        if isinstance(rows, Mapping):
            return tuple(rows)
        if not hasattr(rows, "columns"):
            return (rows.dtype.names or ()) if isinstance(rows, np.ndarray) else ()
        header = tuple(np.asarray(rows.columns).tolist())
        # pandas numbers the columns of an array. But numbers may also be the model's own names.
        is_numbered = header == tuple(range(len(header)))
        if not self._has_names or (is_numbered and not {*map(str, header)} >= {*self._names}):
            return ()
        return header

    def _in_own_order(self, header: tuple[Any, ...], dtypes: tuple[Dtype, ...]) -> Any:
        """A row of the input `dtypes`. It refuses those whose answers the graph cannot give."""
        columns = self._table.columns
        if header:
            found = find_names([column.name for column in columns], header)
            by_name = {name: dtypes[position] for name, position in found.items()}
            by_input = dict(zip(header, dtypes, strict=True))
            dtypes = tuple(
                by_name.get(column.name, by_input.get(column.input, Dtype.FLOAT64))
                for column in columns
            )
        row = np.broadcast_to(np.array(dtypes, np.int32), (1, len(columns)))
        for column, dtype in zip(columns, row[0], strict=True):
            is_refused = dtype != Dtype.FLOAT64 if column.needs_float64 else dtype == Dtype.FLOAT16
            if column.input and is_refused:
                raise ValueError(
                    f"{title(column, self._table)} has a narrow dtype, in which scikit-learn "
                    "rounds otherwise than this version can. Give that column as float64."
                )
        return FOR_GRAPH[row]

    def _positions(self, header: tuple[Any, ...]) -> list[list[int]]:
        """For each input, where its columns are in the header."""
        if known := self._positions_by_header.get(header):
            return known
        if not self._has_names:
            raise ValueError(
                "The model's columns have no names. Give each row as a list, in the model's order."
            )
        found = find_names(self._names, header)
        if missing := [name for name in self._names if name not in found]:
            raise ValueError(f"These columns are missing, or are there twice: {_listed(missing)}.")
        if len(self._positions_by_header) > _MAX_REMEMBERED_HEADERS:
            self._positions_by_header.clear()
        positions = [[found[column.name] for column in entry.columns] for entry in self._inputs]
        self._positions_by_header[header] = positions
        return positions

    def _from_array(self, rows: Any) -> list[Any]:
        width = len(self._table.columns)
        if rows.ndim == 1 and (width == 1 or not len(rows)):
            rows = rows.reshape(-1, width)
        if rows.ndim != 2 or rows.shape[1] != width:
            raise ValueError(
                f"Give a list of rows, each with the model's {width} columns. "
                f"These have the shape {list(rows.shape)}."
            )
        if len(self._own_positions[0]) == width:
            return [rows]
        return [rows[:, positions] for positions in self._own_positions]

    def _from_frame(self, frame: Any) -> list[Any]:
        cells = frame.to_numpy()
        if not (header := self._header(frame)):
            return self._from_array(cells)
        return [cells[:, positions] for positions in self._positions(header)]

    def _from_dicts(self, rows: list[Mapping[Any, Any]]) -> list[Any]:
        parts: list[list[Any]] = [[] for _ in self._inputs]
        for row in rows:
            cells = tuple(row.values())
            for part, positions in zip(parts, self._positions(tuple(row)), strict=True):
                picked = itemgetter(*positions)(cells)
                part.append(picked if len(positions) > 1 else (picked,))
        return parts

    def _from_columns(self, columns: Mapping[Any, Any]) -> list[Any]:
        """By the names of the columns, or else by those of the graph's inputs."""
        has_inputs = all(model_input.name in columns for model_input in self._inputs)
        if has_inputs and not (self._has_names and columns.keys() >= {*self._names}):
            return [
                np.asarray(columns[entry.name]).reshape(-1, len(entry.columns))
                for entry in self._inputs
            ]
        positions, values = self._positions(tuple(columns)), list(columns.values())
        cells = {
            place: np.array(list(_cells_of(values[place])), object).ravel()
            for places in positions
            for place in places
        }
        if len(lengths := sorted({*map(len, cells.values())})) > 1:
            raise ValueError(f"The columns differ in length, from {lengths[0]} to {lengths[-1]}.")
        return [np.stack([cells[place] for place in places], 1) for places in positions]


def _cells_of(column: Any) -> Any:
    """`DataFrame.to_dict()` gives each column as a dict."""
    return column.values() if isinstance(column, Mapping) else column
