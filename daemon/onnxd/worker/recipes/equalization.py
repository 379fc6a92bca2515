"""Let each channel of a convolution's input use as much of a static scale as is safe."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from onnxd.worker.graph import editing
from onnxd.worker.graph.editing import Builder
from onnxd.worker.recipes.calibration import ChannelStats
from onnxd.worker.recipes.int8_conv import (
    Stats,
    along_first_axis,
    find_convolutions,
    find_followers,
    input_of,
    is_convolution,
    result_of,
    set_weight_and_bias,
    weight_and_bias,
)
from onnxd.worker.recipes.int8_weights import quiet_peak
from onnxd.worker.values import Array

# Scaling a channel before these operators is the same as scaling it after them.
_COMMUTES_WITH_SCALING = (
    *("MaxPool", "AveragePool", "GlobalAveragePool"),
    *("Relu", "LeakyRelu", "Add", "Identity"),
)
# A channel's headroom is e to the power of this times its layer's squared peak spread. That gives
# about 1.3 in a ResNet's first layers, and over 10 in its last.
_HEADROOM_PER_SQUARED_SPREAD = 10
# The other addend of a sum is taken to stay below this many times its highest on the samples.
_ADDEND_HEADROOM = 1.1
# A Mul costs a pass over its input, so it may leave at most this share of the rounding's variance.
_MAX_NOISE_SHARE_FOR_MUL = 0.8


def narrow_addends(graph: ir.Graph, stats: Stats) -> None:
    """Leave out of an addend's range the values so low that the ReLU after the sum gives 0 anyway.

    A ResNet's shortcut reaches 20 times as far below 0 as the sum ever rises above it.
    """
    for relu in (node for node in graph if node.op_type == "Relu"):
        total = editing.producer(relu.inputs[0], "Add")
        if not (total and editing.sole_reader(total.outputs[0])):
            continue
        addends = [value for value in total.inputs if value and value in stats]
        if len(addends) < 2 or len({len(stats[value].low) for value in addends}) > 1:
            continue
        for value, other in (addends, addends[::-1]):
            if editing.producer(value, "Conv") and editing.sole_reader(value):
                seen, floor = stats[value], -_ADDEND_HEADROOM * np.maximum(stats[other].high, 0)
                low, high, rows = (np.maximum(x, floor) for x in (seen.low, seen.high, seen.rows))
                stats[value] = replace(seen, low=low, high=high, rows=rows)


@dataclass
class _Region:
    """Activations whose channels must be scaled together, and the convolutions around them."""

    values: list[ir.Value]
    writers: set[ir.Node] = field(default_factory=set)
    readers: set[ir.Node] = field(default_factory=set)
    # False if anything but those convolutions would notice the scaling.
    is_closed: bool = True


def _region_around(start: ir.Value) -> _Region:
    region = _Region([start])
    for value in region.values:  # The list grows during the loop.
        if value.is_graph_output() or value.producer() is None:
            region.is_closed = False
        for node in filter(None, (value.producer(), *value.consumers())):
            if node.op_type in _COMMUTES_WITH_SCALING and not node.domain:
                for neighbour in (*node.inputs, node.outputs[0]):
                    if neighbour and neighbour not in region.values:
                        region.values.append(neighbour)
            elif is_convolution(node) and node is value.producer():
                region.writers.add(node)
            elif is_convolution(node):
                region.readers.add(node)
            else:
                region.is_closed = False
    return region


def _relative_bounds(stats: ChannelStats) -> Array:
    """What each channel may reach on unseen inputs, as a share of the largest channel's peak.

    An early layer's channels reach much the same peaks on any few photos. A late layer's stand for
    things that the samples may not show, so any of them may be as large as the largest.
    """
    peak = stats.peak / max(stats.peak.max(), 1e-30)
    headroom = np.exp(min(_HEADROOM_PER_SQUARED_SPREAD * stats.peak_spread**2, 10))
    return np.asarray(np.minimum(np.maximum(peak, quiet_peak(peak)) * headroom, 1))


def _divisors(activations: list[ChannelStats], strength: float) -> Array:
    """From a `strength` of 0.5 on, every channel may fill the scale."""
    bounds = np.max([_relative_bounds(stats) for stats in activations], axis=0)
    return np.asarray(bounds ** min(2 * strength, 1), np.float32)


def _set_floats(convolution: ir.Node, weight: Array, bias: Array) -> None:
    add = Builder(convolution)
    set_weight_and_bias(convolution, add.weight(weight), add.weight(bias))


def _multiply_inputs(convolution: ir.Node, factors: Array) -> None:
    """Make its weights multiply each input channel by its factor."""
    weight, bias = weight_and_bias(convolution)
    by_group = factors.reshape(-1, weight.shape[1], *[1] * (weight.ndim - 2))
    _set_floats(convolution, weight * by_group.repeat(len(weight) // len(by_group), axis=0), bias)


def equalize(graph: ir.Graph, stats: Stats, strength: float) -> None:
    """Even out the channels of activations that only convolutions write and read.

    The scaling moves into those convolutions' weights, so the graph's outputs do not change.
    """
    visited: set[ir.Value] = set()
    for convolution in find_convolutions(graph):
        if convolution.outputs[0] in visited:
            continue
        region = _region_around(convolution.outputs[0])
        visited.update(region.values)
        calibrated = [value for value in region.values if value in stats]
        widths = {len(stats[value].peak) for value in calibrated}
        if not region.is_closed or not region.readers or len(widths) != 1:
            continue
        divisors = _divisors([stats[value] for value in calibrated], strength)
        for node in region.readers:
            _multiply_inputs(node, divisors)
        for node in region.writers:
            weight, bias = weight_and_bias(node)
            _set_floats(node, weight / along_first_axis(divisors, weight.ndim), bias / divisors)
        for value in calibrated:
            stats[value] = stats[value].divided(divisors)


def _after_convolutions(graph: ir.Graph) -> set[ir.Value]:
    values: set[ir.Value] = set()
    for node in graph:
        if node.op_type == "Conv" or not values.isdisjoint(node.inputs):
            values.update(node.outputs)
    return values


def equalize_float_inputs(
    graph: ir.Graph, convolutions: Sequence[ir.Node], stats: Stats, strength: float
) -> None:
    """Even out the channels that these convolutions read from a float32 node, with a Mul.

    No scaling passes through a SiLU or a hard swish, after which channels differ a hundredfold.
    """
    int8_results = set(map(result_of, (*convolutions, *find_followers(graph, convolutions))))
    # The model's input keeps one scale, since the guard reads only its whole range.
    eligible = _after_convolutions(graph) - int8_results
    for value in dict.fromkeys(map(input_of, convolutions)):
        divisors = _divisors([stats[value]], strength)
        if value not in eligible or np.square(divisors).mean() > _MAX_NOISE_SHARE_FOR_MUL:
            continue
        readers = [node for node in convolutions if input_of(node) is value]
        weight, _ = weight_and_bias(readers[0])
        even = Builder(readers[0])("Mul", value, along_first_axis(1 / divisors, weight.ndim - 1))
        stats[even] = stats[value].divided(divisors)
        for node in readers:
            node.replace_input_with(0, even)
            _multiply_inputs(node, divisors)
