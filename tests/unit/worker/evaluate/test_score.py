"""The gate: each metric must be able to fail."""

import numpy as np
import pytest

from onnxd.config import Accuracy
from onnxd.messages import Measurement
from onnxd.outbox.phrases import refusal, with_certainty
from onnxd.worker.evaluate.score import Score
from onnxd.worker.reference.tolerance import Rules
from onnxd.worker.samples.batches import Batch
from sites import normal

Y = normal(2, 3, 4)
MASK = {"mask": np.array([[1, 1, 1], [1, 1, 0]])}


def changed(index, value):
    array = Y.copy()
    array[index] = value
    return array


def scored(kind, expected, actual, feeds=None, labels=None, task="tensors"):
    expected, actual = (
        outputs if isinstance(outputs, dict) else {"y": outputs} for outputs in (expected, actual)
    )
    rules = Rules(task, kinds=dict.fromkeys(expected, (kind,)), masks={"y": "mask"})
    batch = Batch(feeds or {}, labels, len(expected["y"]))
    return Score(rules, Accuracy(min_class_recall=1e-9).gate().bounds).over(
        [(batch, expected, actual)]
    )


def flipped(count):
    logits = np.tile(np.float32([9, 9.1]), (200, 1))
    return np.r_[logits[:count, ::-1], logits[count:]]


@pytest.mark.parametrize(("flips", "why"), [(2, ""), (3, "98.5% agree, 99% needed")])
def test_agreement(flips, why):
    found = scored("classes", flipped(0), flipped(flips), labels=np.ones(200, int))
    agreement, *_, accuracy = found.metrics
    assert (refusal(found), found.passed) == (why, not why)
    assert agreement.low < agreement.value == 1 - flips / 200 < agreement.high
    assert (accuracy.value, accuracy.source_value) == (1 - flips / 200, 1)
    assert found.label_scores.values == (0,) * flips + (1,) * (200 - flips)
    assert found.reference_label_scores.values == (1,) * 200


def test_the_worst_output_counts_and_labels_go_to_the_first():
    source = {"y": flipped(0), "z": flipped(0)}
    found = scored("classes", source, source | {"z": flipped(50)}, labels=np.ones(200, int))
    assert [found.columns()[key] for key in ("agreement", "accuracy")] == [0.75, 1]


@pytest.mark.parametrize("shape", [(9,), (9, 1), (9, 5, 1), (9, 1, 6, 6)])
def test_a_lone_score_agrees_by_its_sign(shape):
    assert scored("classes", normal(*shape), normal(*shape) * 1.01).columns()["agreement"] == 1
    assert scored("classes", normal(*shape), -normal(*shape)).columns()["agreement"] == 0


def test_cosine_pools_unpadded_positions_and_has_a_bound_on_scale():
    assert scored("vectors", Y, changed((1, 2), 99), MASK).columns()["cosine"] == pytest.approx(1)
    assert "cosine" in refusal(scored("vectors", Y, changed((1, 1), 9), MASK))
    assert "relative error" in refusal(scored("vectors", Y, Y * 2, MASK))
    assert "NaN" in refusal(scored("vectors", Y, changed((0, 0), np.nan), MASK))


@pytest.mark.parametrize("task", ["tensors", "classify", "embed"])
def test_another_shape_fails_under_every_task(task):
    assert not scored("vectors", Y, Y[:, :2], task=task).passed


@pytest.mark.parametrize("kind", ["classes", "vectors"])
def test_the_budget_used_grows_as_the_error_does(kind):
    source, noise = normal(400, 10), normal(400, 10, seed=1)
    used = [scored(kind, source, source + size * noise).budget_used for size in (0.01, 0.02, 0.3)]
    assert used[1] / used[0] == pytest.approx(2, rel=0.15) and used[0] < 1 < used[2]


def gated(count, changes, classes=(0, 1), rare=()):
    """The first `changes` answers turn into class 0's neighbour. `rare` has more such pairs."""

    def batch(source, candidate, **more):
        outputs = ({"y": np.eye(3, dtype="f")[answers]} for answers in (source, candidate))
        return Batch({}, None, len(source), **more), *outputs

    source = np.resize(classes, count)
    batches = [batch(source, np.r_[1 - source[:changes], source[changes:]])]
    batches += [batch(*pair, is_rare=True) for pair in rare]
    rules = Rules("classify", kinds={"y": ["classes"]})
    limits = Accuracy(max_relative_error=9).gate().bounds
    return Score(rules, limits, on_bounds=True).over(batches)


@pytest.mark.parametrize(
    ("count", "changes", "passes"),
    [
        (120, 0, True),
        (120, 1, False),
        (472, 1, False),
        (473, 1, True),
        (773, 3, True),
        (773, 4, False),
    ],
)
def test_the_gate_needs_a_bound_that_meets_the_limit_or_no_change_at_all(count, changes, passes):
    assert gated(count, changes).passed == passes


def test_a_refusal_names_the_limit_that_the_bound_would_meet():
    why = refusal(gated(400, 1), on_bounds=True)
    assert why.startswith("99.7% agree (at least 98.8%), 99% needed; min_agreement = 0.988 would")


def test_an_error_just_past_its_limit_is_not_printed_as_that_limit():
    missed = Measurement("word_error", 104, 0.014, 0.009, 0.0203, bound=0.02, passed=False)
    assert with_certainty(vars(missed)) == "word error 1.4% (at most 2.1%)"


@pytest.mark.parametrize(("lost", "passes"), [(0, True), (2, False)])
def test_samples_picked_for_a_rare_answer_count_only_for_its_recall(lost, passes):
    found = gated(900, 0, rare=[([2] * 30, [0] * lost + [2] * (30 - lost))])
    assert (found.passed, found.samples, found.metrics[0].value) == (passes, 900, 1)


def test_few_samples_foretell_the_neighbours_that_more_will_lose():
    source = normal(720, 6)  # Real embeddings also vary in only a few directions.
    candidate = source + normal(720, 6, seed=1) / 20
    rules = Rules("embed", kinds={"y": ("embeddings",)}, channels={"y": 6})

    def budget_used(rows):
        batch = Batch({}, None, len(rows)), {"y": source[rows]}, {"y": candidate[rows]}
        return Score(rules, {"neighbour_recall": 0.9}, judging=720).over([batch]).budget_used

    foretold = np.mean([budget_used(rows) for rows in np.split(np.arange(720), 6)])
    assert foretold / budget_used(np.arange(720)) == pytest.approx(1, rel=0.15)
