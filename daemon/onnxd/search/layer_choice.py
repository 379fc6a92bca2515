"""Which layers to keep in float32, for the least loss of speed."""

import math
from typing import NamedTuple

from onnxd.messages import Sensitivity

# Between int8 and float32 convolutions, an activation is converted and laid out anew. That takes
# about as long as int8 saves on this share of ResNet-50's arithmetic.
_SWITCH_COST = 0.04
# The Lagrange multipliers to try, lowest first: the cost of one unit of error, in arithmetic.
_PRICES = [1.05**power for power in range(-200, 400)]


class _Path(NamedTuple):
    """A choice of precision for each layer so far. The cost is a share of the arithmetic."""

    cost: float
    float_layers: tuple[int, ...]

    def plus(self, cost: float) -> "_Path":
        return _Path(self.cost + cost, self.float_layers)


_IMPOSSIBLE = _Path(math.inf, ())


def _cheapest(sensitivity: Sensitivity, price: float) -> tuple[int, ...]:
    """The float32 layers of the cheapest path, where a unit of error costs `price`."""
    ends_in_float, ends_in_int8 = _Path(0.0, ()), _IMPOSSIBLE
    layers = zip(sensitivity.errors, sensitivity.shares, strict=True)
    for index, (error, share) in enumerate(layers):
        if not share:
            continue
        if index <= sensitivity.first_convolution:  # A product takes and returns float32.
            ends_in_float, ends_in_int8 = min(ends_in_float, ends_in_int8), _IMPOSSIBLE
        switch = _SWITCH_COST if index >= sensitivity.first_convolution else 0
        to_float = min(ends_in_float, ends_in_int8.plus(switch))
        to_int8 = min(ends_in_int8, ends_in_float.plus(switch))
        ends_in_float = _Path(to_float.cost + share, (*to_float.float_layers, index))
        ends_in_int8 = to_int8.plus(price * error)
    has_convolutions = sensitivity.first_convolution < len(sensitivity.shares)
    last_switch = _SWITCH_COST if has_convolutions else 0
    return min(ends_in_float, ends_in_int8.plus(last_switch)).float_layers


def float_layers(sensitivity: Sensitivity, error_share: float, at_least: int) -> list[int]:
    """The layers to keep in float32 so that this share of the error is left.

    Layers' rounding errors are close to independent, so their squares add.
    """
    total = sum(sensitivity.errors)
    if total:
        for price in _PRICES:
            kept = _cheapest(sensitivity, price / total)
            left = total - sum(sensitivity.errors[index] for index in kept)
            if left <= total * error_share**2 and len(kept) >= at_least:
                return list(kept)
    return [index for index, share in enumerate(sensitivity.shares) if share]
