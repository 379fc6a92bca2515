"""Which layers to keep in float32, for the least loss of speed."""

from onnxd.messages import Sensitivity

# Between int8 and float32 convolutions, an activation is converted and laid out anew. That takes
# about as long as int8 saves on this share of ResNet-50's arithmetic.
_SWITCH = 0.04


def _cheapest(sensitivity: Sensitivity, price: float) -> tuple[int, ...]:
    """The choice that costs least, where error is paid for in arithmetic at this price."""
    never: tuple[float, tuple[int, ...]] = float("inf"), ()
    ends_float, ends_int8 = (0.0, tuple[int, ...]()), never
    for index, (error, share) in enumerate(
        zip(sensitivity.errors, sensitivity.shares, strict=True)
    ):
        if not share:
            continue
        if index <= sensitivity.first_convolution:  # A product starts from float32, and ends in it.
            ends_float, ends_int8 = min(ends_float, ends_int8), never
        switch = _SWITCH if index >= sensitivity.first_convolution else 0
        cost, kept = min(ends_float, (ends_int8[0] + switch, ends_int8[1]))
        other, others_kept = min(ends_int8, (ends_float[0] + switch, ends_float[1]))
        ends_float, ends_int8 = (cost + share, (*kept, index)), (other + price * error, others_kept)
    switch = _SWITCH if sensitivity.first_convolution < len(sensitivity.shares) else 0
    return min(ends_float, (ends_int8[0] + switch, ends_int8[1]))[1]


def float_layers(sensitivity: Sensitivity, error_share: float, at_least: int) -> list[int]:
    """The layers to keep in float32 so that this share of the error is left.

    Layers' rounding errors are close to independent, so their squares add.
    """
    total = sum(sensitivity.errors)
    for step in range(-200, 400) if total else ():
        kept = _cheapest(sensitivity, 1.05**step / total)
        left = total - sum(sensitivity.errors[index] for index in kept)
        if left <= total * error_share**2 and len(kept) >= at_least:
            return list(kept)
    return [index for index, share in enumerate(sensitivity.shares) if share]
