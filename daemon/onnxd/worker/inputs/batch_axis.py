"""The batch is the axis along which rows do not affect each other."""

from collections.abc import Mapping

import numpy as np

from onnxd.worker.reference.probes import Run
from onnxd.worker.values import Array, Values, is_float

_ROUNDING = 1e-2


def _alike(expected: Array, actual: Array) -> bool:
    if expected.shape != actual.shape:
        return False
    if not is_float(expected):
        return bool(np.sum(expected != actual) <= _ROUNDING * expected.size)
    expected, actual = (np.nan_to_num(own, posinf=0, neginf=0) for own in (expected, actual))
    return bool(np.linalg.norm(actual - expected) <= _ROUNDING * np.linalg.norm(expected))


def rows_are_independent(run: Run, feeds: Values, axes: Mapping[str, int]) -> bool | None:
    """Whether the last and first of three or more rows give the same alone. None if it fails."""
    rows = next(feeds[name].shape[axis] for name, axis in axes.items())
    for picked in ([rows - 1, 0], [0, rows - 1]):  # Some models need their rows sorted.
        try:
            whole = run(feeds)
            part = run(feeds | {n: feeds[n].take(picked, axis) for n, axis in axes.items()})
            break
        except Exception:
            continue
    else:
        return None
    if whole.keys() != part.keys():
        return None
    verdicts = []
    for name, expected in whole.items():
        sizes = zip(expected.shape, part[name].shape, strict=False)
        changed = {axis: pair for axis, pair in enumerate(sizes) if pair[0] != pair[1]}
        for axis, (before, after) in changed.items():
            if before * 2 != after * rows:
                break  # Its length follows the values, as that of a list of boxes does.
            blocks = np.arange(before).reshape(rows, -1)
            expected = expected.take(blocks[picked].ravel(), axis)
        else:
            verdicts += [_alike(expected, part[name])] if changed else []
    return bool(verdicts) and all(verdicts)
