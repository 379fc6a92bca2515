"""Write attention in the form that OpenVINO fuses into one kernel.

PyTorch's exporter transposes the keys between two reshapes, scales both the queries and the keys,
and checks the softmax for NaN. Each of those would stay outside the kernel, or break it up.
"""

import numpy as np
import onnx_ir as ir

from onnxd.messages import Build
from onnxd.worker.graph import editing
from onnxd.worker.graph.editing import Builder
from onnxd.worker.graph.masks import may_hold_minus_infinity
from onnxd.worker.recipes import NothingToDoError, Rewritten
from onnxd.worker.recipes.score_biases import sum_biases


def _softmax_guard(is_nan: ir.Node) -> ir.Node | None:
    """The Where node of the pattern Where(IsNaN(p), fallback, p), where p comes from a Softmax."""
    checked = is_nan.inputs[0]
    reader = editing.sole_reader(is_nan.outputs[0])
    is_guard = reader and reader.op_type == "Where" and reader.inputs[2] is checked
    return reader if is_guard and editing.producer(checked, "Softmax") else None


def _remove_is_nan(graph: ir.Graph) -> int:
    is_nan_nodes = [node for node in graph if node.op_type == "IsNaN"]
    for node in is_nan_nodes:
        checked, guard = node.inputs[0], _softmax_guard(node)
        assert checked is not None
        if guard and not may_hold_minus_infinity(checked):
            editing.substitute(guard.outputs[0], checked)
        else:
            add = Builder(node)
            editing.substitute(node.outputs[0], add("Not", add("Equal", checked, checked)))
    return len(is_nan_nodes)


def _unscaled(value: ir.Value | None) -> tuple[ir.Value | None, np.ndarray | None]:
    """The value before a multiplication by one number, and that number, if there is one."""
    product = editing.producer(value, "Mul")
    factor = editing.constant(product.inputs[1]) if product else None
    if product and factor is not None and factor.ndim == 0:
        return product.inputs[0], factor
    return value, None


def _keys_before_transposing(value: ir.Value | None) -> ir.Value | None:
    """The keys, if `value` is them with batch and heads merged, transposed, and parted again."""
    parting = editing.producer(value, "Reshape")
    transpose = editing.producer(parting.inputs[0], "Transpose") if parting else None
    merging = editing.producer(transpose.inputs[0], "Reshape") if transpose else None
    if not (transpose and merging) or [*transpose.attributes.get_ints("perm", ())] != [0, 2, 1]:
        return None
    keys = merging.inputs[0]
    return keys if editing.rank(keys) == editing.rank(value) == 4 else None


def _simplify_scores(product: ir.Node) -> bool:
    """Turn `(q * a) @ (transposed k * b)` into `q @ Transpose(k) * (a * b)`."""
    (queries, query_factor), (transposed, key_factor) = map(_unscaled, product.inputs)
    keys = _keys_before_transposing(transposed)
    if keys is None or query_factor is None or key_factor is None:
        return False
    add, result = Builder(product), product.outputs[0]
    scores = add("MatMul", queries, add("Transpose", keys, perm=[0, 1, 3, 2]))
    editing.substitute(result, add("Mul", scores, query_factor * key_factor))
    return True


def join_attention(model: ir.Model, _: Build) -> Rewritten:
    products = [node for node in model.graph if node.op_type == "MatMul"]
    count = sum(map(_simplify_scores, products)) + _remove_is_nan(model.graph)
    count += sum_biases(model.graph)
    if not count:
        raise NothingToDoError("its attention already has that form")
    return model, {"joined": count}
