"""Nodes that tell, row by row, how far an input lies outside what static scales were calibrated on.

A reading is a number for each row, which grows as the row leaves the calibrated range. A
rehearsal sets a limit on each from the tuning samples.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from onnxd.worker.evaluate.guard import CLIPPED, EXTREMES, FAINTNESS, SATURATION
from onnxd.worker.graph import editing
from onnxd.worker.graph.editing import Builder, integers, reduce
from onnxd.worker.recipes.preprocessing import before_layers, holds_quantities
from onnxd.worker.values import Array

# Watching a tensor costs a pass over it. A row that clips does so in many layers, so a few will do.
MAX_WATCHED_TENSORS = 8
# After a ReLU or a GELU the values have a lower bound, so reaching the lowest level is not
# clipping.
_MAX_ZERO_POINT_OF_ONE_SIDE = 32
# Clipped positions are counted on a grid of about this many, in maps that have at least as many.
_GRID_POSITIONS = 14 * 14
_LAST_INDEX = np.iinfo(np.int32).max


class _End(NamedTuple):
    """How near each channel of an activation comes to one end of its scale."""

    # As [rows, channels], in uint8.
    extremes: ir.Value
    channels: int
    level: int
    zero_point: int


def static_activations(graph: ir.Graph) -> list[ir.Value]:
    """The activations that have been rounded with a calibrated scale, in the graph's order."""
    activations = []
    for node in graph:
        is_restored = node.op_type == "DequantizeLinear"
        quantize = editing.producer(node.inputs[0], "QuantizeLinear") if is_restored else None
        if quantize and not _has_row_scales(quantize):
            activations.append(node.outputs[0])
    return activations


def first_convolution_result(graph: ir.Graph) -> ir.Value | None:
    return next((node.outputs[0] for node in graph if node.op_type == "Conv"), None)


def _has_row_scales(quantize: ir.Node) -> bool:
    """Whether its rows were divided by scales of their own, so that none clips."""
    is_divided = any(node.op_type == "Div" for node in quantize.predecessors())
    return is_divided and bool(np.all(editing.constant(quantize.inputs[1]) == 1))


def _feeds_product(activation: ir.Value) -> bool:
    return any(reader.op_type in ("MatMul", "Gemm") for reader in activation.consumers())


def _quantizer(activation: ir.Value) -> ir.Node:
    (quantize,) = activation.producer().predecessors()  # type: ignore[union-attr]
    return quantize


def _unrounded(activation: ir.Value) -> ir.Value:
    source = _quantizer(activation).inputs[0]
    assert source
    return source


def _is_watchable(activation: ir.Value) -> bool:
    """False for a graph input, and for attention's queries and keys, which alone are signed.

    An input's own extremes say more, and pixels often reach the ends of their scale. Queries and
    keys have more headroom than the activation that they are computed from.
    """
    source, _, zero_point = _quantizer(activation).inputs
    assert source and zero_point
    return zero_point.dtype == ir.DataType.UINT8 and not source.is_graph_input()


class Readings:
    """Adds readings as [rows, readings], with a single row for a batch that has no rows."""

    def __init__(self, add: Builder, shapes: dict[str, tuple[int, ...]], by_row: bool) -> None:
        """`shapes` has those of the inputs and of the values that may be watched, by name."""
        self._add, self._shapes, self._by_row = add, shapes, by_row

    def add_all(self) -> dict[str, ir.Value]:
        """The readings that the graph has, by name."""
        readings = {}
        static = static_activations(self._add.graph)
        if static and (extremes := list(self._input_extremes(static))):
            readings[EXTREMES] = self._add("Concat", *extremes, axis=1)
        if watched := list(self._watched(static)):
            readings |= self._activation_readings(watched)
        # What the first layer clips, no later one can see.
        first = [value for value in static if _is_watchable(value)][:1]
        if maps := [v for v in dict.fromkeys(first + watched) if self._is_large_map(v)]:
            readings[SATURATION] = self._saturation(maps)
        if FAINTNESS not in readings and (result := first_convolution_result(self._add.graph)):
            readings |= self._unrounded_faintness(result)
        return readings

    def _shape(self, value: ir.Value) -> tuple[int, ...]:
        return self._shapes[value.name or ""]

    def _watched(self, static: list[ir.Value]) -> Iterator[ir.Value]:
        """The activation that costs least to watch, in each stretch of the graph."""

        def cost(value: ir.Value) -> tuple[bool, int]:
            # An engine adds to a residual in place, unless something else reads it.
            is_residual = any(reader.op_type == "Add" for reader in value.consumers())
            return is_residual, math.prod(self._shape(value))

        watchable = [v for v in static if len(self._shape(v)) > 1 and _is_watchable(v)]
        for stretch in np.array_split(np.arange(len(watchable)), MAX_WATCHED_TENSORS):
            if stretch.size:
                yield min((watchable[i] for i in stretch), key=cost)

    def _rows(self, value: ir.Value) -> ir.Value:
        return self._add("Flatten", value, axis=1 if self._by_row else 0)

    def _inputs_and_prepared(self, static: list[ir.Value]) -> Iterator[ir.Value]:
        """Each input of quantities, and the form in which it is first rounded."""
        for value in self._add.graph.inputs:
            if not ((shape := self._shape(value)) and holds_quantities(value)):
                continue
            yield value
            prepared = before_layers(value)
            first = next((activation for activation in static if activation in prepared), None)
            if first and self._shape(first)[0] == shape[0]:
                yield _unrounded(first)

    def _input_extremes(self, static: list[ir.Value]) -> Iterator[ir.Value]:
        """Yield the maximum and the negated minimum of each of those."""
        add = self._add
        for value in dict.fromkeys(self._inputs_and_prepared(static)):
            rows = self._rows(add("Cast", value, to=ir.DataType.FLOAT))
            yield reduce(add, "ReduceMax", rows, [1], keepdims=1)
            yield add("Neg", reduce(add, "ReduceMin", rows, [1], keepdims=1))

    def _unrounded_faintness(self, result: ir.Value) -> dict[str, ir.Value]:
        """The negated mean span of a convolution's channels, such as those of patches."""
        add, positions = self._add, list(range(2, len(self._shape(result))))
        lows, highs = (reduce(add, end, result, positions) for end in ("ReduceMin", "ReduceMax"))
        spans = self._rows(add("Cast", add("Sub", lows, highs), to=ir.DataType.FLOAT))
        return {FAINTNESS: reduce(add, "ReduceMean", spans, [1], keepdims=1)}

    def _is_large_map(self, activation: ir.Value) -> bool:
        positions = math.prod(self._shape(activation)[2:])
        return positions >= _GRID_POSITIONS and not _feeds_product(activation)

    def _clipped_positions(self, activation: ir.Value) -> ir.Value:
        """Each channel's share of positions at the top of the scale, on a coarse grid."""
        add, dequantize, sizes = self._add, activation.producer(), self._shape(activation)[2:]
        assert dequantize
        rounded, rank = dequantize.inputs[0], len(sizes)
        axes = list(range(2, 2 + rank))
        # It is odd, since a pattern such as scan lines has a period of 2.
        step = int((math.prod(sizes) / _GRID_POSITIONS) ** (1 / rank)) | 1
        if step > 1:
            bounds = [0] * rank, [_LAST_INDEX] * rank, axes, [step] * rank
            rounded = add("Slice", rounded, *map(integers, bounds))
        levels = add("Cast", rounded, to=ir.DataType.FLOAT)
        return reduce(add, "ReduceMean", add("Relu", add("Sub", levels, np.float32(254))), axes)

    def _saturation(self, maps: list[ir.Value]) -> ir.Value:
        """The largest share of its positions at which any one channel clips.

        Noise can drive a single channel far past its scale, and leave all others in their range.
        """
        shares = self._add("Concat", *map(self._clipped_positions, maps), axis=1)
        return reduce(self._add, "ReduceMax", self._rows(shares), [1], keepdims=1)

    def _ends(self, activation: ir.Value) -> Iterator[_End]:
        shape, dequantize = self._shape(activation), activation.producer()
        assert dequantize
        rounded, _, zero_point = dequantize.inputs
        assert rounded
        zero = int(np.max(np.asarray(editing.constant(zero_point))))
        channel_axis = len(shape) - 1 if _feeds_product(activation) else 1
        positions = [axis for axis in range(1, len(shape)) if axis != channel_axis]
        levels = {"ReduceMax": 255}
        if zero > _MAX_ZERO_POINT_OF_ONE_SIDE:
            levels["ReduceMin"] = 0
        for operator, level in levels.items():
            extremes = reduce(self._add, operator, rounded, positions) if positions else rounded
            yield _End(extremes, shape[channel_axis], level, zero)

    def _activation_readings(self, activations: list[ir.Value]) -> dict[str, ir.Value]:
        """For each activation, the share of its channels that clip, and their negated mean span.

        A small node takes longer to start than to run, so all activations share these few.
        """
        add = self._add
        ends = [(i, end) for i, value in enumerate(activations) for end in self._ends(value)]

        def by_channel(by_end: list[Any]) -> Array:
            return np.repeat(by_end, [end.channels for _, end in ends], axis=0).astype(np.float32)

        levels = by_channel([end.level for _, end in ends])
        averages = by_channel([np.eye(len(activations))[i] / end.channels for i, end in ends])
        joined = add("Concat", *(end.extremes for _, end in ends), axis=1)
        extremes = add("Cast", joined, to=ir.DataType.FLOAT)
        is_clipped = add("Cast", add("Equal", extremes, levels), to=ir.DataType.FLOAT)
        readings = {CLIPPED: add("MatMul", is_clipped, averages)}
        # A short text spans less than a long one, yet after a layer norm its rows are no fainter.
        if of_convolutions := [i for i, v in enumerate(activations) if not _feeds_product(v)]:
            reach = add("Sub", extremes, by_channel([end.zero_point for _, end in ends]))
            towards_zero = np.where(levels[:, None], -averages, averages)[:, of_convolutions]
            readings[FAINTNESS] = add("MatMul", reach, towards_zero)
        if self._by_row:
            return readings
        return {n: reduce(add, "ReduceMean", rows, [0], keepdims=1) for n, rows in readings.items()}
