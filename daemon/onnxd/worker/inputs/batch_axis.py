"""Test whether an axis is the batch axis: along it, rows do not affect each other."""

from collections.abc import Mapping

import numpy as np

from onnxd.worker.reference.probes import Run
from onnxd.worker.values import Array, Values, is_float

# For floats a relative L2 error, and for other types the share of elements that may differ.
_MAX_RELATIVE_DIFFERENCE = 1e-2


def _are_close(expected: Array, actual: Array) -> bool:
    if expected.shape != actual.shape:
        return False
    if not is_float(expected):
        return bool(np.sum(expected != actual) <= _MAX_RELATIVE_DIFFERENCE * expected.size)
    expected = np.nan_to_num(expected, posinf=0, neginf=0)
    actual = np.nan_to_num(actual, posinf=0, neginf=0)
    difference = np.linalg.norm(actual - expected)
    return bool(difference <= _MAX_RELATIVE_DIFFERENCE * np.linalg.norm(expected))


def _rows_match(whole: Array, part: Array, row_count: int, picked: list[int]) -> bool | None:
    """Whether the picked rows of a whole batch's output equal the output for those rows alone.

    None if the output's shape does not follow the number of rows.
    """
    sizes = list(zip(whole.shape, part.shape, strict=False))
    if all(whole_size == part_size for whole_size, part_size in sizes):
        return None
    for axis, (whole_size, part_size) in enumerate(sizes):
        if whole_size == part_size:
            continue
        if whole_size * len(picked) != part_size * row_count:
            return None  # The length depends on the values, as with a list of detected boxes.
        indices_by_row = np.arange(whole_size).reshape(row_count, -1)
        whole = whole.take(indices_by_row[picked].ravel(), axis)
    return _are_close(whole, part)


def rows_are_independent(run: Run, feeds: Values, axes: Mapping[str, int]) -> bool | None:
    """Whether the first and last of three or more rows give the same outputs without the others.

    `axes` gives each input's supposed batch axis. None if the model fails on those two rows.
    """
    row_count = next(feeds[name].shape[axis] for name, axis in axes.items())
    last = row_count - 1
    for picked in ([last, 0], [0, last]):  # The second order is for models that need sorted rows.
        try:
            whole = run(feeds)
            part = run(
                feeds | {name: feeds[name].take(picked, axis) for name, axis in axes.items()}
            )
            break
        except Exception:
            continue
    else:
        return None
    if whole.keys() != part.keys():
        return None
    matches = [_rows_match(whole[name], part[name], row_count, picked) for name in whole]
    verdicts = [match for match in matches if match is not None]
    return bool(verdicts) and all(verdicts)
