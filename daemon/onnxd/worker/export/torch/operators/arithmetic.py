"""Angles, distances, sums and tails in log space, and divisions that round."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

# From 2 on, so many terms of erfcx's continued fraction reach float32's precision.
_FRACTION_TERMS = 16
_LN2 = math.log(2)


def _is_negative(input: Tensor) -> Tensor:
    """The reciprocal shows the sign of a zero."""
    return (input < 0) | (1 / input < 0)


def _copysign(input: Tensor, other: Any) -> Tensor:
    size = input.abs() * 1.0  # Integers become floats.
    return torch.where(_is_negative(torch.as_tensor(other)), -size, size)


def _atan2(input: Tensor, other: Tensor) -> Tensor:
    y, x = input * 1.0, other * 1.0
    slope = torch.where(y == 0, y, y / x)
    return slope.atan() + _copysign(_is_negative(x).to(y.dtype) * math.pi, y)


def _angle(input: Tensor) -> Tensor:
    if not input.is_complex():
        return (input < 0).to(input.dtype) * math.pi
    parts = torch.view_as_real(input)
    return _atan2(parts[..., 1], parts[..., 0])


def logaddexp(input: Tensor, other: Tensor) -> Tensor:
    """The exporter takes the exponentials as they are, and they overflow from 89 on."""
    larger = torch.maximum(input, other)
    return torch.where(larger.isinf(), larger, larger + functional.softplus(-(input - other).abs()))


def _erfcx(input: Tensor) -> Tensor:
    """The exporter's `1 - erf` loses all its digits from 4 on. A continued fraction keeps them."""
    far = input.clamp(min=2)
    denominator = far
    for term in range(_FRACTION_TERMS, 0, -1):
        denominator = far + term / 2 / denominator
    near = input.square().exp() * (1 - input.erf())
    return torch.where(input > 2, 1 / (denominator * math.sqrt(math.pi)), near)


def _log_ndtr(input: Tensor) -> Tensor:
    scaled = input / math.sqrt(2)
    log_tail = (_erfcx(scaled.abs()) / 2).log() - scaled.square()
    return torch.where(input < 0, log_tail, torch.log1p(-log_tail.exp()))


def _is_by_differences(x1: Tensor, x2: Tensor, p: float = 2, compute_mode: Any = None) -> bool:
    """PyTorch takes Euclidean distances from a product, if a side has over 25 points."""
    counts = x1.shape[-2], x2.shape[-2]
    has_many = any(not isinstance(count, torch.SymInt) and count > 25 for count in counts)
    return p != 2 or not has_many or compute_mode in (2, "donot_use_mm_for_euclid_dist")


def _cdist(x1: Tensor, x2: Tensor, p: float = 2, compute_mode: Any = None) -> Any:
    if _is_by_differences(x1, x2, p, compute_mode):
        return torch.linalg.vector_norm(x1[..., None, :] - x2[..., None, :, :], p, -1)
    squares = x1.square().sum(-1)[..., None] + x2.square().sum(-1)[..., None, :]
    return (squares - 2 * x1 @ x2.transpose(-1, -2)).clamp(min=0).sqrt()


def _ignoring_nan(extreme: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def translation(input: Tensor, other: Tensor) -> Tensor:
        return extreme(input.where(input == input, other), other.where(other == other, input))

    return translation


def _floored_rest(input: Tensor, other: Any) -> Tensor:
    rest = torch.fmod(input, other)
    return torch.where(rest.sign() * other < 0, rest + other, rest)


def _remainder(input: Any, other: Any) -> Any:
    """The exporter's floats go through a rounded quotient: 50 % 0.1 is 0, and in PyTorch 0.1."""
    is_float = isinstance(input, Tensor) and input.is_floating_point()
    return _floored_rest(input, other) if is_float else NotImplemented


def _divide(input: Any, other: Any, rounding_mode: str | None = None) -> Any:
    """The exporter divides in float32, whose quotient may be rounded up to the next integer."""
    if not isinstance(input, Tensor) or rounding_mode is None:
        return NotImplemented
    if not torch.result_type(input, other).is_floating_point:
        rest = torch.fmod(input, other) if rounding_mode == "trunc" else _floored_rest(input, other)
        return (input - rest) // other
    if rounding_mode == "trunc" or not input.is_floating_point():
        return NotImplemented
    quotient = ((input - _floored_rest(input, other)) / other).round()
    return torch.where(quotient.isfinite(), quotient, (input / other).floor())


def _floor_divide(input: Any, other: Any) -> Any:
    is_float = isinstance(input, Tensor) and input.is_floating_point()
    return _divide(input, other, "floor") if is_float else NotImplemented


TRANSLATIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("atan2", "arctan2"), _atan2),
    **dict.fromkeys(("div", "divide"), _divide),
    **dict.fromkeys(("floor_divide", "__floordiv__"), _floor_divide),
    **dict.fromkeys(("remainder", "__mod__"), _remainder),
    "angle": _angle,
    "cdist": _cdist,
    "copysign": _copysign,
    "fmax": _ignoring_nan(torch.maximum),
    "fmin": _ignoring_nan(torch.minimum),
    "hypot": lambda input, other: (input.square() + other.square()).sqrt(),
    "logaddexp": logaddexp,
    "logaddexp2": lambda input, other: logaddexp(input * _LN2, other * _LN2) / _LN2,
    "special_erfcx": _erfcx,
    "special_log_ndtr": _log_ndtr,
}
CONDITIONS: dict[str, Callable[..., object]] = {
    **dict.fromkeys(("div", "divide"), lambda *_, **options: "rounding_mode" in options),
    "cdist": _is_by_differences,
}
