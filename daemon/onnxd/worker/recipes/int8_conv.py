"""Static int8 for convolutions, written as quantize/dequantize pairs that the runtime fuses."""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import onnx_ir as ir

from onnxd.worker.graph import editing
from onnxd.worker.graph.editing import Builder
from onnxd.worker.recipes.calibration import ChannelStats
from onnxd.worker.recipes.int8_weights import round_filters
from onnxd.worker.values import Array

Stats = dict[ir.Value, ChannelStats]
# Each activation's scale and zero point.
Parameters = dict[ir.Value, tuple[np.float32, np.uint8]]

# These give about 1.04 in a ResNet's first layers, and the most in its last.
_HEADROOM_PER_SPREAD, _MAX_HEADROOM = 15, 1.5


def is_convolution(node: ir.Node) -> bool:
    """Whether the node is a convolution whose weight and bias are float32 constants."""
    if node.domain or node.op_type != "Conv":
        return False
    weight, bias = editing.constant(node.inputs[1]), editing.optional_input(node, 2)
    if weight is None or weight.dtype != np.float32:
        return False
    return bias is None or editing.constant(bias) is not None


def weight_and_bias(node: ir.Node) -> tuple[Array, Array]:
    weight = editing.constant(node.inputs[1])
    assert weight is not None
    bias = editing.constant(editing.optional_input(node, 2))
    return weight, np.zeros(len(weight), np.float32) if bias is None else bias


def set_weight_and_bias(node: ir.Node, weight: ir.Value, bias: ir.Value) -> None:
    node.resize_inputs(3)
    node.replace_input_with(1, weight)
    node.replace_input_with(2, bias)


def along_first_axis(vector: Array, rank: int) -> Array:
    """The vector, shaped to broadcast along the first axis of an array of that rank."""
    return vector.reshape(-1, *[1] * (rank - 1))


def find_convolutions(graph: ir.Graph) -> list[ir.Node]:
    return [node for node in graph if is_convolution(node)]


def work(node: ir.Node, stats: Stats) -> float:
    """The convolution's multiplications for one sample."""
    weight, _ = weight_and_bias(node)
    return stats[result_of(node)].rows_per_sample * weight.size


def input_of(node: ir.Node) -> ir.Value:
    assert node.inputs[0] is not None
    return node.inputs[0]


def result_of(node: ir.Node) -> ir.Value:
    """The value to quantize: the node's output, or that of a ReLU or Clip that follows it.

    Quantizing clips too, so it can do the work of that ReLU or Clip.
    """
    reader = editing.sole_reader(node.outputs[0])
    if reader and reader.op_type in ("Relu", "Clip"):
        return reader.outputs[0]
    return node.outputs[0]


def find_followers(graph: ir.Graph, convolutions: Sequence[ir.Node]) -> list[ir.Node]:
    """Each Add and MaxPool whose inputs are all int8, if these convolutions are."""
    quantized = {*map(input_of, convolutions), *map(result_of, convolutions)}
    followers = []
    for node in graph:
        if node.op_type in ("Add", "MaxPool") and all(value in quantized for value in node.inputs):
            followers.append(node)
            quantized.add(result_of(node))
    return followers


def values_to_calibrate(graph: ir.Graph) -> list[ir.Value]:
    """The activations that need statistics.

    They are sorted, so that calibration draws the same random rows for each in every run.
    """
    convolutions = find_convolutions(graph)
    nodes = (*convolutions, *find_followers(graph, convolutions))
    values = {*map(input_of, convolutions), *map(result_of, nodes)}
    return sorted(values, key=lambda value: value.name or "")


def _best_range_share(stats: ChannelStats, low: float, high: float) -> float:
    """The share of the range to keep, for the least squared error of rounding plus clipping."""
    # The sampled rows may miss the extremes, so each channel's extremes count as rare values.
    extremes = np.r_[stats.low, stats.high]
    extreme_frequency = 1 / (32 * stats.rows_per_sample * len(stats.low))

    def squared_error(share: float) -> float:
        def clipping(values: Array) -> Array:
            return np.asarray((values - values.clip(low * share, high * share)) ** 2)

        scale = (high - low) * share / 255
        rounding = scale**2 / 12 * np.mean(stats.rows != 0)
        usual_clipping = clipping(stats.rows).mean()
        return float(rounding + usual_clipping + extreme_frequency * clipping(extremes).sum())

    return float(min(np.geomspace(0.15, 1, 16), key=squared_error))


def _headroom(stats: ChannelStats) -> float:
    """How far a scale reaches past the samples, as a multiple of their range.

    It grows as the peaks vary and the positions are few, since one clipped position then counts.
    """
    wanted = _HEADROOM_PER_SPREAD * stats.peak_spread / math.sqrt(stats.rows_per_sample)
    return min(1 + wanted, _MAX_HEADROOM)


def scale_and_zero_point(
    stats: ChannelStats, method: str, has_headroom: bool
) -> tuple[np.float32, np.uint8]:
    """An activation's uint8 parameters. `method` is "minmax", or "mse" for least squared error."""
    low, high = min(float(stats.low.min()), 0), max(float(stats.high.max()), 1e-12)
    if method == "mse":
        share = _best_range_share(stats, low, high)
        low, high = low * share, high * share
    scale = (high - low) / 255
    headroom = _headroom(stats) if has_headroom else 1
    return np.float32(scale * headroom), np.uint8(round(-low / scale))


def _fused_addends(sums: Iterable[ir.Node], parameters: Parameters) -> Iterator[ir.Value]:
    """Of each sum, the convolution's result with the coarsest scale, if only the sum reads it."""
    for node in sums:
        addends = [
            value
            for value in node.inputs
            if value and editing.producer(value, "Conv") and editing.sole_reader(value)
        ]
        if addends:
            yield max(addends, key=lambda value: float(parameters[value][0]))


def quantize_convolutions(
    graph: ir.Graph,
    convolutions: Sequence[ir.Node],
    stats: Stats,
    method: str,
    has_vnni: bool,
    writes_floats: bool,
) -> None:
    """With `writes_floats`, the engine's int8 convolution need not round its result.

    It then adds a residual before it rounds, and rounds nothing that only float32 nodes read.
    """
    followers = find_followers(graph, convolutions)
    int8_nodes = {*convolutions, *followers}
    int8_results = {result_of(node) for node in int8_nodes}
    quantized = int8_results | {input_of(node) for node in convolutions}
    # ONNX Runtime cannot fuse a Clip into a wider scale. After a SiLU, fine steps matter more.
    unbounded = {value for value in int8_results if not editing.producer(value, "Clip")}
    parameters = {v: scale_and_zero_point(stats[v], method, v in unbounded) for v in quantized}
    for node in followers:
        if node.op_type == "MaxPool":
            parameters[result_of(node)] = parameters[input_of(node)]
    for node in convolutions:
        input_scale, _ = parameters[input_of(node)]
        _quantize_weights(node, stats[input_of(node)], input_scale, has_vnni)

    if writes_floats:
        sums = (node for node in followers if node.op_type == "Add")
        quantized -= set(_fused_addends(sums, parameters))
        # That adds less error, and OpenVINO miscomputes DINOv2 if its patches are rounded.
        quantized -= {value for value in int8_results if int8_nodes.isdisjoint(value.consumers())}
    positions = {node: index for index, node in enumerate(graph)}
    for value in sorted(quantized, key=lambda value: value.name or ""):
        # A float32 node that reads a float32 node's result keeps the unrounded value.
        uses = [use for use in value.uses() if value in int8_results or use.node in int8_nodes]
        if not uses:
            continue
        first_reader = min((use.node for use in uses), key=lambda node: positions.get(node, 0))
        add = Builder(first_reader)
        as_int8 = add("QuantizeLinear", value, *parameters[value])
        restored = add("DequantizeLinear", as_int8, *parameters[value])
        for reader, index in uses:
            reader.replace_input_with(index, restored)


def _quantize_weights(
    node: ir.Node, input_stats: ChannelStats, input_scale: np.float32, has_vnni: bool
) -> None:
    weight, bias = weight_and_bias(node)
    filters, channels = weight.shape[:2]
    groups = node.attributes.get_int("group", 1)
    int8_weight, scales = round_filters(
        weight, input_stats.covariance if groups == 1 else None, has_vnni
    )

    # Bias correction: cancel the mean shift of the output that rounding the weights causes.
    error = (int8_weight.reshape(filters, channels, -1) * scales[:, None, None]).sum(2)
    error -= weight.reshape(filters, channels, -1).sum(2)
    input_means = np.repeat(input_stats.mean.reshape(groups, -1), filters // groups, axis=0)
    bias = bias - (error * input_means).sum(axis=1)

    # A filter of weights near zero has so small a scale that its bias would overflow int32.
    safe_scales = np.maximum(scales, np.abs(bias) / input_scale / 2**30).astype(np.float32)
    rescaled = int8_weight * along_first_axis(scales / safe_scales, weight.ndim)
    int8_weight = np.rint(rescaled).astype(np.int8)
    bias_scales = safe_scales * input_scale
    int32_bias = np.rint(bias / bias_scales).astype(np.int32)
    add = Builder(node)
    set_weight_and_bias(
        node,
        add("DequantizeLinear", int8_weight, safe_scales, np.zeros(filters, np.int8), axis=0),
        add("DequantizeLinear", int32_bias, bias_scales, axis=0),
    )
