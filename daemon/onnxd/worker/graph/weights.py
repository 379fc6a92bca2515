"""One weights file for several graphs, which holds each matrix once and in the fewest bits."""

import functools
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import ml_dtypes
import numpy as np
import onnx_ir as ir

from onnxd.messages import MAIN
from onnxd.worker.graph import editing
from onnxd.worker.values import Array

_FILE = f"{MAIN}.data"
_LEAST_BYTES, _ALIGNMENT = 4096, 64


def _narrowed(array: Array) -> Array:
    """A checkpoint that was saved in 16 bits loses nothing in them."""
    for kind in (ml_dtypes.bfloat16, np.float16) if array.dtype == np.float32 else ():
        with np.errstate(over="ignore"):
            if all(np.array_equal(own.astype(kind).astype("f"), own) for own in (array[0], array)):
                return array.astype(kind)
    return array


class _Writer:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._offsets: dict[object, list[tuple[int, tuple[int, ...]]]] = defaultdict(list)

    def place(self, array: Array) -> tuple[int, bool]:
        """Its offset in the file, and whether it lies there transposed."""
        bits, file = array.view(f"u{array.itemsize}"), self._file
        alike = self._offsets[array.dtype, array.size, int(bits.sum(dtype=np.uint64))]
        for offset, shape in alike:
            stored = np.fromfile(file.name, bits.dtype, bits.size, offset=offset).reshape(shape)
            for is_transposed in (False, True)[: 1 + (array.ndim == 2)]:
                if np.array_equal(stored.T if is_transposed else stored, bits):
                    return offset, is_transposed
        file.write(bytes(-file.tell() % _ALIGNMENT))
        alike.append((offset := file.tell(), array.shape))
        file.write(np.ascontiguousarray(bits).data)
        file.flush()
        return offset, False


def _store(value: ir.Value, writer: _Writer) -> None:
    assert value.const_value is not None
    array, wide, readers = value.const_value.numpy(), value.dtype, value.uses()
    array = _narrowed(array) if array.ndim == 2 else array
    offset, is_transposed = writer.place(array)
    shape, kind = ir.Shape(array.shape[:: -1 if is_transposed else 1]), ir.tensor(array).dtype
    value.const_value = ir.ExternalTensor(
        _FILE, offset, array.nbytes, kind, shape=shape, name=value.name or ""
    )
    value.shape, value.type = shape, ir.TensorType(kind)
    for node, index in readers:
        add = editing.Builder(node)
        if kind != wide and node.op_type == "Gather" and not is_transposed:  # It stays narrow.
            rows = add("Gather", value, node.inputs[1], axis=node.attributes.get_int("axis", 0))
            editing.substitute(node.outputs[0], add("Cast", rows, to=wide))
            continue
        read = add("Cast", value, to=wide) if kind != wide else value
        node.replace_input_with(
            index, add("Transpose", read, perm=[1, 0]) if is_transposed else read
        )


def save_together(models: Mapping[str, ir.Model], folder: Path) -> None:
    """The runtime widens and transposes the weights again when it loads a graph."""
    folder.mkdir(parents=True, exist_ok=True)
    with (draft := folder / "draft.data").open("wb") as file:
        writer = _Writer(file)
        weights = [
            v for own in models.values() for v in editing.tidy(own).graph.initializers.values()
        ]
        # Tables go first, since looking rows up in a transposed one needs a copy of it.
        for value in sorted(
            weights, key=lambda v: all(n.op_type != "Gather" for n in v.consumers())
        ):
            assert value.const_value is not None
            if value.const_value.nbytes >= _LEAST_BYTES:
                _store(value, writer)
            else:
                value.const_value = ir.tensor(value.const_value.numpy().copy(), name=value.name)
    draft.replace(folder / _FILE)
    for name, model in models.items():
        ir.save(editing.tidy(model), folder / name)


def _plain(stored: Any, kind: ir.DataType, order: int) -> Any:
    array = stored.numpy().astype(kind.numpy(), copy=False)
    return ir.Tensor(array.transpose((0, 1)[::order]))


def widened(model: ir.Model) -> ir.Model:
    """With the weights of its products as plain constants again, which are made when read."""
    for node in list(model.graph):
        source = node.inputs[0] if node.op_type in ("Cast", "Transpose") else None
        if not source or not source.is_initializer() or editing.rank(source) != 2:
            continue
        stored: Any = source.const_value
        kind = ir.DataType(node.attributes.get_int("to") or stored.dtype)
        order = -1 if node.op_type == "Transpose" else 1
        read = functools.partial(_plain, stored, kind, order)
        tensor = ir.LazyTensor(read, kind, ir.Shape(stored.shape[::order]))
        model.graph.register_initializer(plain := ir.val(f"{node.name}_plain", const_value=tensor))
        node.outputs[0].replace_all_uses_with(plain)
    return editing.tidy(model)
