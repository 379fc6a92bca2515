"""Samples in a table: a column for each feature, and perhaps some for the targets."""

import contextlib
import itertools
from collections.abc import Hashable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onnxd.messages import StageError, private
from onnxd.runtime.table import Table, find_names
from onnxd.worker.samples import arrays, cells, columns, tables
from onnxd.worker.samples.batches import Samples
from onnxd.worker.samples.context import Context, file_name
from onnxd.worker.samples.tables import Sheet
from onnxd.worker.values import Array

_NUMBER_HINT = "Write the numbers that the model takes, with a point for decimals and no commas."


class _Row(NamedTuple):
    # The features that are numbers and those that are texts, each in the model's order.
    numbers: Array
    texts: tuple[str, ...]
    label: Any
    query: str | None

    def key(self) -> tuple[bytes, Hashable]:
        if self.query is not None:
            return self.query.encode(), None
        identity = self.numbers.tobytes() + repr(self.texts).encode()
        return identity, self.label if isinstance(self.label, str) else None


def read_rows(files: list[Path], context: Context) -> Samples:
    if not context.table:
        message = f"{context.name} is a table, but its columns cannot fill the model's inputs."
        raise StageError("samples", message, context.npz_hint())
    reader = _Reader(context.table, context)
    every = (row for file in files for row in reader.rows(file))
    rows = tables.thinned(every, context.max_rows, _Row.key)
    if reader.refused:
        context.notes.append(
            f"{reader.refused:,} samples were left out, since the model refuses them: they have a "
            "gap where it takes none, or a category that it was not fitted on."
        )
    if not rows:
        kind = "rows that the model takes" if reader.refused else "rows"
        raise StageError("samples", f"{context.name} holds no {kind}.", "Add some, or remove it.")
    numbers, texts, labels, queries = zip(*rows, strict=True)
    inputs = {}
    for kind_columns, array in (
        (reader.number_columns, np.array(numbers)),
        (reader.text_columns, np.array(texts, object)),
    ):
        owners = np.array([reader.table.columns[index].input for index in kind_columns], object)
        for port in context.inputs:
            if port.name in owners:
                row_shape = map(int, (port.shape or ())[1:])
                inputs[port.name] = array[:, owners == port.name].reshape(-1, *row_shape)
    samples = arrays.from_arrays(inputs, context, labels, None if None in queries else queries)
    return replace(samples, table=reader.table)


class _Reader:
    """A table without names takes those of the first file that has a header."""

    def __init__(self, table: Table, context: Context) -> None:
        self.table, self._context, self.refused = table, context, 0
        text_inputs = {port.name for port in context.inputs if port.type == "string"}
        read = [index for index, column in enumerate(table.columns) if column.input]
        self.text_columns = [index for index in read if table.columns[index].input in text_inputs]
        self.number_columns = sorted({*read} - {*self.text_columns})
        in_order = [table.columns[index] for index in (*self.number_columns, *self.text_columns)]
        # The columns in which the model refuses some values, by their place in a `_Row`.
        self._strict = {
            place: column
            for place, column in enumerate(in_order)
            if not column.takes_gaps or column.categories is not None
        }

    def rows(self, path: Path) -> Iterator[_Row]:
        sheet, has_header = self._open(path)
        table = self.table if has_header else _renamed(self.table, [""] * len(self.table.columns))
        places = columns.find_places(path, sheet.header, table, self._context)
        number_places: list[Any] = [places.features[index] for index in self.number_columns]
        text_places: list[Any] = [places.features[index] for index in self.text_columns]
        if has_header and not table.has_names:
            names = [sheet.header[place] for place in places.features if place is not None]
            if len(set(names)) == len(table.columns):
                self.table = _renamed(table, names)
        numeric = [*number_places, *places.targets]
        every_cell = (row[place] for _, row in sheet.rows for place in numeric if place < len(row))
        mark = cells.decimal_mark(every_cell, sheet.delimiter)

        header, last_feature = sheet.header, max(*number_places, *text_places, 0)
        for line, row in self._open(path)[0].rows:
            if len(row) <= last_feature:
                problem = f"has {len(row)} cells under {len(header)} headings"
                raise tables.refuse(path, line, problem, "Complete that row, or remove it.")
            row += [""] * (len(header) - len(row))
            numbers = _numbers(path, line, header, row, number_places, mark)
            texts = tuple(map(self._text, self.text_columns, (row[place] for place in text_places)))
            if self._strict and self._is_refused([*numbers.tolist(), *texts]):
                self.refused += 1
                continue
            targets = [_target(row[place], mark) for place in places.targets]
            label = targets if len(targets) > 1 else next(iter(targets), None)
            yield _Row(
                numbers, texts, label, None if places.group is None else str(row[places.group])
            )

    def _text(self, index: int, cell: Any) -> str:
        column = self.table.columns[index]
        if cells.is_gap(cell) and cell not in (column.like_gaps or column.categories or ()):
            return self.table.gap_text
        return str(cell)

    def _is_refused(self, features: list[Any]) -> bool:
        for place, column in self._strict.items():
            cell = features[place]
            if cell != cell or cell == self.table.gap_text:
                if not column.takes_gaps:
                    return True
            elif column.categories is not None and cell not in column.categories:
                return True
        return False

    def _open(self, path: Path) -> tuple[Sheet, bool]:
        """The table, and whether it names its columns."""
        if path.suffix.lower() in tables.RECORD_SUFFIXES:
            records = tables.records(path)
            first_line, first = next(records, (1, {}))
            every = itertools.chain([(first_line, first)], records)
            keys = [*first]
            if self.table.has_names and path.suffix.lower() == ".jsonl":  # A gap may have no key.
                keys = [*{key: None for _, record in tables.records(path) for key in record}]
            rows = ((line, [*map(record.get, keys)]) for line, record in every)
            return Sheet([key.strip() for key in keys], rows), True
        sheet = self._find_header(path)
        headings = [heading for heading in sheet.header if heading]
        names = [f"column {number}" for number in range(1, len(sheet.header) + 1)]
        if headings == [*map(str, range(len(headings)))]:  # As pandas numbers its columns.
            return sheet, False
        if all(map(cells.could_be_number, sheet.header)) and not self._names_found(sheet.header):
            with_first = itertools.chain([(1, [*sheet.header])], sheet.rows)
            return Sheet(names, with_first, sheet.delimiter), False
        return sheet, True

    def _names_found(self, header: list[str]) -> int:
        return (
            len(find_names(columns.names_read(self.table), header)) if self.table.has_names else 0
        )

    def _find_header(self, path: Path) -> Sheet:
        count = len(self.number_columns) + len(self.text_columns)

        def has_enough_cells(header: list[str]) -> bool:
            is_split = not any(mark in heading for heading in header for mark in ";\t|")
            is_data = any(header) and all(map(cells.could_be_number, header))
            filled = len(header) if is_data else sum(map(bool, header))
            return is_split and filled >= count and not header[0].startswith("sep=")

        # With only some of the names, it is still the header, and the failure names the others.
        for is_header in (
            lambda header: self._names_found(header) == count,
            lambda header: self._names_found(header) > count / 2,
            has_enough_cells,
        ):
            if sheet := tables.table(path, is_header):
                return sheet
        message = f"{file_name(path)} has no line with the model's {count} features."
        raise StageError("samples", message, "Give each feature a column, with a heading.")


def _renamed(table: Table, names: list[str]) -> Table:
    pairs = zip(table.columns, names, strict=True)
    return replace(table, columns=tuple(replace(column, name=name) for column, name in pairs))


def _numbers(
    path: Path, line: int, header: list[str], row: list[Any], places: list[int], mark: str | None
) -> Array:
    if mark == ".":
        with contextlib.suppress(TypeError, ValueError):
            return np.array([row[place] for place in places], np.float64)
    numbers = []
    for place in places:
        try:
            numbers.append(cells.number(row[place], mark))
        except ValueError as why:
            cell, heading = private(repr(str(row[place])[:40])), private(header[place])
            problem = f"has {cell} under {heading}, {why}"
            raise tables.refuse(path, line, problem, _NUMBER_HINT) from None
    return np.array(numbers, np.float64)


def _target(cell: Any, mark: str | None) -> str:
    try:
        return str(cells.number(cell, mark))
    except ValueError:
        return str(cell).strip()
