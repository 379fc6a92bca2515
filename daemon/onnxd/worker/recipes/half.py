"""Compute in 16 bits wherever the range allows. The graph's inputs and outputs keep their types."""

from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from onnxd.messages import Build
from onnxd.runtime.cache import PAST
from onnxd.worker.graph import editing
from onnxd.worker.graph.editing import MICROSOFT, Builder
from onnxd.worker.recipes import NothingToDoError, Rewritten, modernize
from onnxd.worker.recipes.peaks import activation_peaks, finite_peak

# The largest finite magnitude of each float32 value.
Peaks = dict[ir.Value, float]

# A quarter of float16's maximum, since other inputs will give larger values than the samples did.
_MAX_FLOAT16_PEAK = 65504 / 4
# The smallest normal float16.
_MIN_FLOAT16_PEAK = 2.0**-14
_MIN_ATTENTION_BIAS = np.float32(-30_000)
_FUSED_WITH_HALF_KERNEL = {
    *("Attention", "MultiHeadAttention", "GroupQueryAttention", "RotaryEmbedding"),
    *("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", "FusedMatMul"),
    *("Gelu", "BiasGelu", "FastGelu", "QuickGelu", "BiasSoftmax"),
}
# These compute counts, ranks or coordinates, or have no float16 kernel on CUDA.
_ALWAYS_FLOAT32 = {
    *("Cast", "CastLike", "CumSum", "Range", "TopK", "NonMaxSuppression", "RoiAlign"),
    *("Upsample", "GridSample", "Einsum", "DFT", "STFT", "Det", "Floor", "Ceil", "Round", "Mod"),
}
# The schemas of these allow bfloat16, but the runtime has no kernel for it.
_NO_BFLOAT16_KERNEL = {
    *("BatchNormalization", "Resize", "Clip", "PRelu", "LeakyRelu", "ReduceMax", "ReduceL2"),
    *("Log", "Reciprocal", "LogSoftmax"),
}
_ATTENTION_BIAS_INPUT = {
    (MICROSOFT, "Attention"): 5,
    (MICROSOFT, "MultiHeadAttention"): 5,
    (MICROSOFT, "GroupQueryAttention"): 10,
    ("", "Attention"): 3,
}
# The operators that may lie between an epsilon and the division that it guards.
_CARRIES_EPSILON = {"Add", "Clip", "Max", "Sqrt", "Pow", "Reciprocal", "Expand"}
_READS_ONLY_SHAPE = ("Shape", "Size")


def _is_attention_bias(node: ir.Node, index: int) -> bool:
    return _ATTENTION_BIAS_INPUT.get((node.domain, node.op_type)) == index


def _supports(node: ir.Node, opset: int, dtype: ir.DataType) -> bool:
    if node.op_type.endswith("Normalization") and any(map(editing.is_read, node.outputs[1:3])):
        return False  # A norm's mean and variance outputs are float32, whatever its input is.
    if dtype == ir.DataType.BFLOAT16 and node.op_type in _NO_BFLOAT16_KERNEL:
        return False
    if node.domain:
        return node.domain == MICROSOFT and node.op_type in _FUSED_WITH_HALF_KERNEL
    if node.op_type == "SimplifiedLayerNormalization":  # In the default domain, without a schema.
        return True
    attributes = node.attributes.values()
    has_subgraph = any(attribute.type == ir.AttributeType.GRAPH for attribute in attributes)
    if has_subgraph or node.op_type in _ALWAYS_FLOAT32 or "dtype" in node.attributes:
        return False
    if not onnx.defs.has(node.op_type, opset) or "Sequence" in node.op_type:
        return False
    type_name = f"tensor({dtype.name.lower()})"
    schema = onnx.defs.get_schema(node.op_type, opset)
    return any(type_name in parameter.types for parameter in schema.inputs)


def _long_axis_count(value: ir.Value) -> int:
    """How many axes of a weight are longer than 1."""
    weight = editing.constant(value)
    return 0 if weight is None else sum(size > 1 for size in weight.shape)


def _outside_float16(peaks: Peaks) -> set[ir.Value]:
    too_large = [value for value, peak in peaks.items() if peak > _MAX_FLOAT16_PEAK]
    too_small = [value for value, peak in peaks.items() if 0 < peak < _MIN_FLOAT16_PEAK]
    # A tiny scalar is an epsilon, which guards a division against inputs unlike the samples. So
    # every value from the epsilon to that division stays in float32.
    with_epsilon = [
        value for value in too_small if value.is_initializer() and _long_axis_count(value) == 0
    ]
    for value in with_epsilon:  # The list grows during the loop.
        for node in value.consumers():
            if node.op_type in _CARRIES_EPSILON and node.outputs[0] not in with_epsilon:
                with_epsilon.append(node.outputs[0])
    return {*too_large, *too_small, *with_epsilon}


def _choose_nodes(graph: ir.Graph, peaks: Peaks, dtype: ir.DataType) -> tuple[set[ir.Node], int]:
    """The nodes to compute in 16 bits, and how many more stay in float32 because of their range."""
    out_of_range = _outside_float16(peaks) if dtype == ir.DataType.FLOAT16 else set()
    # Only values computed from float inputs or weight matrices are converted. Masks, positions
    # and sizes come from shapes and integers alone, and stay exact.
    convertible = {value for value in graph.inputs if value in peaks}
    for value in graph.initializers.values():
        if value in peaks and _long_axis_count(value) > 1:
            convertible.add(value)
    half_nodes, out_of_range_count = set(), 0
    for node in graph:
        is_control_flow = node.op_type in ("If", "Loop", "Scan")
        if not is_control_flow and convertible.isdisjoint(node.inputs):
            continue
        convertible.update(value for value in node.outputs if value in peaks)
        if node.op_type in _READS_ONLY_SHAPE or not _supports(node, graph.opset_imports[""], dtype):
            continue
        inputs = [
            value for index, value in enumerate(node.inputs) if not _is_attention_bias(node, index)
        ]
        if out_of_range.intersection([*inputs, *node.outputs]):
            out_of_range_count += 1
        else:
            half_nodes.add(node)
    return half_nodes, out_of_range_count


def _reads_half(node: ir.Node, index: int, half_nodes: set[ir.Node]) -> bool:
    is_resize_parameter = node.op_type == "Resize" and index > 0
    return node in half_nodes and not is_resize_parameter


def _convert_half_result(value: ir.Value, half_nodes: set[ir.Node], dtype: ir.DataType) -> None:
    """Give a half node's result its new type, and cast it back for readers in float32."""
    producer, uses = value.producer(), list(value.uses())
    assert producer is not None
    half_uses = [
        use
        for use in uses
        if _reads_half(use.node, use.idx, half_nodes) or use.node.op_type in _READS_ONLY_SHAPE
    ]
    if len(half_uses) < len(uses) or value.is_graph_output():
        as_float32 = Builder(producer)("Cast", None, to=ir.DataType.FLOAT)
        value.type = ir.TensorType(ir.DataType.FLOAT)
        editing.substitute(value, as_float32)
        for node, index in half_uses:
            node.replace_input_with(index, value)
        # Connected last, so that the substitution does not redirect the cast's input too.
        cast = as_float32.producer()
        assert cast is not None
        cast.replace_input_with(0, value)
    value.type = ir.TensorType(dtype)


def _convert_for_half_readers(
    value: ir.Value, half_nodes: set[ir.Node], dtype: ir.DataType
) -> None:
    """Give the half nodes that read a float32 value a 16-bit copy of that value."""
    half_uses = [use for use in value.uses() if _reads_half(use.node, use.idx, half_nodes)]
    if not half_uses:
        return
    add, weight = Builder(half_uses[0].node), editing.constant(value)
    if any(_is_attention_bias(node, index) for node, index in half_uses):
        # A mask that overflowed to minus infinity would turn a fully masked row into NaN.
        converted = add("Cast", add("Max", value, _MIN_ATTENTION_BIAS), to=dtype)
    elif weight is not None:
        converted = add.weight(weight.astype(dtype.numpy()))
    else:
        converted = add("Cast", value, to=dtype)
    for node, index in half_uses:
        node.replace_input_with(index, converted)


def _convert_cache(attention: ir.Node, dtype: ir.DataType) -> None:
    """The key-value cache is written in place, so give it the attention's type, without casts."""
    for cast_past, present in zip(attention.inputs[3:5], attention.outputs[1:], strict=False):
        cast = cast_past.producer() if cast_past else None
        past = cast.inputs[0] if cast else None
        if cast_past and past and (past.name or "").startswith(PAST):
            cast_past.replace_all_uses_with(past)
            cast_present = present.consumers()[0].outputs[0]
            editing.substitute(cast_present, present)
            past.type = present.type = ir.TensorType(dtype)


def _measure_peaks(model: ir.Model, request: Build) -> Peaks:
    """The peak of every float32 weight, and of every float32 activation that is read."""
    graph = model.graph
    scratch = Path(request.folder, "float32.onnx")
    editing.save(passes.NameFixPass()(model).model, scratch)
    peaks_by_name = activation_peaks(scratch, request.bundle)
    for path in scratch.parent.glob(f"{scratch.name}*"):
        path.unlink()
    peaks = {}
    for value in [*graph.inputs, *(output for node in graph for output in node.outputs)]:
        if value.name in peaks_by_name and editing.is_read(value):
            peaks[value] = peaks_by_name[value.name]
    for value in graph.initializers.values():
        weight = editing.constant(value)
        if weight is not None and weight.dtype == np.float32:
            peaks[value] = finite_peak(weight)
    return peaks


def _convert(model: ir.Model, request: Build, dtype: ir.DataType) -> Rewritten:
    model = modernize(model, opset=11)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    peaks = _measure_peaks(model, request)
    half_nodes, out_of_range_count = _choose_nodes(model.graph, peaks, dtype)
    if not half_nodes:
        if out_of_range_count:
            raise NothingToDoError("its values leave the range of float16")
        raise NothingToDoError("nothing in it can use 16 bits")
    for node in half_nodes:
        for output in node.outputs:
            if not editing.is_read(output):  # The runtime will infer its new type.
                output.type = output.shape = None
    for value in peaks:
        if value.producer() in half_nodes:
            _convert_half_result(value, half_nodes, dtype)
        else:
            _convert_for_half_readers(value, half_nodes, dtype)
    for node in half_nodes:
        if node.op_type == "GroupQueryAttention":
            _convert_cache(node, dtype)
    return model, {"half_nodes": len(half_nodes), "out_of_range_nodes": out_of_range_count}


def to_float16(model: ir.Model, request: Build) -> Rewritten:
    return _convert(model, request, ir.DataType.FLOAT16)


def to_bfloat16(model: ir.Model, request: Build) -> Rewritten:
    return _convert(model, request, ir.DataType.BFLOAT16)
