"""Find a model's features, and the targets, among the columns of a table of samples."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from onnxd.messages import Port, StageError, private
from onnxd.runtime.table import Column, Table, find_names
from onnxd.worker.errors import listed
from onnxd.worker.samples import labels
from onnxd.worker.samples.context import Context, file_name

_TARGET = re.compile(r"(label|target)s?([-_ :.].+|\d+)?")
# These are targets only where there are too many columns, since features have such names too.
_MAYBE_TARGET = re.compile(rf"({'|'.join(labels.COLUMNS)}|tag)([-_ :.].+|\d+)?")
_GROUP = ("query", "query_id", "qid")
_NO_FEATURE = (
    *("", "id", "index", "unnamed: 0", "__index_level_0__", "date", "datetime", "timestamp"),
    *_GROUP,
)
_MAX_COLUMNS = 100_000


class Places(NamedTuple):
    """Positions in a table's header."""

    # For each of the model's columns. None where the model does not read it.
    features: list[int | None]
    targets: list[int]
    # The query that a row belongs to.
    group: int | None


def row_size(port: Port) -> int | None:
    """How many cells a row of this input holds, if that is fixed."""
    if not port.shape or "(" in port.type:  # A scalar, a sequence or a map.
        return None
    sizes = [size for size in port.shape[1:] if isinstance(size, int)]
    return math.prod(sizes) if len(sizes) == len(port.shape) - 1 else None


def table_of(inputs: Sequence[Port]) -> Table | None:
    """The columns of a graph that has one input, or else one input for each column."""
    sizes = [row_size(port) or 0 for port in inputs]
    if len(inputs) == 1 and 0 < sizes[0] <= _MAX_COLUMNS:
        return Table(columns=(Column(name="", input=inputs[0].name),) * sizes[0])
    if set(sizes) == {1}:
        return Table(columns=tuple(Column(name=port.name, input=port.name) for port in inputs))
    return None


def names_read(table: Table) -> list[str]:
    return [column.name for column in table.columns if column.input]


def find_places(path: Path, header: list[str], table: Table, context: Context) -> Places:
    lowered = [heading.lower() for heading in header]
    class_names = [labels.plain(name) for name in labels.class_names(context.label_names)]
    plain = [labels.plain(heading) for heading in header]
    targets = [*map(plain.index, class_names)] if set(class_names) <= set(plain) else []
    if table.has_names:
        found = _by_name(path, header, table)
        features = [found[column.name] if column.input else None for column in table.columns]
        taken = {*found.values()}
    else:
        features = [*_by_order(path, header, len(table.columns), targets)]
        taken = {place for place in features if place is not None}
    others = [place for place in range(len(header)) if place not in taken]
    if taken & {*targets}:  # Classes may have the names of features.
        targets = []
    targets = targets or [place for place in others if _MAYBE_TARGET.fullmatch(lowered[place])]
    spare = [place for place in others if lowered[place] not in _NO_FEATURE]
    expects_target = context.label_names or context.task == "regress"
    if not targets and table.has_names and expects_target and len(spare) == 1:
        targets = spare

    def named(places: Sequence[int | None]) -> str:
        names = [header[place] for place in places if place is not None]
        return private(listed(names, 4)) if names else "none"

    context.notes.append(
        f"The features are the columns {named(features)}; the targets, {named(targets)}."
    )
    return Places(features, targets, next((i for i in others if lowered[i] in _GROUP), None))


def _by_name(path: Path, header: list[str], table: Table) -> dict[str, int]:
    found = find_names([column.name for column in table.columns], header)
    if missing := [name for name in names_read(table) if name not in found]:
        message = f"{file_name(path)} lacks these columns, or has them twice: {listed(missing)}."
        raise StageError("samples", message, "Give it one column for each of the model's features.")
    return found


def _by_order(path: Path, header: list[str], count: int, targets: list[int]) -> list[int]:
    lowered = [heading.lower() for heading in header]
    features = [
        place
        for place, name in enumerate(lowered)
        if place not in targets and name not in _NO_FEATURE and not _TARGET.fullmatch(name)
    ]
    if len(features) > count:
        features = [place for place in features if not _MAYBE_TARGET.fullmatch(lowered[place])]
    if len(features) != count:
        last = private(listed([repr(header[place]) for place in features[-3:]]))
        problem = f"has {len(features)} features, ending in {last}; the model takes {count}"
        hint = 'Name a target\'s column "target", or "target_…", and remove the others.'
        raise StageError("samples", f"{file_name(path)} {problem}.", hint)
    return features
