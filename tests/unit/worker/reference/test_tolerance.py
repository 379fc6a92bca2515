"""The comparisons that decide what may be published: each must be able to fail."""

import numpy as np
import pytest

from onnxd.worker.reference.probes import Probe, Reference
from onnxd.worker.reference.tolerance import MismatchError, Rules
from sites import normal

Y = normal(2, 3, 4)
MASK = {"mask": np.array([[1, 1, 1], [1, 1, 0]])}


def changed(index, value):
    array = Y.copy()
    array[index] = value
    return array


def verify(expected, actual, rules=None, scores=None):
    probe = Probe(MASK, {"y": expected}, scores=scores or {})
    return Reference([probe], rules or Rules()).verify(lambda _: {"y": actual}, 1e-4)


@pytest.mark.parametrize(
    ("expected", "actual", "words"),
    [
        (Y, Y * 1.001, "off by 0.001"),
        (Y, changed((0, 0, 0), np.nan), "NaN"),
        (changed((0, 0, 0), np.nan), changed((0, 0, 0), np.nan), "NaN"),
        (Y, changed((0, 0, 0), np.inf), "infinite"),
        (Y, Y[:1], "shape"),
        (Y, Y.astype(np.float64), "float64"),
        (Y * 0, Y, "off by"),
        (normal(200_000), normal(200_000) * 1.001, "off by 0.001"),
        (normal(200_000), np.r_[normal(199_999), np.float32("nan")], "NaN"),
        (changed(0, -1e9), changed(0, -1e9) + 1, "off by"),
        (np.arange(2000) < 10, np.zeros(2000, bool), "differs in 10 of 2000"),
        (np.arange(50), np.arange(50).clip(1), "differs in 1 of 50"),
        (np.array(["a"], object), np.array(["b"], object), "differs in 1 of 1"),
        ([{"a": 0.4, "b": 0.6}], [{"a": 0.6, "b": 0.4}], "off by"),
        ([Y, Y], [Y], "parts"),
    ],
)
def test_a_difference_is_refused(expected, actual, words):
    with pytest.raises(MismatchError, match=words):
        verify(expected, actual)


def test_only_padded_positions_are_excused_and_never_for_nan():
    rules = Rules(masks={"y": "mask"})
    assert verify(Y, changed((1, 2), 99), rules) == {"2x3": 0}
    for wrong in (changed((1, 1), 99), changed((1, 2), np.nan)):
        with pytest.raises(MismatchError):
            verify(Y, wrong, rules)


def test_only_tied_indices_are_excused():
    rules, scores = Rules(picks={"y": -1}), {"y": np.float32([[5, 5, 1]])}
    assert verify(np.array([[0, 1]]), np.array([[1, 0]]), rules, scores) == {"2x3": 0}
    for wrong in ([[0, 2]], [[0, 0]], [[0, 7]]):
        with pytest.raises(MismatchError):
            verify(np.array([[0, 1]]), np.array(wrong), rules, scores)
