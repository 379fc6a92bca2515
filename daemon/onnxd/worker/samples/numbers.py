"""Samples in a table of numbers: a column for each feature, and perhaps some for the targets."""

import itertools
import math
import re
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from onnxd.messages import StageError, private
from onnxd.worker.errors import listed
from onnxd.worker.samples import arrays, labels, tables
from onnxd.worker.samples.batches import Samples
from onnxd.worker.samples.context import Context, file_name
from onnxd.worker.values import Array

_TARGET = re.compile(r"(label|target)s?([-_ :.].+|\d+)?")
# These are targets only where there are too many columns, since features have such names too.
_MAYBE_TARGET = re.compile(rf"({'|'.join(labels.COLUMNS)}|tag)([-_ :.].+|\d+)?")
_GROUP = ("query", "query_id", "qid")
_NO_FEATURE = ("", "id", "index", "unnamed: 0", "date", "datetime", "timestamp", *_GROUP)
_MISSING = ("", "na", "n/a", "null", "none", "#n/a")
# Features, labels, and the query that the row belongs to.
_Row = tuple[Array, Any, str | None]


def read_numbers(files: list[Path], context: Context) -> Samples:
    def key(row: _Row) -> tuple[bytes, Hashable]:
        features, label, query = row
        if query is not None:
            return query.encode(), None
        return features.tobytes(), label if isinstance(label, str) else None

    sizes = [_size(port.shape, context) for port in context.inputs]
    every = (row for file in files for row in _rows(file, context, sum(sizes)))
    rows = tables.thinned(every, context.max_rows, key)
    if not rows:
        raise StageError("samples", f"{context.name} holds no rows.", "Add some, or remove it.")
    features, given, groups = zip(*rows, strict=True)
    parts = np.split(np.array(features), np.cumsum(sizes)[:-1], axis=1)
    inputs = {
        port.name: part.reshape(-1, *map(int, (port.shape or ())[1:]))
        for port, part in zip(context.inputs, parts, strict=True)
    }
    return arrays.from_arrays(inputs, context, given, None if None in groups else groups)


def _size(shape: tuple[int | str, ...] | None, context: Context) -> int:
    sizes = [dim for dim in (shape or ("?", "?"))[1:] if isinstance(dim, int)]
    if not shape or len(sizes) < len(shape) - 1:
        message = f"{context.name} is a table, but the model's rows have no fixed length."
        raise StageError("samples", message, context.npz_hint())
    return math.prod(sizes)


def _number(cell: Any) -> float:
    text = str(cell).strip().lower().replace("\N{MINUS SIGN}", "-")
    known = {"true": 1.0, "false": 0.0} | dict.fromkeys(_MISSING, math.nan)
    # A comma before three digits could also separate thousands.
    decimal = text if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text) else text.replace(",", ".")
    return known[text] if text in known else float(decimal)


def _is_number(cell: str) -> bool:
    return cell in _MISSING or bool(re.fullmatch(r"[-+]?[\d.,]+(e[-+]?\d+)?|nan", cell))


def _table(path: Path, count: int) -> tuple[list[str], Iterator[tuple[int, list[Any]]]]:
    if path.suffix.lower() == ".jsonl":
        records = tables.json_records(path)
        first_line, first = next(records, (1, {}))
        if not first:
            return [], iter(())
        every = itertools.chain([(first_line, first)], records)
        return list(first), ((line, [record.get(key) for key in first]) for line, record in every)

    def is_header(cells: list[str]) -> bool:
        is_split = not any(re.search("[;\t|]", cell) for cell in cells)
        named = len(cells) if all(map(_is_number, cells)) and any(cells) else sum(map(bool, cells))
        return is_split and named >= count and not cells[0].startswith("sep=")

    if not (found := tables.table(path, is_header)):
        message = f"{file_name(path)} has no line with the model's {count} features."
        raise StageError("samples", message, "Give each feature a column, in the model's order.")
    header, rows = found
    headings = [cell for cell in header if cell]
    is_counting = headings == [*map(str, range(len(headings)))]  # As pandas names its columns.
    if all(map(_is_number, header)) and not is_counting:  # There is no header.
        names = [f"column {number}" for number in range(1, len(header) + 1)]
        return names, itertools.chain([(1, header)], rows)
    return header, rows


def _columns(path: Path, header: list[str], context: Context, count: int) -> tuple[list[int], ...]:
    """The features' columns, in the model's order, and the targets' columns."""
    names = [labels.plain(name) for name in labels.class_names(context.label_names)]
    plain = [labels.plain(name) for name in header]
    targets = [plain.index(name) for name in names] if set(names) <= set(plain) else []
    inputs = [port.name.lower() for port in context.inputs]
    if len(inputs) == count > 1 and set(inputs) <= set(header):
        features = [*map(header.index, inputs)]
    else:
        features = [
            index
            for index, name in enumerate(header)
            if index not in targets and name not in _NO_FEATURE and not _TARGET.fullmatch(name)
        ]
        if len(features) > count:
            features = [index for index in features if not _MAYBE_TARGET.fullmatch(header[index])]
        if len(features) != count or len(inputs) > 1:
            last = private(listed([repr(header[index]) for index in features[-3:]]))
            problem = f"has {len(features)} features, ending in {last}; the model takes {count}"
            hint = 'Name a target\'s column "target", or "target_…", and remove the others.'
            if len(inputs) > 1:
                hint = f"Name a column after each input. Or: {context.npz_hint()}"
            raise StageError("samples", f"{file_name(path)} {problem}.", hint)
    others = (index for index in range(len(header)) if index not in features)
    targets = targets or [index for index in others if _MAYBE_TARGET.fullmatch(header[index])]

    def named(columns: list[int]) -> str:
        return private(listed([header[index] for index in columns], 4)) if columns else "none"

    context.notes.append(
        f"The features are the columns {named(features)}; the targets, {named(targets)}."
    )
    return features, targets


def _rows(path: Path, context: Context, count: int) -> Iterator[_Row]:
    header, rows = _table(path, count)
    features, targets = _columns(path, header, context, count)
    groups = [i for i, name in enumerate(header) if name in _GROUP and i not in features]
    for line, cells in rows:
        if len(cells) <= max(features):
            problem = f"has {len(cells)} cells under {len(header)} headings"
            raise tables.refuse(path, line, problem, "Complete that row, or remove it.")
        cells += [""] * (len(header) - len(cells))
        try:
            numbers = np.array([cells[index] for index in features], np.float64)
        except (TypeError, ValueError):
            numbers = np.array([_cell(path, line, header[i], cells[i]) for i in features])
        given: list[Any] = [_target(cells[index]) for index in targets]
        label = given if len(given) > 1 else next(iter(given), None)
        yield numbers, label, str(cells[groups[0]]) if groups else None


def _cell(path: Path, line: int, column: str, cell: Any) -> float:
    try:
        return _number(cell)
    except ValueError:
        problem = (
            f"has {private(repr(str(cell)[:40]))} under {private(column)}, which is no plain number"
        )
        hint = "Write the numbers that the model takes, with a point for decimals and no commas."
        raise tables.refuse(path, line, problem, hint) from None


def _target(cell: Any) -> str:
    try:
        return str(_number(cell))
    except ValueError:
        return str(cell).strip()
