"""Samples in an .npz: one array per input, rows first, and optionally `labels`."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnxd.messages import Port, StageError, private
from onnxd.worker.samples import npz, tables
from onnxd.worker.samples.batches import Samples
from onnxd.worker.samples.context import Context
from onnxd.worker.samples.labels import COLUMNS, read_labels
from onnxd.worker.values import Array, Values, nan_rows

# Of a large file, at least so many rows of each rare label are read, if it has that many.
_ROWS_OF_A_RARE_LABEL = 50
_MAX_RARE_ROWS = 1000


def read_arrays(path: Path, context: Context) -> Samples:
    arrays = npz.open_arrays(path)
    input_names = {port.name for port in context.inputs}
    needed = len(context.inputs) - len(context.defaults)

    def pop_first(names: Sequence[str]) -> Any:
        for name in names:
            if name in arrays and name not in input_names and len(arrays) > needed:
                return arrays.pop(name)
        return None

    labels, groups = pop_first(COLUMNS), pop_first(("groups", "query_id", "qid"))
    count, rows = _rows_to_read(arrays, context, labels, groups)

    def thin(array: Any) -> Any:
        if rows is None or np.shape(array)[:1] != (count,):
            return array
        return npz.take_rows(array, rows)

    arrays = {name: thin(array) for name, array in arrays.items()}
    return from_arrays(arrays, context, thin(labels), thin(groups))


def _rows_to_read(
    arrays: Values, context: Context, labels: Any, groups: Any
) -> tuple[int, Array | None]:
    """How many rows there are, and a draw from them if the file is too large to use whole."""
    shapes = {port.name: port.shape for port in context.inputs}
    batches = [array for name, array in arrays.items() if array.shape not in ((), shapes.get(name))]
    count = min(map(len, batches), default=0)
    size = sum(array.nbytes for array in batches)
    if not context.max_rows or size <= npz.MAX_LOADED_BYTES or count <= context.max_rows:
        return count, None
    if np.shape(groups) == (count,):
        kept = tables.thinned(
            range(count), context.max_rows, lambda row: (groups[row].tobytes(), None)
        )
        return count, np.array(kept, int)
    rows = np.random.default_rng(0).choice(count, context.max_rows, replace=False)
    if np.shape(labels)[:1] == (count,):
        return count, np.union1d(rows, _rows_of_rare_labels(labels))
    return count, np.sort(rows)


def _rows_of_rare_labels(labels: Array) -> Array:
    """The first rows of each label that is less than a tenth as frequent as the commonest."""
    if labels.size > len(labels):  # A row of tags, or a one-hot class.
        if labels.dtype.kind not in "biuf":
            return np.empty(0, int)
        parts = [block.reshape(len(block), -1).argmax(1) for _, block in npz.blocks(labels)]
        labels = np.concatenate(parts)
    labels = labels.ravel()
    values, counts = np.unique(labels, return_counts=True)
    rows: list[int] = []
    for index in np.argsort(counts, kind="stable")[:_MAX_RARE_ROWS]:
        if counts[index] * 10 >= counts.max() or len(rows) >= _MAX_RARE_ROWS:
            break
        rows += np.flatnonzero(labels == values[index])[:_ROWS_OF_A_RARE_LABEL].tolist()
    return np.array(rows, int)


def from_arrays(arrays: Values, context: Context, labels: Any, groups: Any) -> Samples:
    ports = {
        port.name: port
        for port in context.inputs
        if port.name in arrays or port.name not in context.defaults
    }
    if len(arrays) == len(ports) == 1:  # A lone array feeds a lone input, whatever its name.
        arrays = dict(zip(ports, arrays.values(), strict=True))
    if absent := [name for name in ports if name not in arrays]:
        found = ", ".join(f"{private(name)} {list(array.shape)}" for name, array in arrays.items())
        message = f"{context.name} lacks {', '.join(absent)}; it holds {found or 'nothing'}."
        raise StageError("samples", message, context.npz_hint())

    # A stacked array has one more axis than its input: each of its rows is a whole input, as for
    # a model without a batch axis. The other arrays have their rows along the batch axis.
    stacked = [
        name
        for name, port in ports.items()
        if port.shape is not None and arrays[name].ndim == len(port.shape) + 1
    ]
    batched = [name for name, port in ports.items() if _has_named_batch(port)] or ports
    if stacked:
        count = len(arrays[stacked[0]])
    else:
        count = max((len(arrays[name]) for name in batched if arrays[name].ndim), default=1)
    with_rows = []
    for name, port in ports.items():
        array = arrays[name]
        _check_row_shape(array, port, name in stacked, context)
        if array.ndim and len(array) == count:
            with_rows.append(name)
        # Any other array is one value for all rows.
        elif name in batched and array.ndim and array.shape != port.shape:
            message = f'"{name}" in {context.name} has {len(array)} rows, and another has {count}.'
            raise StageError("samples", message, context.npz_hint())

    def feeds(rows: list[int]) -> Values:
        picked = {name: arrays[name] for name in ports}
        for name in with_rows:
            picked[name] = arrays[name][rows[0] if name in stacked else rows]
            npz.release(arrays[name])
        return picked

    if isinstance(labels, np.ndarray) and not labels.ndim:
        labels = None
    for noun, column in (("labels", labels if context.classes else None), ("groups", groups)):
        if column is not None and len(column) != count:
            message = f"{context.name} has {len(column)} {noun} for {count} samples."
            raise StageError("samples", message, "Give one for each sample, or none.")
    identities, with_nan = _scan_rows([arrays[name] for name in with_rows], count)
    return Samples(
        identities,
        feeds,
        read_labels(labels, context) if labels is not None and len(labels) == count else None,
        one_at_a_time=bool(stacked),
        groups=None if groups is None else list(map(str, groups)),
        with_nan=with_nan,
    )


def _has_named_batch(port: Port) -> bool:
    return "batch" in str((port.shape or ())[:1]).lower()


def _check_row_shape(array: Array, port: Port, is_stacked: bool, context: Context) -> None:
    if port.shape is None:
        return
    wanted, given = port.shape if is_stacked else port.shape[1:], array.shape[1:]
    sizes = zip(wanted, given, strict=False)
    if len(wanted) != len(given) or any(
        isinstance(dim, int) and dim != size for dim, size in sizes
    ):
        message = (
            f'"{port.name}" in {context.name} has shape {list(array.shape)}, '
            f"but the model takes {list(port.shape)}."
        )
        raise StageError("samples", message, context.npz_hint())


def _scan_rows(arrays: Sequence[Array], count: int) -> tuple[list[bytes], list[int]]:
    """A digest of each row across the arrays, and the numbers of the rows that hold NaN."""
    digests, has_nan = [b""] * count, np.zeros(count, bool)
    for array in arrays:
        is_text = array.dtype.kind == "O"
        for start, block in npz.blocks(array):
            for row, values in enumerate(block, start):
                content = repr(np.ravel(values).tolist()).encode() if is_text else values.tobytes()
                digests[row] = hashlib.sha256(digests[row] + content).digest()
            if block.dtype.kind == "f":
                has_nan[start : start + len(block)] |= nan_rows(block)
    return digests, np.flatnonzero(has_nan).tolist()
