"""Angles, sums in log space, divisions that round, and bins."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

# A scan is unrolled. Each pass doubles its reach, and these cover 16 million steps.
_SCAN_PASSES = 24
_LN2 = math.log(2)


def _atan2(input: Tensor, other: Tensor) -> Tensor:
    y, x = input * 1.0, other * 1.0  # Integers become floats.
    # The reciprocal shows the sign of a zero, which decides between adding and subtracting pi.
    is_left = (x < 0) | (1 / x < 0)
    is_below = (y < 0) | (1 / y < 0)
    slope = torch.where(y == 0, y, y / x)
    sign = 1 - 2 * is_below.to(y.dtype)
    return slope.atan() + is_left.to(y.dtype) * sign * math.pi


def _angle(input: Tensor) -> Tensor:
    if not input.is_complex():
        return (input < 0).to(input.dtype) * math.pi
    parts = torch.view_as_real(input)
    return _atan2(parts[..., 1], parts[..., 0])


def _logaddexp(input: Tensor, other: Tensor) -> Tensor:
    """The exporter takes the exponentials as they are, and they overflow from 89 on."""
    larger = torch.maximum(input, other)
    return torch.where(larger.isinf(), larger, larger + functional.softplus(-(input - other).abs()))


def _logcumsumexp(input: Tensor, dim: int) -> Tensor:
    """The exporter shifts a whole row by its maximum, and so loses all that is far below it."""
    rows = input.transpose(dim, 0)
    length = rows.shape[0]
    positions = torch.arange(length)
    for power in range(length.bit_length() if type(length) is int else _SCAN_PASSES):
        earlier = positions - 2**power
        has_earlier = (earlier >= 0).reshape(-1, *[1] * (rows.ndim - 1))
        sums = _logaddexp(rows, rows.index_select(0, earlier.clamp(min=0)))
        rows = torch.where(has_earlier, sums, rows)
    return rows.transpose(dim, 0)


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


def _searchsorted(
    sorted_sequence: Tensor,
    input: Tensor,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Any:
    if sorter is not None or not isinstance(input, Tensor):
        return NotImplemented
    edges = sorted_sequence[..., None, :] if sorted_sequence.ndim > 1 else sorted_sequence
    below = edges <= input[..., None] if right or side == "right" else edges < input[..., None]
    return below.sum(-1).to(torch.int32 if out_int32 else torch.int64)


TRANSLATIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("atan2", "arctan2"), _atan2),
    **dict.fromkeys(("div", "divide"), _divide),
    **dict.fromkeys(("floor_divide", "__floordiv__"), _floor_divide),
    **dict.fromkeys(("remainder", "__mod__"), _remainder),
    "angle": _angle,
    "bucketize": lambda input, boundaries, **options: _searchsorted(boundaries, input, **options),
    "hypot": lambda input, other: (input.square() + other.square()).sqrt(),
    "logaddexp": _logaddexp,
    "logaddexp2": lambda input, other: _logaddexp(input * _LN2, other * _LN2) / _LN2,
    "logcumsumexp": _logcumsumexp,
    "searchsorted": _searchsorted,
}
CONDITIONS: dict[str, Callable[..., object]] = dict.fromkeys(
    ("div", "divide"), lambda *_, **options: "rounding_mode" in options
)
