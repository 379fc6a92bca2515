"""Round weights to int8 so that no processor can saturate on them."""

import numpy as np

from onnxd.worker.values import Array

_DAMPING, _BLOCK = 0.03, 64


def round_weights(weights: Array, pairs_known: bool = True) -> tuple[Array, Array]:
    """Round along axis 0, the one that is summed; return int8 values and one scale per column.

    Without VNNI, x86 adds two neighbouring uint8 × int8 products in 16 bits, which overflows if
    the two weights sum past 128. Bounding just those sums keeps most of the eighth bit. Where the
    kernel's order is not known, any two weights may be neighbours, which leaves seven bits.
    """
    peak = np.abs(weights).max(axis=0)
    pairs = np.abs(weights[1:] + weights[:-1]).max(axis=0, initial=0) if pairs_known else 2 * peak
    # Rounding two weights adds at most 1 to their sum.
    scale = (np.maximum(peak, pairs) / 127).astype(np.float32)
    scale[scale < np.finfo(np.float32).tiny] = 1
    return np.rint(weights / scale).astype(np.int8), scale


def round_together(steps: Array, covariance: Array, pairs_known: bool) -> Array:
    """GPTQ: round one input's weights at a time, and let the later inputs make up for the error.

    `steps` are weights in units of their scales, inputs first. The sums of pairs stay bounded.
    """
    damped = covariance + np.eye(len(steps)) * (_DAMPING * covariance.diagonal().mean() + 1e-30)
    # Its upper factor, whose columns say how much of each earlier error an input takes up.
    factor = np.linalg.cholesky(damped[::-1, ::-1])[::-1, ::-1]
    shares = np.ascontiguousarray((factor / factor.diagonal()).T, np.float32)
    errors, whole = np.zeros(steps.shape, np.float32), np.zeros(steps.shape, np.float32)
    for start in range(0, len(steps), _BLOCK):
        wanted = (
            steps[start : start + _BLOCK] + shares[start : start + _BLOCK, :start] @ errors[:start]
        )
        for row, own in enumerate(wanted, start):
            own = np.rint(own + shares[row, start:row] @ errors[start:row])
            if pairs_known:
                whole[row] = own.clip(-128 - whole[row - 1], 128 - whole[row - 1]).clip(-127, 127)
            else:
                whole[row] = own.clip(-64, 64)
            errors[row] = steps[row] - whole[row]
    return whole.astype(np.int8)


def balance(activation_peak: Array, weight_peak: Array, strength: float) -> Array:
    """Per-channel divisors that move an activation's outliers into the weights that read it."""

    def typical(peak: Array) -> Array:
        middle = np.median(peak[peak > 0]) if peak.any() else 1
        # A channel that was quiet on the samples may not be so on others.
        return np.asarray(np.maximum(peak / middle, 0.2))

    return np.asarray((typical(activation_peak) / typical(weight_peak)) ** strength, np.float32)
