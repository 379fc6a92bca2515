"""Pooling whose window depends on the input's size. ONNX takes a window only as a constant."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true


def _for_each_axis(setting: Any, rank: int) -> list[Any]:
    settings = list(setting) if isinstance(setting, tuple | list) else [setting]
    return settings * rank if len(settings) == 1 else settings


def _adaptive_pool(
    rank: int, is_max: bool, input: Tensor, output_size: Any, return_indices: bool = False
) -> Any:
    """Pool the last `rank` axes, one after another."""
    bin_counts = _for_each_axis(output_size, rank)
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


def _spanned_axes(
    rank: int,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    *others: Any,
    **options: Any,
) -> list[int]:
    """The axes that the window spans, or none unless it leaves every other axis as it is."""
    is_plain = not (others or options.get("return_indices") or options.get("divisor_override"))
    # Under the tracer, sizes are tensors, and comparing them would read them into Python.
    if torch.jit.is_tracing() or not is_plain or any(_for_each_axis(padding, rank)):  # type: ignore[attr-defined,no-untyped-call]
        return []
    kernels = _for_each_axis(kernel_size, rank)
    strides = _for_each_axis([] if stride is None else stride, rank) or kernels
    axes = []
    for axis, kernel, step in zip(range(-rank, 0), kernels, strides, strict=True):
        if statically_known_true(kernel == input.shape[axis]):
            axes.append(axis)
        elif not (statically_known_true(kernel == 1) and statically_known_true(step == 1)):
            return []
    return axes


def _pool(rank: int, is_max: bool, input: Tensor, *arguments: Any, **options: Any) -> Any:
    """`max_pool1d(x, x.size(2))`, as in a convolutional classifier of texts."""
    axes = _spanned_axes(rank, input, *arguments, **options)
    if all(type(input.shape[axis]) is int for axis in axes):
        return NotImplemented
    return input.amax(axes, keepdim=True) if is_max else input.mean(axes, keepdim=True)


_KINDS = [(kind, rank) for kind in ("avg", "max") for rank in (1, 2, 3)]
TRANSLATIONS: dict[str, Callable[..., Any]] = {
    f"{prefix}{kind}_pool{rank}d": functools.partial(translation, rank, kind == "max")
    for prefix, translation in (("adaptive_", _adaptive_pool), ("", _pool))
    for kind, rank in _KINDS
}
CONDITIONS: dict[str, Callable[..., object]] = {
    f"{kind}_pool{rank}d": functools.partial(_spanned_axes, rank) for kind, rank in _KINDS
}
