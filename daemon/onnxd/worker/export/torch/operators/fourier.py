"""The short-time Fourier transform and its inverse, as convolutions."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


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


TRANSLATIONS: dict[str, Callable[..., Any]] = {"stft": _stft, "istft": _istft}
