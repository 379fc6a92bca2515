"""Operators that the exporters lack or get wrong, written with those that they get right.

The translations apply only while a module is exported. Its reference answers come from PyTorch's
operators. Each translation has the parameter names of its operator, and returns NotImplemented to
leave a call to that operator.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

# Elimination is unrolled, so the graph grows with the matrix.
_MAX_MATRIX_ROWS = 16
# So is a scan. Each pass doubles its reach, and these cover 16 million steps.
_SCAN_PASSES = 24
_LN2 = math.log(2)


def operator_name(function: Any) -> str:
    """One name for an operator's function, its method, and its overload in a captured program."""
    return str(getattr(function, "__name__", "")).partition(".")[0]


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


def _scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, include_self: bool = True
) -> Any:
    if reduce != "mean" and include_self:
        return NotImplemented
    counts = torch.zeros_like(input).scatter_add(dim, index, torch.ones_like(src))
    if reduce == "mean":
        sums = (input if include_self else torch.zeros_like(input)).scatter_add(dim, index, src)
        rounding = None if input.is_floating_point() else "floor"
        terms = counts + 1 if include_self else counts
        result = sums.div(terms.clamp(min=1), rounding_mode=rounding)
    else:
        limits = torch.finfo(input.dtype) if input.is_floating_point() else torch.iinfo(input.dtype)
        neutral = {"sum": 0, "prod": 1, "amax": limits.min, "amin": limits.max}[reduce]
        result = torch.full_like(input, neutral).scatter_reduce(dim, index, src, reduce)
    return torch.where(counts > 0, result, input)


def _scatter_index(index: Tensor, dim: int, like: Tensor) -> Tensor:
    """Expand a vector of indices along `dim` to the shape of `like`, as scatter needs."""
    shape = [-1 if axis == dim % like.ndim else 1 for axis in range(like.ndim)]
    return index.long().reshape(shape).expand_as(like)


def _index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Any = 1) -> Tensor:
    return input.scatter_add(dim, _scatter_index(index, dim, source), source * alpha)


def _index_reduce(
    input: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True
) -> Tensor:
    arguments = dim, _scatter_index(index, dim, source), source, reduce
    result = _scatter_reduce(input, *arguments, include_self)
    return input.scatter_reduce(*arguments) if result is NotImplemented else result


def _embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    mode: str = "mean",
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
    **_: Any,
) -> Tensor:
    tokens = input.reshape(-1).long()
    if offsets is None:
        offsets, include_last_offset = torch.arange(input.shape[0]) * input.shape[1], False
    offsets = offsets.long()
    starts = torch.zeros(tokens.shape[0] + 1, dtype=torch.int64)
    # For each token, the index of its bag.
    bags = starts.scatter_add(0, offsets, torch.ones_like(offsets)).cumsum(0)[:-1] - 1
    if padding_idx is not None:  # Padding goes into an extra bag, which is cut off at the end.
        bags = torch.where(tokens == padding_idx % weight.shape[0], offsets.shape[0], bags)
    rows = functional.embedding(tokens, weight)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights.reshape(-1, 1)
    empty = rows.new_zeros(offsets.shape[0] + 1, weight.shape[1])
    result: Tensor = _scatter_reduce(
        empty, 0, _scatter_index(bags, 0, rows), rows, mode.replace("max", "amax"), False
    )
    return result[: -2 if include_last_offset else -1]


def _adaptive_pool(
    rank: int, is_max: bool, input: Tensor, output_size: Any, return_indices: bool = False
) -> Any:
    """Pool the last `rank` axes, one after another."""
    bin_counts = (
        list(output_size) if isinstance(output_size, tuple | list) else [output_size] * rank
    )
    pairs = list(zip(input.shape[-rank:], bin_counts, strict=True))
    is_global = all(isinstance(bins, int) and bins == 1 for bins in bin_counts)
    divides = all(type(size) is type(bins) is int and size % bins == 0 for size, bins in pairs)
    if return_indices or divides or (is_global and not is_max):
        return NotImplemented
    for axis, (size, bins) in enumerate(pairs, -rank):
        if bins is None:
            continue
        edges = torch.arange(bins)[:, None] * size
        starts, ends = edges // bins, (edges + size + bins - 1) // bins
        if is_max:
            # The indices in each bin. A narrow bin repeats its last index, so that all are as long.
            indices = torch.minimum(starts + torch.arange(size // bins + 2), ends - 1)
            input = input.movedim(axis, -1)[..., indices].amax(-1).movedim(-1, axis)
        else:
            is_in_bin = (torch.arange(size) >= starts) & (torch.arange(size) < ends)
            weights = is_in_bin.to(input.dtype) / (ends - starts).to(input.dtype)
            input = (input.movedim(axis, -1) @ weights.t()).movedim(-1, axis)
    return input


def _fourier_basis(
    size: int, window: Tensor | None, win_length: int | None, bins: int, like: Tensor
) -> tuple[Tensor, Tensor]:
    """The windowed basis, with the real rows above the imaginary rows; and the padded window."""
    phases = torch.arange(bins)[:, None] * torch.arange(size) % size
    angles = phases.to(like.dtype) * (2 * math.pi / size)
    # Make the sine of a multiple of pi exactly zero: a real bin's phase depends on its sign.
    sines = torch.where(2 * phases % size == 0, 0, -angles.sin())
    window = like.new_ones(win_length or size) if window is None else window
    margin = size - (win_length or size)
    window = functional.pad(window, (margin // 2, margin - margin // 2))
    return torch.cat([angles.cos(), sines]) * window, window


def _stft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Any:
    if input.is_complex() or align_to_window:
        return NotImplemented
    bins = n_fft if onesided is False else n_fft // 2 + 1
    basis, _ = _fourier_basis(n_fft, window, win_length, bins, input)
    signal = input[None, None] if input.ndim == 1 else input[:, None]
    if center:
        signal = functional.pad(signal, (n_fft // 2, n_fft // 2), pad_mode)
    basis = basis[:, None] * (n_fft**-0.5 if normalized else 1)
    result = functional.conv1d(signal, basis, stride=hop_length or n_fft // 4)
    parts = torch.stack([result[:, :bins], result[:, bins:]], -1)
    parts = parts[0] if input.ndim == 1 else parts
    return torch.view_as_complex(parts) if return_complex else parts


def _istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Any:
    if return_complex:
        return NotImplemented
    parts = torch.view_as_real(input)
    bins = n_fft // 2 + 1
    hop = hop_length or n_fft // 4
    parts = (parts[None] if input.ndim == 2 else parts)[:, :bins]
    basis, window = _fourier_basis(n_fft, window, win_length, bins, parts)
    # A bin counts twice, since it stands for its mirror image too, unless the bin is purely real.
    counts = 1 + (2 * torch.arange(bins) % n_fft != 0).to(parts.dtype).repeat(2)
    basis = basis * counts[:, None] / (n_fft**0.5 if normalized else n_fft)
    frames = torch.cat([parts[..., 0], parts[..., 1]], 1)
    signal = functional.conv_transpose1d(frames, basis[:, None], stride=hop)
    ones, squares = torch.ones_like(frames[:1, :1]), window.square()[None, None]
    envelope = functional.conv_transpose1d(ones, squares, stride=hop)
    signal = (signal / envelope.clamp(min=1e-11))[:, 0]
    start = n_fft // 2 if center else 0
    if length is None:
        signal = signal[:, start : -start or None]
    else:
        signal = functional.pad(signal, (0, length))[:, torch.arange(length) + start]
    return signal[0] if input.ndim == 2 else signal


def _solve(A: Tensor, B: Tensor, left: bool = True) -> Any:
    """Gauss-Jordan elimination. A column's pivot is its largest entry among the unused rows."""
    size = int(A.shape[-1])
    if size > _MAX_MATRIX_ROWS or A.is_complex() or not left:
        return NotImplemented
    is_vector = B.ndim == 1 or (
        B.ndim == A.ndim - 1 and all(bool(a == b) for a, b in zip(A.shape, B.shape, strict=False))
    )
    B = B[..., None] if is_vector else B
    # Broadcast their batch axes against each other.
    A, B = A + torch.zeros_like(B[..., :1]), B + torch.zeros_like(A[..., :1])
    rows = torch.cat([A, B], -1)
    unused = torch.ones_like(A[..., :1])  # 1 for each row that has not been a pivot, else 0.
    order = []
    for column in range(size):
        entries = rows[..., column : column + 1]
        # A used row scores -1, and so loses to any unused row.
        best = (entries.abs() * unused + unused - 1).argmax(-2, keepdim=True)
        chosen = (torch.arange(size)[:, None] == best).to(A.dtype)
        pivot = (rows * chosen).sum(-2, keepdim=True)
        pivot = pivot / pivot[..., column : column + 1]
        rows = rows - entries * pivot + chosen * pivot
        unused = unused - chosen
        order.append(chosen)
    result = torch.cat(order, -1).transpose(-1, -2) @ rows[..., size:]
    return result[..., 0] if is_vector else result


def _inverse(A: Tensor) -> Any:
    return _solve(A, torch.eye(int(A.shape[-1]), dtype=A.dtype).expand_as(A))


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


def _in_place(translation: Callable[..., Any]) -> Callable[..., Any]:
    def write(input: Tensor, *arguments: Any, **keywords: Any) -> Any:
        result = translation(input, *arguments, **keywords)
        return result if result is NotImplemented else input.copy_(result)

    return write


TRANSLATIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("atan2", "arctan2"), _atan2),
    **dict.fromkeys(("inverse", "linalg_inv"), _inverse),
    **dict.fromkeys(("div", "divide"), _divide),
    **dict.fromkeys(("floor_divide", "__floordiv__"), _floor_divide),
    **dict.fromkeys(("remainder", "__mod__"), _remainder),
    "angle": _angle,
    "bucketize": lambda input, boundaries, **options: _searchsorted(boundaries, input, **options),
    "embedding_bag": _embedding_bag,
    "hypot": lambda input, other: (input.square() + other.square()).sqrt(),
    "index_add": _index_add,
    "index_reduce": _index_reduce,
    "istft": _istft,
    "linalg_solve": _solve,
    "logaddexp": _logaddexp,
    "logaddexp2": lambda input, other: _logaddexp(input * _LN2, other * _LN2) / _LN2,
    "logcumsumexp": _logcumsumexp,
    "scatter_reduce": _scatter_reduce,
    "searchsorted": _searchsorted,
    "stft": _stft,
    **{
        f"adaptive_{kind}_pool{rank}d": functools.partial(_adaptive_pool, rank, kind == "max")
        for kind in ("avg", "max")
        for rank in (1, 2, 3)
    },
}
TRANSLATIONS |= {f"{name}_": _in_place(function) for name, function in TRANSLATIONS.items()}


def may_need_translation(name: str, keywords: dict[str, Any]) -> bool:
    """A strict capture fails under `Translating`, so a plain division must not turn that on."""
    return name in TRANSLATIONS and (not name.startswith("div") or "rounding_mode" in keywords)


class Translating(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operator_name(func), kwargs or {}
        translation = TRANSLATIONS.get(name)
        # In a captured program, these two take other arguments than the functions of their names.
        if isinstance(func, torch._ops.OpOverload) and name in ("stft", "embedding_bag"):
            translation = None
        result = translation(*args, **kwargs) if translation else NotImplemented
        return func(*args, **kwargs) if result is NotImplemented else result
