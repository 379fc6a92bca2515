"""Medians, bins and membership."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _picked(input: Tensor, dim: int, indices: Tensor, keepdim: bool) -> tuple[Tensor, Tensor]:
    values = input.gather(dim, indices)
    return (values, indices) if keepdim else (values.squeeze(dim), indices.squeeze(dim))


def _kthvalue(input: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    # PyTorch sorts NaN last, and the runtime anywhere.
    keys = input.where(input == input, torch.inf) if input.is_floating_point() else input
    indices = keys.argsort(dim).index_select(dim, torch.arange(k - 1, k))
    return torch.return_types.kthvalue(_picked(input, dim, indices, keepdim))


def _median(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """The lower of two middle values, or the first NaN."""
    if dim is None:
        return _median(input.flatten(), 0).values
    middle = _kthvalue(input, (input.shape[dim] + 1) // 2, dim, keepdim=True).indices
    has_nan, first_nan = (input != input).int().max(dim, keepdim=True)
    indices = torch.where(has_nan > 0, first_nan, middle)
    return torch.return_types.median(_picked(input, dim, indices, keepdim))


def _isin(
    elements: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False
) -> Tensor:
    members = test_elements.flatten() if isinstance(test_elements, Tensor) else test_elements
    is_member = (torch.as_tensor(elements)[..., None] == members).any(-1)
    return ~is_member if invert else is_member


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
    "bucketize": lambda input, boundaries, **options: _searchsorted(boundaries, input, **options),
    "isin": _isin,
    "kthvalue": _kthvalue,
    "median": _median,
    "searchsorted": _searchsorted,
}
