"""int8 matrix products in standard operators, with calibrated scales where those will do.

One scale serves all channels, so each channel is first shifted and scaled to fill it evenly. The
weights and the bias undo that. An engine folds both steps into its quantizing.
"""

import itertools
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxd.worker.graph import editing
from onnxd.worker.graph.editing import Builder
from onnxd.worker.recipes.calibration import ChannelStats
from onnxd.worker.recipes.int8_matmul import (
    Products,
    add_row_scales,
    best_zero_point,
    biased_result,
)
from onnxd.worker.recipes.int8_weights import Pairs, round_gptq, round_weights, smoothing_divisors
from onnxd.worker.values import Array

_STRENGTHS = (0, 0.25, 0.5, 0.65, 0.8)
# The scale reaches this far past the samples' extremes, so that similar inputs seldom clip.
_HEADROOM = 1.1
# GPTQ leaves about this share of the squared error of rounding each weight to the nearest.
_GPTQ_ERROR_SHARE = 0.3
# A row's own scale already follows most outliers, so less smoothing suits it.
_STRENGTH_PER_ROW = 0.3


@dataclass(frozen=True)
class _Fit:
    """An activation becomes (x - shifts) / divisors, which runs from `low` to `high`."""

    shifts: Array
    divisors: Array
    low: float
    high: float

    @property
    def scale(self) -> float:
        return (self.high - self.low) / 255


def _fit(stats: ChannelStats, weight: Array, shifts: Array, strength: float) -> _Fit:
    low, high = stats.low - shifts, stats.high - shifts
    divisors = smoothing_divisors(np.maximum(high, -low), np.abs(weight).max(1), strength)
    ends = min((low / divisors).min(), 0), max((high / divisors).max(), 1e-12)
    return _Fit(shifts, divisors, *(float(end) * _HEADROOM for end in ends))


def _output_error(fit: _Fit, stats: ChannelStats, weight: Array) -> float:
    """The squared error that rounding the activation and the weights adds to the product."""
    scaled = weight * fit.divisors[:, None]
    from_activation = fit.scale**2 * np.square(scaled).sum()
    weight_scales = np.abs(scaled).max(0) / 127
    from_weights = np.square(weight_scales).sum() * (stats.rows.var(0) / fit.divisors**2).sum()
    if stats.covariance is not None:
        from_weights *= _GPTQ_ERROR_SHARE
    return float(from_activation + from_weights) / 12


def _best_fit(stats: ChannelStats, weight: Array) -> _Fit:
    shifts = (np.zeros_like(stats.mean), stats.mean.astype(np.float32))
    fits = (_fit(stats, weight, *choice) for choice in itertools.product(shifts, _STRENGTHS))
    return min(fits, key=lambda fit: _output_error(fit, stats, weight))


def _needs_row_scales(fit: _Fit, stats: ChannelStats, min_steps: int) -> bool:
    """Whether a static scale would be coarse for a typical row, as after a GELU, or would clip.

    With one row for each sample, as in a classifier's head, the samples miss the extremes.
    """
    if stats.rows_per_sample <= 1:
        return True
    typical_deviation = np.median(((stats.rows - fit.shifts) / fit.divisors).std(axis=1))
    return bool(typical_deviation < min_steps * fit.scale)


def quantize_products(
    layer: Products, stats: ChannelStats, has_vnni: bool, min_steps: int = 0, per_row: bool = False
) -> None:
    """Each row gets its own scale with `per_row`, or if a typical one spans under `min_steps`."""
    operands = layer.operands(stats)
    stats, weights = operands.stats, operands.weights
    weight = np.hstack(weights)
    fit = _best_fit(stats, weight)
    if per_row := per_row or _needs_row_scales(fit, stats, min_steps):
        fit = _fit(stats, weight, fit.shifts, _STRENGTH_PER_ROW)
    pairs: Pairs = "none" if has_vnni else "adjacent"
    scaled = weight * fit.divisors[:, None]
    rounded, scales = round_weights(scaled, pairs)
    if (covariance := stats.divided(fit.divisors).covariance) is not None:
        rounded = round_gptq(scaled / scales, covariance, pairs)
    # Bias correction: on the mean input, the product gives exactly the float result.
    mean_input = (stats.mean - fit.shifts) / fit.divisors
    offsets = (stats.mean @ weight - mean_input @ (rounded * scales)).astype(np.float32)

    add, factors = Builder(layer.nodes[0]), 1 / (operands.divisors * fit.divisors)
    fitted = add("Mul", operands.activation, factors.astype(np.float32))
    if fit.shifts.any():
        fitted = add("Add", fitted, (-fit.shifts / fit.divisors).astype(np.float32))
    scale, zero_point, row_scales = fit.scale, round(-fit.low / fit.scale), None
    if per_row:
        scale, zero_point = 1, best_zero_point((stats.rows - fit.shifts) / fit.divisors)
        row_scales = add_row_scales(add, fitted, zero_point)
        fitted = add("Div", fitted, row_scales)
    parameters = np.float32(scale), np.uint8(zero_point)
    restored = add("DequantizeLinear", add("QuantizeLinear", fitted, *parameters), *parameters)
    start = 0
    for node, part in zip(layer.nodes, weights, strict=True):
        columns = slice(start, start := start + part.shape[1])
        add, zero_points = Builder(node), np.zeros(part.shape[1], np.int8)
        matrix = add("DequantizeLinear", rounded[:, columns], scales[columns], zero_points, axis=1)
        product = add("MatMul", restored, matrix)
        if row_scales:
            product = add("Mul", product, row_scales)
        _replace_product(node, product, offsets[columns])


def _replace_product(node: ir.Node, product: ir.Value, offsets: Array) -> None:
    add, (result, bias) = Builder(node), biased_result(node)
    if (constant := editing.constant(bias)) is not None:
        offsets, bias = offsets + constant, None
    product = add("Add", product, offsets)
    editing.substitute(result, add("Add", product, bias) if bias else product)
