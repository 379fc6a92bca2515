"""Round weights to int8 so that the processor's kernels cannot saturate on them."""

from typing import Literal

import numpy as np

from onnxd.worker.values import Array

# Added to the covariance's diagonal, as a share of that diagonal's mean.
_GPTQ_DAMPING = 0.03
_GPTQ_BLOCK_ROWS = 64
# A channel that was quiet on the samples may be loud on other inputs. So smoothing assumes that
# its peak is at least this share of the median peak.
_MIN_RELATIVE_PEAK = 0.2
# The assumed correlation between neighbouring positions of a convolution's input.
_NEIGHBOUR_CORRELATION = 0.8
# Up to this many weights, a filter's positions offset each other's errors too.
_MAX_WEIGHTS_ROUNDED_TOGETHER = 1200


# Which two weights a kernel may add in 16 bits: "adjacent" ones along the summed axis, "any" two,
# or "none", on a processor with VNNI.
Pairs = Literal["adjacent", "any", "none"]


def round_weights(weights: Array, pairs: Pairs = "adjacent") -> tuple[Array, Array]:
    """Return int8 weights and one scale per column. Axis 0 is the axis that the product sums over.

    Without VNNI, x86 adds two neighbouring uint8 × int8 products in 16 bits, which overflows if
    the two weights sum past 128. Bounding just those sums keeps most of the eighth bit.
    If any two weights may be added, seven bits are left.
    """
    peak = pair_peak = np.abs(weights).max(axis=0)
    if pairs == "adjacent":
        pair_peak = np.abs(weights[1:] + weights[:-1]).max(axis=0, initial=0)
    elif pairs == "any":
        pair_peak = 2 * peak
    # 127 rather than 128, since rounding two weights adds up to 1 to their sum.
    scale = (np.maximum(peak, pair_peak) / 127).astype(np.float32)
    scale[scale < np.finfo(np.float32).tiny] = 1
    return np.rint(weights / scale).astype(np.int8), scale


def round_gptq(scaled: Array, covariance: Array, pairs: Pairs) -> Array:
    """Round one input channel's weights at a time, and let later channels offset the error.

    `scaled` is the weights divided by their scales, as [inputs, outputs]. Sums of neighbouring
    weights stay within the bound that `round_weights` explains.
    """
    damping = _GPTQ_DAMPING * covariance.diagonal().mean() + 1e-30
    damped = covariance + np.eye(len(scaled)) * damping
    upper_factor = np.linalg.cholesky(damped[::-1, ::-1])[::-1, ::-1]
    # feedback[i, j] is how much of channel j's rounding error the later channel i takes up.
    feedback = np.ascontiguousarray((upper_factor / upper_factor.diagonal()).T, np.float32)
    errors, rounded = np.zeros(scaled.shape, np.float32), np.zeros(scaled.shape, np.float32)
    for start in range(0, len(scaled), _GPTQ_BLOCK_ROWS):
        block = slice(start, start + _GPTQ_BLOCK_ROWS)
        targets = scaled[block] + feedback[block, :start] @ errors[:start]
        for row, target in enumerate(targets, start):
            nearest = np.rint(target + feedback[row, start:row] @ errors[start:row])
            if pairs == "adjacent":
                previous = rounded[row - 1]
                rounded[row] = nearest.clip(-128 - previous, 128 - previous).clip(-127, 127)
            else:
                limit = 64 if pairs == "any" else 127
                rounded[row] = nearest.clip(-limit, limit)
            errors[row] = scaled[row] - rounded[row]
    return rounded.astype(np.int8)


def round_filters(weight: Array, covariance: Array | None, has_vnni: bool) -> tuple[Array, Array]:
    """A convolution's weight in int8, and a scale for each filter.

    With the `covariance` between its input channels, it is rounded by GPTQ.
    """
    filters, channels, *kernel = weight.shape
    # The kernel sums over input channels first. With an odd number of them, a pair of neighbouring
    # weights can span two positions of the filter.
    pairs: Pairs = "any" if channels % 2 else "adjacent"
    if has_vnni:
        pairs = "none"
    columns = np.moveaxis(weight, 1, -1).reshape(filters, -1).T
    rounded, scales = round_weights(columns, pairs)
    if covariance is not None and len(columns) <= _MAX_WEIGHTS_ROUNDED_TOGETHER:
        # Neighbouring pixels are correlated, so GPTQ can also cancel rounding errors between a
        # filter's positions. Early filters need that, since they cancel an image's smooth part.
        for size in reversed(kernel):
            distances = np.abs(np.arange(size)[:, None] - np.arange(size))
            covariance = np.kron(_NEIGHBOUR_CORRELATION**distances, covariance)
        rounded = round_gptq(columns / scales, covariance, pairs)
    elif covariance is not None:
        by_channel = (columns / scales).reshape(-1, channels, filters).swapaxes(0, 1)
        rounded = round_gptq(by_channel.reshape(channels, -1), covariance, pairs)
        rounded = rounded.reshape(by_channel.shape).swapaxes(0, 1).reshape(columns.shape)
    return np.moveaxis(rounded.T.reshape(filters, *kernel, channels), -1, 1), scales


def _median_peak(peak: Array) -> float:
    return float(np.median(peak[peak > 0])) if peak.any() else 1


def quiet_peak(peak: Array) -> float:
    """The least that a channel is assumed to reach, given all channels' peaks."""
    return _MIN_RELATIVE_PEAK * _median_peak(peak)


def smoothing_divisors(activation_peak: Array, weight_peak: Array, strength: float) -> Array:
    """Per-channel divisors that move an activation's outliers into the weights that read it."""

    def relative_to_median(peak: Array) -> Array:
        return np.asarray(np.maximum(peak, quiet_peak(peak)) / _median_peak(peak))

    ratio = relative_to_median(activation_peak) / relative_to_median(weight_peak)
    return np.asarray(ratio**strength, np.float32)
