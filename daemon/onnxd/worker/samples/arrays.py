"""Samples in an .npz: one array per input, rows first, and optionally `labels`."""

import hashlib
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnxd.messages import StageError, private
from onnxd.worker.samples import npz, tables
from onnxd.worker.samples.batches import Samples
from onnxd.worker.samples.context import Context
from onnxd.worker.samples.labels import COLUMNS, read_labels
from onnxd.worker.values import Values, nan_rows


def read_arrays(path: Path, context: Context) -> Samples:
    arrays = npz.open_arrays(path)
    spare = [name for name in arrays if name not in (port.name for port in context.inputs)]
    needed = len(context.inputs) - len(context.defaults)

    def take(names: Sequence[str]) -> Any:
        found = (name for name in names if name in spare and len(arrays) > needed)
        return next(map(arrays.pop, found), None)

    labels, groups = take(COLUMNS), take(("groups", "query_id", "qid"))
    count, rows = _rows_to_read(arrays, context, labels, groups)

    def thin(array: Any) -> Any:
        return array[rows] if len(rows) < count and np.shape(array)[:1] == (count,) else array

    arrays = {name: thin(array) for name, array in arrays.items()}
    return from_arrays(arrays, context, thin(labels), thin(groups))


def _rows_to_read(
    arrays: Values, context: Context, labels: Any, groups: Any
) -> tuple[int, Sequence[int]]:
    """How many rows there are, and those to read: all of a small file, a draw from a large one."""
    shapes = {port.name: port.shape for port in context.inputs}
    batches = [a for name, a in arrays.items() if a.ndim and a.shape != shapes.get(name)]
    count = min(map(len, batches), default=0)
    size = sum(array.nbytes for array in batches)
    if not context.max_rows or not count or size <= npz.MAX_LOADED_BYTES:
        return count, range(count)
    is_class = np.shape(labels) in ((count,), (count, 1)) and labels.dtype.kind != "f"

    def key(row: int) -> tuple[bytes, Hashable]:
        if np.shape(groups) == (count,):
            return groups[row].tobytes(), None
        return row.to_bytes(8, "little"), labels[row].tobytes() if is_class else None

    limit = max(context.max_rows // 2, npz.MAX_LOADED_BYTES * count // size)
    return count, tables.thinned(range(count), limit, key)


def from_arrays(arrays: Values, context: Context, labels: Any, groups: Any) -> Samples:
    ports = {
        p.name: p for p in context.inputs if p.name in arrays or p.name not in context.defaults
    }
    if len(arrays) == len(ports) == 1:  # There is only one thing that it can mean.
        arrays = dict(zip(ports, arrays.values(), strict=True))
    if absent := [name for name in ports if name not in arrays]:
        found = ", ".join(f"{private(name)} {list(a.shape)}" for name, a in arrays.items())
        message = f"{context.name} lacks {', '.join(absent)}; it holds {found or 'nothing'}."
        raise StageError("samples", message, context.npz_hint())

    def extra_axes(name: str) -> int:
        shape = ports[name].shape
        return 0 if shape is None else arrays[name].ndim - len(shape)

    # Rows of whole inputs, as for a model without a batch axis; else rows along the batch axis.
    stacked = [name for name in ports if extra_axes(name) == 1]
    count = (
        len(arrays[stacked[0]])
        if stacked
        else max((len(arrays[n]) for n in ports if arrays[n].ndim), default=1)
    )
    rowed = []
    for name, port in ports.items():
        array = arrays[name]
        tail = array.shape[1:]
        wanted = (port.shape or ())[0 if name in stacked else 1 :]
        fits = len(tail) == len(wanted) and all(
            a == b or isinstance(a, str) for a, b in zip(wanted, tail, strict=True)
        )
        if port.shape is not None and not fits:
            message = (
                f'"{name}" in {context.name} has shape {list(array.shape)}, '
                f"but the model takes {list(port.shape)}."
            )
            raise StageError("samples", message, context.npz_hint())
        if array.ndim and len(array) == count:
            rowed.append(name)
        elif array.ndim and array.shape != port.shape:  # Else it is one value for all rows.
            message = f'"{name}" in {context.name} has {len(array)} rows, and another has {count}.'
            raise StageError("samples", message, context.npz_hint())

    def feeds(rows: list[int]) -> Values:
        picked = {n: arrays[n][rows[0] if n in stacked else rows] for n in rowed}
        return {name: picked.get(name, arrays[name]) for name in ports}

    labels = None if isinstance(labels, np.ndarray) and not labels.ndim else labels
    for what, column in (("labels", labels if context.classes else None), ("groups", groups)):
        if column is not None and len(column) != count:
            message = f"{context.name} has {len(column)} {what} for {count} samples."
            raise StageError("samples", message, "Give one for each sample, or none.")
    identities = [
        hashlib.sha256(b"".join(arrays[name][row].tobytes() for name in rowed)).digest()
        for row in range(count)
    ]
    holed = [nan_rows(arrays[name]) for name in rowed if count and arrays[name].dtype.kind == "f"]
    return Samples(
        identities,
        feeds,
        read_labels(labels, context) if labels is not None and len(labels) == count else None,
        one_at_a_time=bool(stacked),
        groups=None if groups is None else list(map(str, groups)),
        with_nan=np.flatnonzero(np.any(holed, 0)).tolist(),
    )
