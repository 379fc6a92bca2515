"""Static int8 for convolutions, written as quantize/dequantize pairs that the runtime fuses."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxd.worker.graph import editing
from onnxd.worker.graph.editing import Builder
from onnxd.worker.recipes.calibration import Channels
from onnxd.worker.recipes.int8_weights import balance, round_together, round_weights
from onnxd.worker.values import Array

Seen = dict[ir.Value, Channels]
_POOLS = ("MaxPool", "AveragePool", "GlobalAveragePool")
# Scaling a channel before these is the same as scaling it after.
_SCALE_FREE = (*_POOLS, "Relu", "LeakyRelu", "Add", "Identity")


def _weights(node: ir.Node) -> tuple[Array, Array] | None:
    if node.domain or node.op_type != "Conv":
        return None
    weight, given = editing.constant(node.inputs[1]), [*node.inputs, None][2]
    if weight is None or weight.dtype != np.float32:
        return None
    bias = editing.constant(given) if given else np.zeros(len(weight), np.float32)
    return None if bias is None else (weight, bias)


def _set_weights(node: ir.Node, weight: ir.Value, bias: ir.Value) -> None:
    node.resize_inputs(3)
    node.replace_input_with(1, weight)
    node.replace_input_with(2, bias)


def find_convolutions(graph: ir.Graph) -> list[ir.Node]:
    return [node for node in graph if _weights(node)]


def work(node: ir.Node, seen: Seen) -> float:
    weight = editing.constant(node.inputs[1])
    return 0 if weight is None else seen[result_of(node)].rows_per_sample * weight.size


def result_of(node: ir.Node) -> ir.Value:
    """The node's output, after a ReLU or clip if one follows: rounding to its range does both."""
    reader = editing.sole_reader(node.outputs[0])
    return reader.outputs[0] if reader and reader.op_type in ("Relu", "Clip") else node.outputs[0]


def _source(node: ir.Node) -> ir.Value:
    assert node.inputs[0] is not None
    return node.inputs[0]


def _joins(graph: ir.Graph, rounded: set[ir.Value]) -> list[ir.Node]:
    """Additions and pools whose inputs are all in int8, so that they can stay in it."""
    joins = []
    for node in graph:
        if node.op_type in ("Add", "MaxPool") and all(value in rounded for value in node.inputs):
            joins.append(node)
            rounded.add(result_of(node))
    return joins


def watched_values(graph: ir.Graph) -> set[ir.Value]:
    convolutions = find_convolutions(graph)
    watched = {value for node in convolutions for value in (_source(node), result_of(node))}
    _joins(graph, watched)
    return watched


def equalize(graph: ir.Graph, seen: Seen, strength: float) -> None:
    """Even out the channels of each activation that only convolutions write and read. Exact."""
    done: set[ir.Value] = set()
    for start in (node.outputs[0] for node in find_convolutions(graph)):
        region, writers, readers = [start], set(), set()
        closed = start not in done
        for value in region:
            closed &= not value.is_graph_output() and value.producer() is not None
            for node in filter(None, (value.producer(), *value.consumers())):
                if node.op_type in _SCALE_FREE and not node.domain:
                    region += [v for v in (*node.inputs, node.outputs[0]) if v and v not in region]
                elif _weights(node) and node is value.producer():
                    writers.add(node)
                elif _weights(node) and node.attributes.get_int("group", 1) == 1:
                    readers.add(node)
                else:
                    closed = False
        done.update(region)
        peaks = [seen[value].peak for value in region if value in seen]
        if not closed or not readers or len({len(peak) for peak in peaks}) != 1:
            continue
        reading = [np.abs(found[0]) for found in map(_weights, readers) if found]
        relative = [
            w / np.maximum(w.reshape(len(w), -1).max(1), 1e-30).reshape(-1, *[1] * (w.ndim - 1))
            for w in reading
        ]
        weight_peak = np.max([w.swapaxes(0, 1).reshape(w.shape[1], -1).max(1) for w in relative], 0)
        divisor = balance(np.max(peaks, axis=0), weight_peak, strength)
        for node in writers | readers:
            weight, bias = _weights(node)  # type: ignore[misc]
            spread = divisor.reshape(-1, *[1] * (weight.ndim - 2))
            weight = weight * spread if node in readers else weight
            if node in writers:
                weight, bias = weight / spread[:, None], bias / divisor
            _set_weights(node, Builder(node).weight(weight), Builder(node).weight(bias))
        seen |= {value: seen[value].divided(divisor) for value in region if value in seen}


def activation_grid(seen: Channels, method: str) -> tuple[np.float32, np.uint8]:
    """The step and zero point of an activation, by "minmax" or by least squared error, "mse"."""
    low, high = min(float(seen.low.min()), 0), max(float(seen.high.max()), 1e-12)
    if method == "mse":
        # The sampled rows may hold no extreme, so each channel's own are counted in as rare values.
        rare = np.r_[seen.low, seen.high]
        rarity = 1 / (32 * seen.rows_per_sample * len(seen.low))

        def loss(share: float) -> float:
            def clipped(found: Array) -> Array:
                return np.asarray((found - found.clip(low * share, high * share)) ** 2)

            rounding = ((high - low) * share / 255) ** 2 / 12 * np.mean(seen.rows != 0)
            return float(rounding + clipped(seen.rows).mean() + rarity * clipped(rare).sum())

        share = min(np.geomspace(0.15, 1, 16), key=loss)
        low, high = low * share, high * share
    step = (high - low) / 255
    return np.float32(step), np.uint8(round(-low / step))


def quantize_convolutions(
    graph: ir.Graph, chosen: Sequence[ir.Node], seen: Seen, method: str
) -> None:
    written = {result_of(node) for node in chosen}
    rounded = written | {_source(node) for node in chosen}
    joins = _joins(graph, rounded)
    written |= {result_of(node) for node in joins}
    grids = {value: activation_grid(seen[value], method) for value in rounded}
    for node in joins:
        if node.op_type == "MaxPool":
            grids[result_of(node)] = grids[_source(node)]
    for node in chosen:
        _quantize_weights(node, seen[_source(node)], grids[_source(node)][0])
    in_int8, order = {*chosen, *joins}, {node: index for index, node in enumerate(graph)}
    for value in sorted(rounded, key=lambda value: value.name or ""):
        # A float reader of a float value is spared the rounding.
        uses = [use for use in value.uses() if value in written or use.node in in_int8]
        if uses:
            add = Builder(min((use.node for use in uses), key=lambda node: order.get(node, 0)))
            restored = add(
                "DequantizeLinear", add("QuantizeLinear", value, *grids[value]), *grids[value]
            )
            for reader, index in uses:
                reader.replace_input_with(index, restored)


def _quantize_weights(node: ir.Node, source: Channels, step: np.float32) -> None:
    weight, bias = _weights(node)  # type: ignore[misc]
    # The kernel sums over input channels first; an odd count lets a pair span two positions.
    summed = np.moveaxis(weight, 1, -1)
    whole, scales = round_weights(summed.reshape(len(weight), -1).T, weight.shape[1] % 2 == 0)
    whole = np.moveaxis(whole.T.reshape(summed.shape), -1, 1)
    groups = node.attributes.get_int("group", 1)
    if groups == 1 and source.covariance is not None:
        steps = weight.swapaxes(0, 1) / scales.reshape(-1, *[1] * (weight.ndim - 2))
        rounded = round_together(
            steps.reshape(len(steps), -1), source.covariance, len(steps) % 2 == 0
        )
        whole = rounded.reshape(steps.shape).swapaxes(0, 1)
    # Bias correction: take back the mean shift that the rounding of the weights causes.
    error = (whole.reshape(len(weight), weight.shape[1], -1) * scales[:, None, None]).sum(2)
    error -= weight.reshape(*error.shape, -1).sum(2)
    means = np.repeat(source.mean.reshape(groups, -1), len(weight) // groups, axis=0)
    bias = bias - (error * means).sum(axis=1)
    # Weights near zero would leave a step so fine that the bias overflows its int32.
    coarse = np.maximum(scales, np.abs(bias) / step / 2**30).astype(np.float32)
    whole = np.rint(whole * (scales / coarse).reshape(-1, *[1] * (whole.ndim - 1))).astype(np.int8)
    add, bias_steps = Builder(node), coarse * step
    _set_weights(
        node,
        add("DequantizeLinear", whole, coarse, np.zeros(len(coarse), np.int8), axis=0),
        add("DequantizeLinear", np.rint(bias / bias_steps).astype(np.int32), bias_steps, axis=0),
    )
