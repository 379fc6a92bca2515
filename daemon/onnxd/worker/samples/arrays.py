"""Samples in an .npz: one array per input, rows first, and optionally `labels`."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnxd.messages import StageError
from onnxd.worker.errors import explained
from onnxd.worker.samples.batches import Samples
from onnxd.worker.samples.context import Context
from onnxd.worker.samples.labels import COLUMNS, read_labels
from onnxd.worker.values import Values, nan_rows


def load_arrays(path: Path, name: str) -> Values:
    hint = "Write it with numpy.savez(path, input_name=array), from plain arrays, not objects."
    with (
        explained("samples", f"{name} is not an .npz of plain arrays", hint),
        path.open("rb") as file,
        np.lib.npyio.NpzFile(file) as archive,
    ):
        return dict(archive)


def read_arrays(path: Path, context: Context) -> Samples:
    arrays = load_arrays(path, context.name)
    spare = [name for name in arrays if name not in (port.name for port in context.inputs)]
    needed = len(context.inputs) - len(context.defaults)

    def take(names: Sequence[str]) -> Any:
        found = (name for name in names if name in spare and len(arrays) > needed)
        return next(map(arrays.pop, found), None)

    return from_arrays(arrays, context, take(COLUMNS), take(("groups", "query_id", "qid")))


def from_arrays(arrays: Values, context: Context, labels: Any, groups: Any) -> Samples:
    ports = {
        p.name: p for p in context.inputs if p.name in arrays or p.name not in context.defaults
    }
    if len(arrays) == len(ports) == 1:  # There is only one thing that it can mean.
        arrays = dict(zip(ports, arrays.values(), strict=True))
    if absent := [name for name in ports if name not in arrays]:
        found = ", ".join(f"{name} {list(array.shape)}" for name, array in arrays.items())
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
    for what, own in (("labels", labels if context.classes else None), ("groups", groups)):
        if own is not None and len(own) != count:
            message = f"{context.name} has {len(own)} {what} for {count} samples."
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
