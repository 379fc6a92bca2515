"""Operators that the exporters lack or get wrong, written with those that they get right.

They apply only while a module is exported; its own answers come from PyTorch's operators.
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
_MAX_MATRIX = 16


def operator_name(function: Any) -> str:
    """The same for a function, a method, and the overload that a captured program calls."""
    return str(getattr(function, "__name__", "")).partition(".")[0]


def _atan2(input: Tensor, other: Tensor) -> Tensor:
    y, x = input * 1.0, other * 1.0
    # A reciprocal tells the sign of a zero, which decides between a turn up and one down.
    left, down = (x < 0) | (1 / x < 0), (y < 0) | (1 / y < 0)
    slope = torch.where(y == 0, y, y / x)
    return slope.atan() + left.to(y.dtype) * (1 - 2 * down.to(y.dtype)) * math.pi


def _angle(input: Tensor) -> Tensor:
    if not input.is_complex():
        return (input < 0).to(input.dtype) * math.pi
    parts = torch.view_as_real(input)
    return _atan2(parts[..., 1], parts[..., 0])


def _scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, include_self: bool = True
) -> Any:
    if reduce != "mean" and include_self:
        return NotImplemented
    counts = torch.zeros_like(input).scatter_add(dim, index, torch.ones_like(src))
    if reduce == "mean":
        sums = (input if include_self else torch.zeros_like(input)).scatter_add(dim, index, src)
        rounding = None if input.is_floating_point() else "floor"
        found = sums.div((counts + int(include_self)).clamp(min=1), rounding_mode=rounding)
    else:
        limits = (torch.finfo if input.is_floating_point() else torch.iinfo)(input.dtype)
        start = {"sum": 0, "prod": 1, "amax": limits.min, "amin": limits.max}[reduce]
        found = torch.full_like(input, start).scatter_reduce(dim, index, src, reduce)
    return torch.where(counts > 0, found, input)


def _along(index: Tensor, dim: int, like: Tensor) -> Tensor:
    shape = [-1 if axis == dim % like.ndim else 1 for axis in range(like.ndim)]
    return index.long().reshape(shape).expand_as(like)


def _index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Any = 1) -> Tensor:
    return input.scatter_add(dim, _along(index, dim, source), source * alpha)


def _index_reduce(
    input: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True
) -> Tensor:
    arguments = dim, _along(index, dim, source), source, reduce
    found = _scatter_reduce(input, *arguments, include_self)
    return input.scatter_reduce(*arguments) if found is NotImplemented else found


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
    bags = starts.scatter_add(0, offsets, torch.ones_like(offsets)).cumsum(0)[:-1] - 1
    if padding_idx is not None:  # Into one more bag, which is then cut off.
        bags = torch.where(tokens == padding_idx % weight.shape[0], offsets.shape[0], bags)
    rows = functional.embedding(tokens, weight)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights.reshape(-1, 1)
    empty = rows.new_zeros(offsets.shape[0] + 1, weight.shape[1])
    found: Tensor = _scatter_reduce(
        empty, 0, _along(bags, 0, rows), rows, mode.replace("max", "amax"), False
    )
    return found[: -2 if include_last_offset else -1]


def _adaptive_pool(
    axes: int, is_max: bool, input: Tensor, output_size: Any, return_indices: bool = False
) -> Any:
    sizes = list(output_size) if isinstance(output_size, tuple | list) else [output_size] * axes
    pairs = [(have, bins) for have, bins in zip(input.shape[-axes:], sizes, strict=True)]
    is_global = all(isinstance(bins, int) and bins == 1 for bins in sizes)
    divides = all(type(a) is type(b) is int and a % b == 0 for a, b in pairs)
    if return_indices or divides or (is_global and not is_max):
        return NotImplemented
    for axis, (have, bins) in enumerate(pairs, -axes):
        if bins is None:
            continue
        edges = torch.arange(bins)[:, None] * have
        starts, ends = edges // bins, (edges + have + bins - 1) // bins
        if is_max:  # Each bin's places, with its last one repeated up to the widest's length.
            places = torch.minimum(starts + torch.arange(have // bins + 2), ends - 1)
            input = input.movedim(axis, -1)[..., places].amax(-1).movedim(-1, axis)
        else:
            inside = (torch.arange(have) >= starts) & (torch.arange(have) < ends)
            shares = inside.to(input.dtype) / (ends - starts).to(input.dtype)
            input = (input.movedim(axis, -1) @ shares.t()).movedim(-1, axis)
    return input


def _fourier_basis(
    size: int, window: Tensor | None, win_length: int | None, bins: int, like: Tensor
) -> tuple[Tensor, Tensor]:
    """The real waves, then the imaginary ones, each under the window; and that window."""
    turns = torch.arange(bins)[:, None] * torch.arange(size) % size
    angles = turns.to(like.dtype) * (2 * math.pi / size)
    # Exactly zero where it should be: the phase of a real bin turns on that zero's sign.
    sines = torch.where(2 * turns % size == 0, 0, -angles.sin())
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
    signal = functional.pad(signal, (n_fft // 2,) * 2, pad_mode) if center else signal
    basis = basis[:, None] * (n_fft**-0.5 if normalized else 1)
    found = functional.conv1d(signal, basis, stride=hop_length or n_fft // 4)
    parts = torch.stack([found[:, :bins], found[:, bins:]], -1)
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
    parts, bins, hop = torch.view_as_real(input), n_fft // 2 + 1, hop_length or n_fft // 4
    parts = (parts[None] if input.ndim == 2 else parts)[:, :bins]
    basis, window = _fourier_basis(n_fft, window, win_length, bins, parts)
    # Each bin but the real ones stands for its mirror image too.
    twice = 1 + (2 * torch.arange(bins) % n_fft != 0).to(parts.dtype).repeat(2)
    basis = basis * twice[:, None] / (n_fft**0.5 if normalized else n_fft)
    frames = torch.cat([parts[..., 0], parts[..., 1]], 1)
    signal = functional.conv_transpose1d(frames, basis[:, None], stride=hop)
    ones, squares = torch.ones_like(frames[:1, :1]), window.square()[None, None]
    envelope = functional.conv_transpose1d(ones, squares, stride=hop)
    signal, start = (signal / envelope.clamp(min=1e-11))[:, 0], n_fft // 2 * center
    if length is None:
        signal = signal[:, start : -start or None]
    else:
        signal = functional.pad(signal, (0, length))[:, torch.arange(length) + start]
    return signal[0] if input.ndim == 2 else signal


def _solve(A: Tensor, B: Tensor, left: bool = True) -> Any:
    """Gauss-Jordan elimination. Each column takes its largest entry among the unused rows."""
    size = int(A.shape[-1])
    if size > _MAX_MATRIX or A.is_complex() or not left:
        return NotImplemented
    is_vector = B.ndim == 1 or B.ndim == A.ndim - 1 == sum(
        bool(a == b) for a, b in zip(A.shape, B.shape, strict=False)
    )
    B = B[..., None] if is_vector else B
    A, B = A + torch.zeros_like(B[..., :1]), B + torch.zeros_like(A[..., :1])
    rows, unused, order = torch.cat([A, B], -1), torch.ones_like(A[..., :1]), []
    for column in range(size):
        entries = rows[..., column : column + 1]
        best = (entries.abs() * unused + unused - 1).argmax(-2, keepdim=True)
        chosen = (torch.arange(size)[:, None] == best).to(A.dtype)
        pivot = (rows * chosen).sum(-2, keepdim=True)
        pivot = pivot / pivot[..., column : column + 1]
        rows, unused = rows - entries * pivot + chosen * pivot, unused - chosen
        order.append(chosen)
    found = torch.cat(order, -1).transpose(-1, -2) @ rows[..., size:]
    return found[..., 0] if is_vector else found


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
        found = translation(input, *arguments, **keywords)
        return found if found is NotImplemented else input.copy_(found)

    return write


TRANSLATIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("atan2", "arctan2"), _atan2),
    **dict.fromkeys(("inverse", "linalg_inv"), _inverse),
    "angle": _angle,
    "bucketize": lambda input, boundaries, **how: _searchsorted(boundaries, input, **how),
    "embedding_bag": _embedding_bag,
    "hypot": lambda input, other: (input.square() + other.square()).sqrt(),
    "index_add": _index_add,
    "index_reduce": _index_reduce,
    "istft": _istft,
    "linalg_solve": _solve,
    "scatter_reduce": _scatter_reduce,
    "searchsorted": _searchsorted,
    "stft": _stft,
    **{
        f"adaptive_{kind}_pool{axes}d": functools.partial(_adaptive_pool, axes, kind == "max")
        for kind in ("avg", "max")
        for axes in (1, 2, 3)
    },
}
TRANSLATIONS |= {f"{name}_": _in_place(own) for name, own in TRANSLATIONS.items()}


class Translating(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operator_name(func), kwargs or {}
        # In a captured program, these two have other arguments than the functions of their names.
        differs = isinstance(func, torch._ops.OpOverload) and name in ("stft", "embedding_bag")
        translation = None if differs else TRANSLATIONS.get(name)
        found = translation(*args, **kwargs) if translation else NotImplemented
        return func(*args, **kwargs) if found is NotImplemented else found
