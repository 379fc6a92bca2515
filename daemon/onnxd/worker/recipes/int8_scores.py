"""Round attention's queries and keys to int8, so that their product runs in int8 too.

Both are signed, and without VNNI such a product saturates.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxd.worker.graph import editing
from onnxd.worker.graph.editing import Builder
from onnxd.worker.recipes.calibration import ChannelStats
from onnxd.worker.recipes.int8_matmul import Products, biased_result

# The scale reaches this far past the samples' extreme.
_HEADROOM = 1.25


@dataclass(frozen=True)
class Projection:
    """The queries or the keys, before they are split into heads."""

    value: ir.Value
    # The index of the layer that computes them.
    layer: int


def _before_moving(value: ir.Value | None) -> ir.Value | None:
    """The value before any reshapes and transposes, if nothing else reads along the way."""
    while value and editing.sole_reader(value):
        if not (move := editing.producer(value, "Reshape", "Transpose")):
            return value
        value = move.inputs[0]
    return None


def find_scores(graph: ir.Graph, layers: list[Products]) -> list[list[Projection]]:
    """The two factors of each product that multiplies one layer's result by another's."""
    projections: dict[ir.Value | None, Projection] = {}
    for index, layer in enumerate(layers):
        for result, _ in map(biased_result, layer.nodes):
            projections[result] = Projection(result, index)
    factors = ([*map(_before_moving, node.inputs)] for node in graph if node.op_type == "MatMul")
    return [
        [projections[value] for value in pair]
        for pair in factors
        if all(value in projections for value in pair)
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
