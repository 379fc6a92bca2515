"""Pair a detector's rows with the source's, which may come in another order."""

import heapq

import numpy as np

from onnxd.worker.reference.tolerance import MismatchError, Rules
from onnxd.worker.values import Array, Values

# A close call in suppression may change a few rows. Ties excuse more, but never most.
_UNEXPLAINED, _UNPAIRED = 0.02, 0.2
_SAME_ROW, _TIE = 1e-3, 1e-6


def paired(rules: Rules, expected: Values, actual: Values, tolerance: float) -> list[Values]:
    """Both, with only the rows that they share, in one order."""
    axes = 1 if rules.settings["unbatched"] else 2

    def flat(outputs: Values) -> tuple[Values, Array]:
        rows = {n: outputs[n].reshape(-1, *outputs[n].shape[axes:]) for n in rules.rows}
        first = outputs[rules.settings["outputs"][0]]
        image = np.indices(first.shape[:axes])[0].ravel() * (axes - 1)
        return rows, np.column_stack([*(rows[n] for n in rules.settings["outputs"]), image])

    (wanted, a), (got, b) = flat(expected), flat(actual)
    scale = np.r_[[max(np.abs(a[:, :4]).max(initial=0), 1e-9)] * 4, np.ones(a.shape[1] - 4)]
    free, pairs = np.ones(len(b), bool), {}
    for row, own in enumerate(a if len(b) else ()):
        gaps = np.where(free, (np.abs(b - own) / scale).max(1), np.inf)
        if gaps.min() <= max(tolerance, _SAME_ROW):
            pairs[row] = int(gaps.argmin())
            free[pairs[row]] = False
    count, lost = max(len(a), len(b)), np.delete(a, list(pairs), 0)
    unexplained = max(
        sum(np.sum(np.abs(a[:, 4] - score) <= _TIE) <= own for score in rows[:, 4])
        for rows, own in ((lost, 1), (b[free], 0))
    )
    if unexplained > _UNEXPLAINED * count or count - len(pairs) > _UNPAIRED * count:
        raise MismatchError(f"it shares only {len(pairs)} of {count} boxes with the source")
    # A mask is pasted at whole pixels, so a box that is a hair off can shift it by one.
    masks = [name for name in rules.rows if wanted[name].ndim > 2]
    gaps_of = {
        i: sum(np.abs(wanted[n][i] - got[n][j]).sum() for n in masks) for i, j in pairs.items()
    }
    for row in heapq.nlargest(
        int(_UNEXPLAINED * count - unexplained), gaps_of, gaps_of.__getitem__
    ):
        if gaps_of[row]:
            del pairs[row]
    return [
        whole | {name: own[list(places)] for name, own in rows.items()}
        for whole, rows, places in ((expected, wanted, pairs), (actual, got, pairs.values()))
    ]
