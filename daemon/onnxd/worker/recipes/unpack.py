"""Take fused operators apart where a CPU is faster without them.

The runtime's SkipLayerNormalization is a scalar loop, several times slower than an Add and a
LayerNormalization. Attention hides its projections, which int8 and slicing need to reach; the
attention itself stays fused, as MultiHeadAttention. BiasGelu is slower than a Gelu after an int8
product, which adds the bias as it writes.
"""

from collections import defaultdict

import numpy as np
import onnx_ir as ir

from onnxd.messages import Build
from onnxd.worker.graph import editing
from onnxd.worker.graph.editing import MICROSOFT, Builder
from onnxd.worker.recipes import NothingToDoError, Rewritten, masks, modernize
from onnxd.worker.values import Array


def _padded_inputs(node: ir.Node, count: int) -> list[ir.Value | None]:
    return [editing.optional_input(node, index) for index in range(count)]


def _statistics_are_read(norm: ir.Node) -> bool:
    """Only the fused operator outputs its mean and inverse deviation."""
    return any(map(editing.is_read, norm.outputs[1:3]))


def _unpack_skip_layer_norm(node: ir.Node) -> bool:
    if _statistics_are_read(node):
        return False
    add, result = Builder(node), node.outputs[0]
    data, skip, gain, shift, bias = _padded_inputs(node, 5)
    biased = add("Add", data, bias) if bias else data
    total = add("Add", biased, skip)
    epsilon = node.attributes.get_float("epsilon", 1e-12)
    normalized = add("LayerNormalization", total, gain, shift, axis=-1, epsilon=epsilon)
    for value in (total, biased):
        if value is not None and value.shape is None:
            value.type, value.shape = result.type, result.shape
    editing.substitute(result, normalized)
    if len(node.outputs) > 3 and editing.is_read(node.outputs[3]):
        editing.substitute(node.outputs[3], total)
    return True


def _unpack_skip_rms_norm(node: ir.Node) -> bool:
    add = Builder(node)
    data, skip, gain, bias = _padded_inputs(node, 4)
    has_rms_norm_operator = add.graph.opset_imports[""] >= 23
    if bias or _statistics_are_read(node) or not has_rms_norm_operator:
        return False
    total = add("Add", data, skip)
    epsilon = node.attributes.get_float("epsilon", 1e-12)
    editing.substitute(node.outputs[0], add("RMSNormalization", total, gain, epsilon=epsilon))
    if len(node.outputs) > 3:
        editing.substitute(node.outputs[3], total)
    return True


def _folded_constant(value: ir.Value | None) -> Array | None:
    """The array of a constant, or of a Concat of constants that was too large to fold earlier."""
    if not (producer := editing.producer(value, "Concat")):
        return editing.constant(value)
    parts = [part for part in map(editing.constant, producer.inputs) if part is not None]
    if len(parts) < len(producer.inputs):
        return None
    axis = producer.attributes.get_int("axis", 0)
    return np.concatenate(parts, axis)


def _unpack_attention(node: ir.Node) -> bool:
    data, packed_weights, bias, mask, past, attention_bias = _padded_inputs(node, 6)
    weights = _folded_constant(packed_weights)
    is_rotary = node.attributes.get_int("do_rotary", 0)
    if weights is None or past or is_rotary:
        return False
    if any(map(editing.is_read, node.outputs[1:])):
        return False
    add = Builder(node)
    widths = node.attributes.get_ints("qkv_hidden_sizes") or [weights.shape[1] // 3] * 3
    projections = []
    for weight, width in zip(np.split(weights, np.cumsum(widths)[:2], axis=1), widths, strict=True):
        projection = add("MatMul", data, weight)
        if data is not None and data.shape is not None:
            projection.type, projection.shape = data.type, ir.Shape([*data.shape[:-1], width])
        projections.append(projection)
    copied = ("num_heads", "scale", "unidirectional", "mask_filter_value")
    attributes = {name: node.attributes[name].value for name in copied if name in node.attributes}
    folded_bias = _folded_constant(bias)
    inputs = (*projections, bias if folded_bias is None else folded_bias, mask, attention_bias)
    attention = add(f"{MICROSOFT}.MultiHeadAttention", *inputs, **attributes)
    editing.substitute(node.outputs[0], attention)
    return True


def _unpack_bias_gelu(node: ir.Node) -> bool:
    add, result = Builder(node), node.outputs[0]
    biased = add("Add", *node.inputs)
    biased.type, biased.shape = result.type, result.shape
    editing.substitute(result, add(f"{MICROSOFT}.Gelu", biased))
    return True


def _padding_fill(bias: ir.Value, attention_mask: ir.Value) -> float | None:
    """What the bias adds to the scores of padded keys, if that is all that it does."""
    if not (bias.shape and attention_mask.shape):
        return None
    sources, given = masks.sources(bias), attention_mask.shape
    # With a prefix of learned tokens, there are more keys than `attention_mask` covers.
    covers_keys = len(given) == 2 and editing.is_same_size(given[1], bias.shape[-1])
    if not (covers_keys and attention_mask in sources and masks.hides_only_padding(bias)):
        return None
    constants = [constant for constant in map(editing.constant, sources) if constant is not None]
    fill = min((float(c.min(initial=0)) for c in constants if c.dtype.kind == "f"), default=0)
    return fill if -np.inf < fill <= -masks.MIN_FILL_MAGNITUDE else None


def _biases_as_key_masks(graph: ir.Graph, attention_mask: ir.Value) -> int:
    """Replace each attention bias that only hides padded keys with `attention_mask` itself."""
    mask_index = masks.MASK_INPUT["MultiHeadAttention"]
    blocks_by_bias = defaultdict(list)
    for node in graph:
        mask, bias, past = _padded_inputs(node, masks.BIAS_INPUT + 2)[mask_index:]
        if node.op_type == "MultiHeadAttention" and bias and not (mask or past):
            blocks_by_bias[bias].append(node)
    count = 0
    for bias, blocks in blocks_by_bias.items():
        if (fill := _padding_fill(bias, attention_mask)) is None:
            continue
        key_mask = Builder(blocks[0])("Cast", attention_mask, to=ir.DataType.INT32)
        key_mask.dtype, key_mask.shape = ir.DataType.INT32, attention_mask.shape
        for attention in blocks:
            attention.replace_input_with(mask_index, key_mask)
            attention.replace_input_with(masks.BIAS_INPUT, None)
            attention.attributes.add(ir.AttrFloat32("mask_filter_value", fill))
        count += len(blocks)
    return count


# Each function returns whether it replaced the node.
_UNPACKERS = {
    "SkipLayerNormalization": _unpack_skip_layer_norm,
    "SkipSimplifiedLayerNormalization": _unpack_skip_rms_norm,
    "Attention": _unpack_attention,
    "BiasGelu": _unpack_bias_gelu,
}


def unpack(model: ir.Model, _: Build) -> Rewritten:
    model = modernize(model, opset=7)
    count = 0
    for node in list(model.graph):
        unpacker = _UNPACKERS.get(node.op_type)
        if node.domain == MICROSOFT and unpacker and unpacker(node):
            count += 1
    if attention_mask := masks.attention_mask(model.graph):
        count += _biases_as_key_masks(model.graph, attention_mask)
    if not count:
        raise NothingToDoError("it has no fused operator that is faster apart")
    return model, {"unpacked": count}
