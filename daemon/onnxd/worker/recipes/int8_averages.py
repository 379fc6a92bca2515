"""The range of an attention's result, which is an average of its values.

Over ordinary text, the averages are a few times smaller than the values. Over a text that repeats
itself they are as large, so a static scale must span the values.
"""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnxd.worker.graph import editing
from onnxd.worker.recipes.calibration import ChannelStats
from onnxd.worker.recipes.int8_matmul import Products, biased_result

# By operator, the index of the input that it averages.
_VALUES_INPUT = {"MatMul": 1, "Attention": 2, "MultiHeadAttention": 2, "GroupQueryAttention": 2}


def _before_moving(value: ir.Value | None) -> ir.Value | None:
    while move := editing.producer(value, "Reshape", "Transpose"):
        value = move.inputs[0]
    return value


def find_averages(layers: list[Products]) -> dict[ir.Value, ir.Value | None]:
    """Each layer's input that is an attention's result, with the values, if a layer writes them."""
    projections = {biased_result(node)[0] for layer in layers for node in layer.nodes}
    averages = {}
    for layer in layers:
        attention = editing.producer(_before_moving(layer.activation), *_VALUES_INPUT)
        if attention and attention.outputs[0] not in projections:
            given = editing.optional_input(attention, _VALUES_INPUT[attention.op_type])
            values = _before_moving(given)
            averages[layer.activation] = values if values in projections else None
    return averages


def spanning(average: ChannelStats, values: ChannelStats | None) -> ChannelStats | None:
    """The average's statistics with the values' range, if the two have the same channels."""
    if values is None or values.low.shape != average.low.shape:
        return None
    low, high = np.minimum(average.low, values.low), np.maximum(average.high, values.high)
    return replace(average, low=low, high=high)
