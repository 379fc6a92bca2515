"""For each task, a change that is small as an error and spoils the decision; and a harmless one."""

import numpy as np
import pytest

from models import parse
from onnxd.config import Accuracy
from onnxd.outbox import phrases
from onnxd.worker import tasks
from onnxd.worker.evaluate.score import Score
from onnxd.worker.export.outputs import learn_rules
from onnxd.worker.graph.facts import GraphFacts
from onnxd.worker.reference.probes import Probe
from onnxd.worker.samples.batches import Batch
from onnxd.worker.tasks.base import Clues
from sites import normal


def judged(task, source, candidate, labels=None, groups=None, given=None, nodes="", **known):
    source, candidate = (
        {"y": outputs} if hasattr(outputs, "shape") else outputs for outputs in (source, candidate)
    )
    ports = (f"float[{', '.join('?' * array.ndim)}] {name}" for name, array in source.items())
    first = next(iter(source.values()))
    feeds = {"x": np.zeros(first.shape[:2]) if given is None else given}
    graph = GraphFacts(parse(f"(float[n] x) => ({', '.join(ports)}) {{{nodes}}}"))
    clues = Clues(graph=graph, wanted=task, config={}, examples=[source], **known)
    rules = learn_rules(tasks.recognize(clues).name, clues, [Probe(feeds, source, real=True)], None)
    batch = Batch(feeds, labels, len(feeds["x"]), groups)
    return Score(rules, Accuracy().gate().bounds).over([(batch, source, candidate)])


def missed(*arguments, **known):
    found = judged(*arguments, **known)
    assert not found.fault and not found.unproven
    return {measured.metric for measured in found.metrics if measured.passed is False}


def with_(array, place, value):
    changed = array.copy()
    changed[place] = value
    return changed


@pytest.mark.parametrize(
    ("shape", "axis"), [((3, 2000), 0), ((2000, 3), 1), ((70, 8, 16), 0), ((4, 3, 20, 24), 1)]
)
def test_a_channel_with_a_large_offset_is_judged_by_itself_on_any_axis(shape, axis):
    source = normal(8, *shape)
    np.moveaxis(source, axis + 1, 0)[0] += 1000
    rounded = np.where(source > 500, source.round(), source)
    assert missed("regress", source, rounded) == {"spread_error"}
    assert not missed("regress", source, source + normal(8, *shape, seed=1) / 100)


@pytest.mark.parametrize("shape", [(300,), (300, 32), (30, 3, 8, 8)])
def test_an_autoencoder_is_judged_on_what_it_changes(shape):
    x, error = normal(*shape), normal(*shape, seed=2)
    source = x + normal(*shape, seed=1) / 8
    assert missed("regress", source, source + error / 50, given=x) == {"spread_error"}
    assert not missed("regress", source, source + error / 50)
    assert not missed("regress", source, source + error / 500, given=x)


def test_a_recalls_bound_is_not_that_of_a_class_too_small_to_count():
    source = np.eye(3, dtype="f")[[0, 1] * 200 + [2]]
    (recall,) = (
        m for m in judged("classify", source, source).metrics if m.metric == "class_recall"
    )
    assert recall.value == 1 and recall.low > 0.95


def rare_class():
    source = np.float32([[9, 8]] * 1985 + [[8, 9]] * 15)
    return source, with_(source, slice(1990, None), [9, 8]), "class_recall"


def false_alarms():
    source = rare_class()[0]
    return source, with_(source, slice(12), [8, 9]), "class_recall"


def rare_tag():
    source = np.c_[np.full((400, 9), 9), np.where(np.arange(400) < 12, 0.3, -0.3)]
    return source, with_(source, (..., 9), -0.3), "class_recall"


def small_channel():
    source = normal(200, 3) * [500, 500, 0.1] + 1000
    return source, source + normal(200, 3, seed=1) * 0.02, "spread_error"


def hidden_by_an_outlier():
    source = with_(normal(300, 1) + 9, 0, 1e4)
    return source, source + normal(300, 1, seed=1) / 2, "order_agreement"


def best_row():
    source = np.stack([normal(200, 8) * 100, np.tile([0.5, 0.501, 0, 0, 0, 0, 0, 0], (200, 1))], -1)
    source[..., 1] += normal(200, 1) / 10
    return source, with_(source, (..., 0, 1), source[:, 0, 1] + 0.002), "agreement"


def crowded_vectors():
    source = normal(200, 32) / 50 + 1
    return source, source + normal(200, 32, seed=1) / 50, "neighbour_recall"


def small_region(axis=-1):
    classes = with_(np.arange(16).repeat(16).reshape(1, 16, 16).repeat(30, 0) % 2, (..., 0, 0), 2)
    source, candidate = (
        np.moveaxis(np.eye(3)[mask] + 9, -1, axis) for mask in (classes, classes % 2)
    )
    return source, candidate, "mask_iou"


def split_entities():
    tags = np.tile([0] * 57 + [1, 2, 2], (40, 1))
    return np.eye(3)[tags] + 9, np.eye(3)[with_(tags, (slice(5), -1), 1)] + 9, "span_f1"


def moved_answers():
    ends = np.eye(30)[np.arange(40) % 9 + 10] + 9
    source = {"start_logits": np.eye(30)[[5] * 40] + 9, "end_logits": ends}
    return source, source | {"end_logits": with_(ends, slice(3), ends[1:4])}, "span_f1"


def boxes(count=60):
    corners = normal(count, 4, 2) * 20 + np.arange(4)[:, None] * 150
    scores, classes = np.tile([[0.9], [0.7], [0.6], [0.1]], (count, 1, 1)), np.ones((count, 4, 1))
    return np.concatenate([corners, corners + 20, scores, classes], -1)


def shifted_boxes():
    return boxes(), boxes() + np.array([3, 3, 3, 3, 0, 0]), "detection_f1"


def fainter_boxes():
    return boxes(), with_(boxes(), (slice(None), 2, 4), 0.4), "detection_f1"


@pytest.mark.parametrize(
    ("task", "case"),
    [
        ("classify", rare_class),
        ("classify", false_alarms),
        ("tag", rare_tag),
        ("regress", small_channel),
        ("embed", crowded_vectors),
        ("segment", small_region),
        ("segment", lambda: small_region(1)),
        ("tokens", split_entities),
        ("tokens", moved_answers),
        ("detect", shifted_boxes),
        ("detect", fainter_boxes),
        *(
            ("tensors", case)
            for case in (rare_class, rare_tag, small_channel, hidden_by_an_outlier, best_row)
        ),
    ],
)
def test_a_small_error_that_changes_the_decision_is_refused(task, case):
    source, candidate, metric = case()
    names = {"label_names": ["O", "B-PER", "I-PER"]} if task == "tokens" else {}
    found = missed(task, source, candidate, **names)
    assert metric in found and "relative_error" not in found
    assert not missed(task, source, source, **names)


def test_a_ranking_is_judged_within_each_query():
    source, groups = normal(200, 1) + np.arange(200)[:, None] // 5 * 10, np.arange(200) // 5
    labels = (np.arange(200) % 5 == 0).astype(int)
    assert not missed("rank", source, source + groups[:, None] % 2, labels, groups)
    noisy = source + normal(200, 1, seed=1) / 2
    assert missed("rank", source, noisy, labels, groups) == {"top_agreement", "rank_correlation"}


def test_boxes_may_come_in_another_order_and_hover_at_a_threshold():
    source = with_(boxes(), (slice(None), 2, 4), 0.51)
    assert not missed("detect", source, with_(source, (slice(None), 2, 4), 0.49)[:, ::-1])


def test_a_lone_box_is_judged_as_a_box():
    source = {"boxes": np.array([[100.0, 100, 110, 110]]), "scores": np.array([0.9])}
    assert missed("detect", source, source | {"boxes": source["boxes"] + 4}) == {"detection_f1"}
    none = {name: array[:0] for name, array in source.items()}
    assert missed("detect", source, none) == {"detection_f1"}


def test_a_sure_rise_in_the_error_against_the_targets_is_refused():
    targets = normal(500, 1).astype(float)
    source = targets + normal(500, 1, seed=1) / 50
    assert missed("regress", source, source + normal(500, 1, seed=2) / 50, targets) == {"mae_rise"}


def test_one_miss_among_many_classes_is_chance():
    source = np.eye(400) + 9
    found = judged("classify", source, with_(source, 0, source[1]))
    (recall,) = (measured for measured in found.metrics if measured.metric == "class_recall")
    assert found.passed and recall.value is None
    assert phrases.with_certainty(vars(recall)) == "too few samples for class recall"


@pytest.mark.parametrize(
    ("task", "source"),
    [
        ("classify", np.float32([[9, 1]] * 200)),
        ("tag", normal(200, 3) - 9),
        ("detect", boxes() * 0),
    ],
)
def test_samples_on_which_the_source_finds_nothing_prove_nothing(task, source):
    assert judged(task, source, source).unproven


def test_a_few_queries_prove_nothing():
    assert (
        "too few"
        in judged("rank", normal(200, 1), normal(200, 1), None, np.arange(200) // 50).unproven
    )


def log_softmax(scores):
    return scores - np.log(np.exp(scores).sum(-1, keepdims=True))


def frame_scores(frames):
    return log_softmax(np.eye(37, dtype="f")[frames] * 9)


@pytest.mark.parametrize(
    ("output", "operator"),
    [
        pytest.param(frame_scores, "LogSoftmax", id="scores"),
        pytest.param(lambda frames: frames, "ArgMax", id="indices"),
        pytest.param(lambda f: frame_scores(f).swapaxes(0, 1), "LogSoftmax", id="time-first"),
        pytest.param(
            lambda f: np.exp(frame_scores(f)).swapaxes(1, 2), "Softmax", id="classes-first"
        ),
    ],
)
def test_frames_are_judged_by_the_text_that_they_spell(output, operator):
    frames = np.zeros((400, 26), int)  # Each line spells five digits between blanks.
    frames[:, 2::5] = np.random.default_rng(0).integers(1, 3, (400, 5))

    def misses(candidate):
        outputs, x = (output(frames), output(candidate)), np.zeros((400, 1))
        return missed("tensors", *outputs, given=x, nodes=f"y = {operator}(x)")

    misread = with_(frames, np.s_[:12, 22], 3 - frames[:12, 22])
    assert misses(misread) == {"agreement"}
    lingering = with_(frames, np.s_[:12, 23], frames[:12, 22])
    assert not misses(lingering)


def test_logits_may_spell_their_text_along_either_axis():
    frames = np.tile([0, 1, 0, 2, 0, 1, 0, 0], (400, 3))
    source, candidate = (
        {"logits": np.eye(3, dtype="f")[symbols].swapaxes(1, 2) * 9}
        for symbols in (frames, with_(frames, np.s_[:12, 21], 2))
    )
    assert missed("tensors", source, candidate) == {"agreement"}


def test_long_segments_are_judged_frame_by_frame():
    frames = np.tile(np.repeat([0, 1, 0, 2], 50), (400, 1))
    assert not missed("tensors", frames, with_(frames, np.s_[:40, 10], 1))


def test_classes_lie_along_the_axis_of_the_softmax():
    # Each class peaks clearly at one of the first frames, and the other frames are close calls.
    scores = np.concatenate([np.tile(np.eye(4) * 9, (200, 1, 1)), normal(200, 50, 4) / 10], 1)
    shaken = with_(scores, np.s_[:, 4:], scores[:, 4:] + normal(200, 50, 4, seed=1) / 50)
    source, candidate = (log_softmax(s).swapaxes(1, 2) for s in (scores, shaken))
    assert "agreement" in missed("tensors", source, candidate, nodes="y = LogSoftmax<axis=1>(x)")


def test_a_rare_class_that_fails_on_its_bound_is_refused_in_those_words():
    source = np.float32([[9, 8]] * 960 + [[8, 9]] * 40)
    found = judged("classify", source, with_(source, -1, [9, 8]))
    assert phrases.refusal(found).startswith("class recall 97.5% (at least 88.")


def test_a_plate_without_blanks_is_judged_whole():
    plates = np.argsort(normal(600, 37))[:, :8]
    misread = with_(plates, np.s_[:12, 0], plates[:12, 1])
    scores = frame_scores(plates), frame_scores(misread)
    assert missed("tensors", *scores, nodes="y = LogSoftmax(x)") == {"agreement"}


def bells(count, size, width=2):
    """Rows with a peak halfway between two places, of which the first is a little higher."""
    middles = np.random.default_rng(0).integers(8, size - 8, (count, 1)) + 0.499
    return np.exp(-(((np.arange(size) - middles) / width) ** 2)).astype("f")


def nudged(rows):
    """The last axis of a few samples is moved by a hundredth of a step."""
    return with_(rows, np.s_[:12], 0.99 * rows[:12] + 0.01 * np.roll(rows[:12], 1, -1))


@pytest.mark.parametrize("task", ["tensors", "regress"])
def test_a_heatmap_keeps_its_peak(task):
    floors = normal(200, 1, 1, 1) / 10 + 1
    maps = floors + bells(200, 32)[:, None, :, None] * bells(200, 24)[:, None, None]
    assert missed(task, maps, nudged(maps)) == {"agreement"}
    assert not missed(task, maps, maps * 1.0001)


def test_a_softmax_over_frames_keeps_the_frame_at_which_a_class_peaks():
    arrivals = 0.9 * bells(200, 300, width=8)
    source, candidate = (np.stack([1 - rows, rows], 1) for rows in (arrivals, nudged(arrivals)))
    assert missed("tensors", source, candidate, nodes="y = Softmax<axis=1>(x)") == {"agreement"}


@pytest.mark.parametrize(
    "maps",
    [
        pytest.param(normal(200, 1, 32, 32), id="noise"),
        pytest.param(normal(200, 1, 1, 1) + np.linspace(0, 1, 1024).reshape(32, 32), id="depth"),
        pytest.param(np.float32(bells(200, 1024, 30) > 0.5).reshape(200, 1, 32, 32), id="plateau"),
    ],
)
def test_the_highest_value_of_another_map_may_move(maps):
    assert not missed("regress", maps, maps + normal(*maps.shape, seed=1) * maps.std(0) / 50)
