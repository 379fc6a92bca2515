"""Running results along an axis."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from onnxd.worker.export.torch.operators.arithmetic import logaddexp

# A scan is unrolled. Each pass doubles its reach, and these cover 16 million steps.
_PASSES = 24

_Combine = Callable[[Tensor, Tensor], Tensor]


def _positions(rows: Tensor) -> Tensor:
    return torch.arange(rows.shape[0]).reshape(-1, *[1] * (rows.ndim - 1))


def _scan(combine: _Combine, input: Tensor, dim: int) -> Tensor:
    rows = input.transpose(dim, 0)
    length, positions = rows.shape[0], _positions(rows)
    for power in range(length.bit_length() if type(length) is int else _PASSES):
        earlier = positions - 2**power
        combined = combine(rows, rows.index_select(0, earlier.clamp(min=0).flatten()))
        rows = torch.where(earlier >= 0, combined, rows)
    return rows.transpose(dim, 0)


def _cumprod(input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    dtype = dtype or (input.dtype if input.is_floating_point() else torch.int64)
    return _scan(torch.mul, input.to(dtype), dim)


def _running(extreme: _Combine, result_type: Any) -> Callable[..., Any]:
    def translation(input: Tensor, dim: int) -> Any:
        rows = input.transpose(dim, 0)
        values = _scan(extreme, rows, 0)
        records = _positions(rows) * ((rows == values) | (rows != rows))
        indices = _scan(torch.maximum, records, 0)
        return result_type((values.transpose(dim, 0), indices.transpose(dim, 0)))

    return translation


TRANSLATIONS: dict[str, Callable[..., Any]] = {
    "cummax": _running(torch.maximum, torch.return_types.cummax),
    "cummin": _running(torch.minimum, torch.return_types.cummin),
    "cumprod": _cumprod,
    # The exporter shifts a whole row by its maximum, and so loses all that is far below it.
    "logcumsumexp": lambda input, dim: _scan(logaddexp, input, dim),
}
