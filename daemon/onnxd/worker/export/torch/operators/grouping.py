"""Reductions over groups of elements: by index, or by bag."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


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


TRANSLATIONS: dict[str, Callable[..., Any]] = {
    "embedding_bag": _embedding_bag,
    "index_add": _index_add,
    "index_reduce": _index_reduce,
    "scatter_reduce": _scatter_reduce,
}
