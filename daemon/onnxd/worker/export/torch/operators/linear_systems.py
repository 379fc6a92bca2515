"""Solving and inverting small matrices."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# Elimination is unrolled, so the graph grows with the matrix.
_MAX_MATRIX_ROWS = 16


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


TRANSLATIONS: dict[str, Callable[..., Any]] = {
    "inverse": _inverse,
    "linalg_inv": _inverse,
    "linalg_solve": _solve,
}
