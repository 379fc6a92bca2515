"""Static scales around attention: for its queries and keys, and for its result.

Queries and keys in int8 make their product run in int8 too. Both are signed, and without VNNI such
a product saturates.

The result is an average of the values. Over ordinary text, the averages are a few times smaller
than the values. Over a text that repeats itself they are as large, so a scale must span the values.
"""

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from onnxd.worker.graph import editing
from onnxd.worker.graph.editing import Builder
from onnxd.worker.recipes.calibration import ChannelStats
from onnxd.worker.recipes.int8_matmul import Products, biased_result

# The scale of queries and keys reaches this far past the samples' extreme.
_HEADROOM = 1.25
# By operator, the index of the input that it averages.
_VALUES_INPUT = {"MatMul": 1, "Attention": 2, "MultiHeadAttention": 2, "GroupQueryAttention": 2}


@dataclass(frozen=True)
class Projection:
    """The queries, the keys or the values, before they are split into heads."""

    value: ir.Value
    # The index of the layer that computes them.
    layer: int


def _projections(layers: list[Products]) -> dict[ir.Value | None, Projection]:
    return {
        result: Projection(result, index)
        for index, layer in enumerate(layers)
        for result, _ in map(biased_result, layer.nodes)
    }


def _trail(value: ir.Value | None) -> list[ir.Value | None]:
    """The value, and what it was before each reshape or transpose."""
    trail = [value]
    while move := editing.producer(trail[-1], "Reshape", "Transpose"):
        trail.append(move.inputs[0])
    return trail


def find_scores(graph: ir.Graph, layers: list[Products]) -> list[list[Projection]]:
    """The two factors of each product that alone reads two layers' results, and multiplies them."""
    projections = _projections(layers)
    pairs = ([*map(_trail, node.inputs)] for node in graph if node.op_type == "MatMul")
    return [
        [projections[trail[-1]] for trail in pair]
        for pair in pairs
        if all(trail[-1] in projections for trail in pair)
        and all(value and editing.sole_reader(value) for trail in pair for value in trail)
    ]


def quantize_scores(factors: list[Projection], stats: dict[ir.Value, ChannelStats]) -> None:
    # With one row for each sample, there is little to gain, and the samples miss the extremes.
    if not all(f.value in stats and stats[f.value].rows_per_sample > 1 for f in factors):
        return
    for factor in factors:
        ((reader, index),) = factor.value.uses()
        scale = max(stats[factor.value].peak.max() * _HEADROOM / 127, 1e-12)
        add, parameters = Builder(reader), (np.float32(scale), np.int8(0))
        rounded = add("QuantizeLinear", factor.value, *parameters)
        reader.replace_input_with(index, add("DequantizeLinear", rounded, *parameters))


def find_averages(layers: list[Products]) -> dict[ir.Value, ir.Value | None]:
    """Each layer's input that is an attention's result, with the values, if a layer writes them."""
    projections, averages = _projections(layers), {}
    for layer in layers:
        attention = editing.producer(_trail(layer.activation)[-1], *_VALUES_INPUT)
        if attention and attention.outputs[0] not in projections:
            given = editing.optional_input(attention, _VALUES_INPUT[attention.op_type])
            values = _trail(given)[-1]
            averages[layer.activation] = values if values in projections else None
    return averages


def spanning(average: ChannelStats, values: ChannelStats | None) -> ChannelStats | None:
    """The average's statistics with the values' range, if the two have the same channels."""
    if values is None or values.low.shape != average.low.shape:
        return None
    low, high = np.minimum(average.low, values.low), np.maximum(average.high, values.high)
    return replace(average, low=low, high=high)
