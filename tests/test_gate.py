"""The comparisons that decide what may be published: each must be able to fail."""

import shutil

import numpy as np
import onnx
import pytest

from models import perceptron
from onnxd.config import Accuracy
from onnxd.messages import VERSION, Prove, Session, StageError
from onnxd.worker.evaluate.prove import prove
from onnxd.worker.evaluate.reference import Probe, Reference
from onnxd.worker.evaluate.score import Score
from onnxd.worker.evaluate.tolerance import MismatchError, Rules
from onnxd.worker.samples.batches import Batch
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
        (np.arange(2000) < 10, np.zeros(2000, bool), "off by 0.1"),
        (np.arange(50), np.arange(50).clip(1), "off by"),
        (np.array(["a"], object), np.array(["b"], object), "off by"),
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


def quality(measure, expected, actual, feeds=None, labels=None):
    score = Score(Rules(measures={"y": measure}, masks={"y": "mask"}))
    score.add(Batch(feeds or {}, labels, len(expected)), {"y": expected}, {"y": actual})
    return score.quality(Accuracy().message())


@pytest.mark.parametrize(("flips", "refusal"), [(2, None), (3, "98.5% agree, 99% needed")])
def test_agreement(flips, refusal):
    logits = np.tile(np.float32([9, 9.1]), (200, 1))
    flipped = np.r_[logits[:flips, ::-1], logits[flips:]]
    found = quality("agreement", logits, flipped, labels=np.ones(200, int))
    assert found.refusal == refusal and found.agreement_low < found.agreement
    assert (found.accuracy, found.source_accuracy) == (1 - flips / 200, 1)


@pytest.mark.parametrize("shape", [(9,), (9, 1), (9, 5, 1), (9, 1, 6, 6)])
def test_a_lone_score_agrees_by_its_sign(shape):
    assert quality("agreement", normal(*shape), normal(*shape) * 1.01).agreement == 1
    assert quality("agreement", normal(*shape), -normal(*shape)).agreement == 0


def test_cosine_pools_unpadded_positions_and_has_a_bound_on_scale():
    assert quality("cosine", Y, changed((1, 2), 99), MASK).cosine == pytest.approx(1)
    assert "cosine" in quality("cosine", Y, changed((1, 1), 9), MASK).refusal
    assert "relative error" in quality("cosine", Y, Y * 2, MASK).refusal
    assert "NaN" in quality("cosine", Y, changed((0, 0), np.nan), MASK).refusal


def test_the_last_proof_refuses_a_file_that_is_not_the_model(site, monkeypatch):
    onnx.save(perceptron(), site.inbox / "net.onnx")
    site.run_once()
    monkeypatch.chdir(site.root)
    shutil.copytree(site.version("net"), VERSION)
    feeds = {"features": normal(2, 32)}
    Reference([Probe(feeds, site.answer("net", **feeds))], Rules()).save()
    request = Prove("cpu", Session(), Session(), 1e-4, 0)
    assert prove(request).errors == {"2x32": 0}
    onnx.save(perceptron(seed=3), f"{VERSION}/cpu/model.onnx")
    with pytest.raises(StageError, match="differs from the source"):
        prove(request)
