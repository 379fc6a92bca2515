"""Take fused operators apart where a CPU is faster without them.

The runtime's SkipLayerNormalization is a scalar loop, several times slower than an Add and a
LayerNormalization. Attention hides its projections, which int8 and slicing need to reach; the
attention itself stays fused, as MultiHeadAttention.
"""

import numpy as np
import onnx_ir as ir

from onnxd.messages import Build
from onnxd.worker.graph import editing
from onnxd.worker.graph.editing import MICROSOFT, Builder
from onnxd.worker.recipes import NothingToDoError, Rewritten, modernize
from onnxd.worker.values import Array


def _operands(node: ir.Node, count: int) -> list[ir.Value | None]:
    return [*node.inputs, *[None] * count][:count]


def _skip_norm(node: ir.Node) -> bool:
    if any(map(editing.is_read, node.outputs[1:3])):
        return False
    add = Builder(node)
    data, skip, gain, shift, bias = _operands(node, 5)
    total = add("Add", add("Add", data, bias) if bias else data, skip)
    epsilon = node.attributes.get_float("epsilon", 1e-12)
    normal = add("LayerNormalization", total, gain, shift, axis=-1, epsilon=epsilon)
    for value in (total, total.producer().inputs[0]):  # type: ignore[union-attr]
        if value is not None and value.shape is None:
            value.type, value.shape = node.outputs[0].type, node.outputs[0].shape
    editing.substitute(node.outputs[0], normal)
    if len(node.outputs) > 3 and editing.is_read(node.outputs[3]):
        editing.substitute(node.outputs[3], total)
    return True


def _skip_rms_norm(node: ir.Node) -> bool:
    add, (data, skip, gain, bias) = Builder(node), _operands(node, 4)
    if bias or any(map(editing.is_read, node.outputs[1:3])) or add.graph.opset_imports[""] < 23:
        return False
    total, epsilon = add("Add", data, skip), node.attributes.get_float("epsilon", 1e-12)
    editing.substitute(node.outputs[0], add("RMSNormalization", total, gain, epsilon=epsilon))
    if len(node.outputs) > 3:
        editing.substitute(node.outputs[3], total)
    return True


def _joined(value: ir.Value | None) -> Array | None:
    """A constant, or a concatenation of constants that was too large to fold."""
    producer = value.producer() if value else None
    if producer is None or producer.op_type != "Concat":
        return editing.constant(value)
    parts = [part for part in map(editing.constant, producer.inputs) if part is not None]
    axis = producer.attributes.get_int("axis", 0)
    return np.concatenate(parts, axis) if len(parts) == len(producer.inputs) else None


def _attention(node: ir.Node) -> bool:
    data, packed, bias, mask, past, attention_bias = _operands(node, 6)
    weights = _joined(packed)
    plain = not past and not node.attributes.get_int("do_rotary", 0)
    if weights is None or not plain or any(map(editing.is_read, node.outputs[1:])):
        return False
    add = Builder(node)
    sizes = node.attributes.get_ints("qkv_hidden_sizes") or [weights.shape[1] // 3] * 3
    projections = [add("MatMul", data, part) for part in np.split(weights, np.cumsum(sizes)[:2], 1)]
    for value, size in zip(projections, sizes, strict=True):
        if data is not None and data.shape is not None:
            value.type, value.shape = data.type, ir.Shape([*data.shape[:-1], size])
    kept = ("num_heads", "scale", "unidirectional", "mask_filter_value")
    attributes = {name: node.attributes[name].value for name in kept if name in node.attributes}
    biases = _joined(bias)
    inputs = (*projections, bias if biases is None else biases, mask, attention_bias)
    editing.substitute(
        node.outputs[0], add(f"{MICROSOFT}.MultiHeadAttention", *inputs, **attributes)
    )
    return True


def unpack(model: ir.Model, _: Build) -> Rewritten:
    model = modernize(model, opset=7)
    rewrites = {"SkipLayerNormalization": _skip_norm, "Attention": _attention}
    rewrites["SkipSimplifiedLayerNormalization"] = _skip_rms_norm
    fused = [node for node in model.graph if node.domain == MICROSOFT and node.op_type in rewrites]
    if not (count := sum(rewrites[node.op_type](node) for node in fused)):
        raise NothingToDoError("it has no fused operator that is faster apart")
    return model, {"unpacked": count}
