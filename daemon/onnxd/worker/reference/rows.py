"""Pair a detector's rows with the source's, which may come in another order."""

import heapq

import numpy as np

from onnxd.worker.reference.tolerance import MismatchError, Rules
from onnxd.worker.values import Array, Values

# A close call in non-maximum suppression may change a few rows.
_MAX_UNEXPLAINED_SHARE = 0.02
# Tied scores excuse more unpaired rows, but never most of them.
_MAX_UNPAIRED_SHARE = 0.2
_MAX_ERROR_TO_PAIR = 1e-3
_MAX_SCORE_GAP_TO_TIE = 1e-6
_SCORE_COLUMN = 4


def _flatten(rules: Rules, outputs: Values) -> tuple[Values, Array]:
    """The row outputs without their batch axis, and a table with one row for each box.

    The table's columns are four coordinates, the score, any others, and the image's index.
    """
    unbatched, names = rules.boxes_unbatched, rules.unordered
    axes = 1 if unbatched else 2
    rows = {name: outputs[name].reshape(-1, *outputs[name].shape[axes:]) for name in rules.rows}
    image = np.indices(outputs[names[0]].shape[:axes])[0].ravel()
    if unbatched:
        image = np.zeros_like(image)
    return rows, np.column_stack([*(rows[name] for name in names), image])


def _match(source: Array, candidate: Array, max_error: float) -> dict[int, int]:
    """Map each row of `source` to the nearest unused row of `candidate`, if near enough."""
    pairs: dict[int, int] = {}
    if not len(candidate):
        return pairs
    scale = np.ones(source.shape[1])
    scale[:4] = max(np.abs(source[:, :4]).max(initial=0), 1e-9)
    unused = np.ones(len(candidate), bool)
    for index, row in enumerate(source):
        errors = np.where(unused, (np.abs(candidate - row) / scale).max(1), np.inf)
        if errors.min() <= max_error:
            pairs[index] = int(errors.argmin())
            unused[pairs[index]] = False
    return pairs


def _count_unexplained(source: Array, candidate: Array, pairs: dict[int, int]) -> int:
    """How many unpaired rows no tie in the source's scores explains, on the worse side."""

    def ties(score: float) -> int:
        return int(np.sum(np.abs(source[:, _SCORE_COLUMN] - score) <= _MAX_SCORE_GAP_TO_TIE))

    lost = np.delete(source, list(pairs), 0)
    gained = np.delete(candidate, list(pairs.values()), 0)
    return max(
        sum(ties(score) <= 1 for score in lost[:, _SCORE_COLUMN]),  # Each ties with itself.
        sum(ties(score) == 0 for score in gained[:, _SCORE_COLUMN]),
    )


def paired(rules: Rules, expected: Values, actual: Values, tolerance: float) -> list[Values]:
    """Return `expected` and `actual` with only the rows that they share, in the same order."""
    expected_rows, source = _flatten(rules, expected)
    actual_rows, candidate = _flatten(rules, actual)
    pairs = _match(source, candidate, max(tolerance, _MAX_ERROR_TO_PAIR))
    count = max(len(source), len(candidate))
    unexplained = _count_unexplained(source, candidate, pairs)
    allowed = _MAX_UNEXPLAINED_SHARE * count
    if unexplained > allowed or count - len(pairs) > _MAX_UNPAIRED_SHARE * count:
        raise MismatchError(f"it shares only {len(pairs)} of {count} boxes with the source")

    # A mask is pasted at whole pixels, so a tiny error in its box can shift it by a pixel.
    # What is left of the allowance therefore excuses the rows whose masks differ most.
    masks = [name for name in rules.rows if expected_rows[name].ndim > 2]
    mask_errors = {
        row: sum(
            np.abs(expected_rows[name][row] - actual_rows[name][match]).sum() for name in masks
        )
        for row, match in pairs.items()
    }
    for row in heapq.nlargest(int(allowed - unexplained), mask_errors, key=mask_errors.__getitem__):
        if mask_errors[row]:
            del pairs[row]
    return [
        expected | {name: rows[list(pairs)] for name, rows in expected_rows.items()},
        actual | {name: rows[list(pairs.values())] for name, rows in actual_rows.items()},
    ]
