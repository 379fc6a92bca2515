"""One weights file for several graphs, with each matrix stored once, in 16 bits if exact."""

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

_DATA_FILE = f"{MAIN}.data"
# Smaller weights stay inside their graph's file.
_MIN_EXTERNAL_BYTES = 4096
_ALIGNMENT_BYTES = 64


def _is_exact_in(array: Array, dtype: Any) -> bool:
    with np.errstate(over="ignore"):
        return np.array_equal(array.astype(dtype).astype(np.float32), array)


def _narrowed(matrix: Array) -> Array:
    """The matrix in 16 bits if that loses nothing, as when its checkpoint was saved in 16 bits."""
    if matrix.dtype != np.float32:
        return matrix
    for dtype in (ml_dtypes.bfloat16, np.float16):
        # The first row alone rules out most matrices, and is quick to check.
        if _is_exact_in(matrix[0], dtype) and _is_exact_in(matrix, dtype):
            return matrix.astype(dtype)
    return matrix


class _DeduplicatingWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        # The offset and shape of each stored array, by a checksum that transposing preserves.
        self._stored: dict[object, list[tuple[int, tuple[int, ...]]]] = defaultdict(list)

    def write(self, array: Array) -> tuple[int, bool]:
        """Return the array's offset in the file, and whether the file holds its transpose."""
        bits, file = array.view(f"u{array.itemsize}"), self._file
        checksum = (array.dtype, array.size, int(bits.sum(dtype=np.uint64)))
        for offset, shape in self._stored[checksum]:
            stored = np.fromfile(file.name, bits.dtype, bits.size, offset=offset).reshape(shape)
            if np.array_equal(stored, bits):
                return offset, False
            if array.ndim == 2 and np.array_equal(stored.T, bits):
                return offset, True
        file.write(bytes(-file.tell() % _ALIGNMENT_BYTES))
        offset = file.tell()
        file.write(np.ascontiguousarray(bits).data)
        file.flush()
        self._stored[checksum].append((offset, array.shape))
        return offset, False


def _store(weight: ir.Value, writer: _DeduplicatingWriter) -> None:
    """Move a weight to the data file, and add the nodes that restore its type and layout."""
    assert weight.const_value is not None
    array, original_dtype, readers = weight.const_value.numpy(), weight.dtype, weight.uses()
    if array.ndim == 2:
        array = _narrowed(array)
    offset, is_transposed = writer.write(array)
    shape = ir.Shape(array.T.shape if is_transposed else array.shape)
    stored_dtype = ir.tensor(array).dtype
    weight.const_value = ir.ExternalTensor(
        _DATA_FILE, offset, array.nbytes, stored_dtype, shape=shape, name=weight.name or ""
    )
    weight.shape, weight.type = shape, ir.TensorType(stored_dtype)
    is_narrowed = stored_dtype != original_dtype
    for node, index in readers:
        add = editing.Builder(node)
        if is_narrowed and node.op_type == "Gather" and not is_transposed:
            # Cast only the rows that are looked up, so that the table stays in 16 bits in memory.
            rows = add("Gather", weight, node.inputs[1], axis=node.attributes.get_int("axis", 0))
            editing.substitute(node.outputs[0], add("Cast", rows, to=original_dtype))
            continue
        restored = weight
        if is_narrowed:
            restored = add("Cast", restored, to=original_dtype)
        if is_transposed:
            restored = add("Transpose", restored, perm=[1, 0])
        node.replace_input_with(index, restored)


def _is_table(weight: ir.Value) -> bool:
    return any(node.op_type == "Gather" for node in weight.consumers())


def save_together(models: Mapping[str, ir.Model], folder: Path) -> None:
    """Save graphs by file name. The runtime casts and transposes weights back as it loads them."""
    weights: list[ir.Value] = []
    for model in models.values():
        weights.extend(editing.tidy(model).graph.initializers.values())
    # Tables go first, so that none is stored transposed: a lookup would then need a copy of it.
    weights.sort(key=_is_table, reverse=True)
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder / "draft.data"
    with draft.open("wb") as file:
        writer = _DeduplicatingWriter(file)
        for weight in weights:
            assert weight.const_value is not None
            if weight.const_value.nbytes >= _MIN_EXTERNAL_BYTES:
                _store(weight, writer)
            else:
                weight.const_value = ir.tensor(weight.const_value.numpy().copy(), name=weight.name)
    draft.replace(folder / _DATA_FILE)
    for name, model in models.items():
        ir.save(editing.tidy(model), folder / name)


def _read_converted(stored: Any, dtype: ir.DataType, transposes: bool) -> Any:
    array = stored.numpy().astype(dtype.numpy(), copy=False)
    return ir.Tensor(array.T if transposes else array)


def widened(model: ir.Model) -> ir.Model:
    """Undo `save_together` for recipes: fold each Cast and Transpose of a matrix into a constant.

    The constants are lazy, so each takes memory only while it is read.
    """
    for node in list(model.graph):
        if node.op_type not in ("Cast", "Transpose"):
            continue
        source = node.inputs[0]
        if not source or not source.is_initializer() or editing.rank(source) != 2:
            continue
        stored: Any = source.const_value
        dtype = ir.DataType(node.attributes.get_int("to") or stored.dtype)
        # A Transpose with no `perm` reverses the axes, and one with [0, 1] changes nothing.
        perm = node.attributes.get_ints("perm", (1, 0))
        transposes = node.op_type == "Transpose" and tuple(perm) == (1, 0)
        shape = ir.Shape(stored.shape[::-1] if transposes else stored.shape[:])
        read = functools.partial(_read_converted, stored, dtype, transposes)
        folded = ir.val(f"{node.name}_plain", const_value=ir.LazyTensor(read, dtype, shape))
        model.graph.register_initializer(folded)
        node.outputs[0].replace_all_uses_with(folded)
    return editing.tidy(model)
