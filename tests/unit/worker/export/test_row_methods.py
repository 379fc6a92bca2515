"""Methods on rows of numbers, against ONNX Runtime on the dropped graph."""

import contextlib

import numpy as np
import pytest

from jobs import Job
from models import parse, run
from onnxd.messages import VERSION
from onnxd.runtime.loading import task_classes
from onnxd.worker import sessions
from onnxd.worker.samples.batches import read_batches
from sites import assert_close, normal


def exported(root, model, samples=None, **options):
    """The model with its method, or None; and the export's notes."""
    job = Job(root, model, samples, effort="quick", **options)
    task, notes = job.prepared.exported.task, " ".join(job.prepared.exported.notes)
    if not task.serving:
        return None, notes
    model_class, settings_class = task_classes(task.name)
    path, settings = (
        job.folder / VERSION / "portable/model.onnx",
        settings_class.from_dict(task.serving),
    )
    return model_class(path, vars(sessions.plain_session()), settings=settings), notes


def test_rows_that_depend_on_each_other_run_together(tmp_path):
    graph = parse(
        """(float[batch, 8] x) => (float[batch, 2] y) <int64[1] rows = {0}> {
        mean = ReduceMean(x, rows)  centred = Sub(x, mean)  y = MatMul(centred, w) }""",
        w=normal(8, 2),
    )
    model, _ = exported(tmp_path, graph, task="regress")
    x = normal(65, 8)
    assert_close(np.array(model.predict(x)), run(graph, x=x)[0])
    assert model.predict(x[:0]) == []


def test_every_query_sees_the_whole_catalogue(tmp_path):
    graph = parse(
        """(float[batch, 8] query, float[count, 8] items) => (float[batch, count] y) {
        columns = Transpose(items)  y = MatMul(query, columns) }"""
    )
    feeds = {"query": normal(70, 8), "items": normal(100, 8, seed=1)}
    model, _ = exported(tmp_path, graph, feeds, task="classify")
    labels = [int(answer[0]["label"]) for answer in model.predict(feeds)]
    assert labels == run(graph, **feeds)[0].argmax(1).tolist()


@pytest.mark.parametrize(
    "text",
    [
        """(float[time, batch, 8] x) => (float[batch, 3] y) <int64[1] steps = {0}> {
        mean = ReduceMean<keepdims = 0>(x, steps)  y = MatMul(mean, w) }""",
        """(float[1, 3] x, float[count, 8] items) => (float[1, count] y) {
        vectors = MatMul(items, w)  columns = Transpose(vectors)  y = MatMul(x, columns) }""",
    ],
)
def test_a_first_axis_that_holds_no_items_costs_the_method(tmp_path, text):
    model, notes = exported(tmp_path, parse(text, w=normal(8, 3)), task="classify")
    assert model is None and "one answer for each row" in notes


def test_a_squeezed_output_keeps_the_method(tmp_path):
    graph = parse(
        "(float[batch, 8] x) => (float[] y) { z = MatMul(x, w)  y = Squeeze(z) }", w=normal(8, 3)
    )
    model, notes = exported(tmp_path, graph, task="regress")
    assert model, notes
    assert_close(np.array(model.predict(x := normal(5, 8))), x @ normal(8, 3))


def test_shares_get_no_softmax(tmp_path):
    graph = parse(
        "(float[batch, 3] x) => (float[batch, 3] y) { a = Mul(x, gain)  y = Sub(a, shift) }",
        gain=np.float32(1.3),
        shift=np.float32(0.11),
    )
    shares = np.random.default_rng(0).dirichlet([0.2] * 3, 40).astype("f")
    model, _ = exported(tmp_path, graph, {"x": shares, "labels": shares})
    scores = [answer["score"] for answer in model.predict([[0.5, 0.3, 0.2]])[0]]
    assert scores == pytest.approx([0.54, 0.28, 0.15])


def test_tags_as_logarithms_cost_the_method(tmp_path):
    graph = parse("(float[batch, 3] x) => (float[batch, 3] y) { p = Sigmoid(x)  y = Log(p) }")
    model, notes = exported(tmp_path, graph, task="tag")
    assert model is None and "neither logits nor probabilities" in notes


def test_an_array_in_the_other_byte_order_gets_its_own_answer(tmp_path):
    graph = parse("(float[batch, 8] x) => (float[batch, 2] y) { y = MatMul(x, w) }", w=normal(8, 2))
    model, _ = exported(tmp_path, graph, task="regress")
    x = normal(2, 8)
    assert_close(model.run({"x": x.astype(x.dtype.newbyteorder())})["y"], x @ normal(8, 2))


X = normal(200, 3, seed=4)
IS_POSITIVE = (X[:, 0] > 0).astype(int)


def scoring(nodes, outputs="float[batch, 1] y", **weights):
    """`first` is the first feature, which decides the label."""
    text = f"(float[batch, 3] x) => ({outputs}) {{ first = MatMul(x, pick)  {nodes} }}"
    return parse(text, pick=np.eye(3, 1, dtype="f"), **weights)


def labels_of(model):
    return [answer[0]["label"] for answer in model.predict(X)]


@pytest.mark.parametrize(
    ("nodes", "labels"),
    [
        ("y = Identity(first)", IS_POSITIVE),
        ("a = Mul(first, slope)  y = Add(a, half)", IS_POSITIVE),
        ("y = Sigmoid(first)", IS_POSITIVE + 1),
        ("y = Identity(first)", 2 * IS_POSITIVE - 1),
    ],
)
def test_a_lone_score_is_read_as_its_labels_show(tmp_path, nodes, labels):
    graph = scoring(nodes, slope=np.float32(0.4), half=np.float32(0.5))
    model, _ = exported(tmp_path, graph, {"x": X, "labels": labels})
    assert labels_of(model) == [*map(str, labels)]


def test_a_logit_is_no_probability_because_one_input_gives_a_small_one(tmp_path):
    graph = scoring(
        "a = Mul(first, slope)  y = Add(a, half)", slope=np.float32(0.01), half=np.float32(0.5)
    )
    model, _ = exported(tmp_path, graph, task="classify")
    assert model.predict([[-10, 0, 0]])[0][0] == {
        "label": "1",
        "score": pytest.approx(0.5987, 1e-3),
    }


@pytest.mark.parametrize(
    ("nodes", "words"),
    [
        ("y = Neg(first)", "as a distance is"),
        ("p = Sigmoid(first)  y = Mul(p, hundred)", "neither logits"),
        ("p = Sigmoid(first)  y = Log(p)", "neither logits"),
    ],
)
def test_a_lone_score_that_cannot_be_read_costs_the_method(tmp_path, nodes, words):
    graph = scoring(nodes, hundred=np.float32(100))
    model, notes = exported(tmp_path, graph, {"x": X, "labels": IS_POSITIVE})
    assert model is None and words in notes


def test_the_labels_tell_which_unnamed_output_has_the_classes(tmp_path):
    graph = scoring(
        "a = MatMul(x, w)  b = Identity(x)", "float[batch, 9] a, float[batch, 3] b", w=normal(3, 9)
    )
    model, _ = exported(tmp_path, graph, {"x": X, "labels": X.argmax(1)})
    assert labels_of(model) == [*map(str, X.argmax(1))]


@pytest.mark.parametrize(
    ("names", "expected"),
    [("{1: 'cat', 2: 'dog'}", ["0", "cat", "dog"]), ("{1: 'a', 2: 'b', 3: 'c'}", ["a", "b", "c"])],
)
def test_names_that_count_from_one(tmp_path, names, expected):
    graph = scoring("y = Softmax(x)", "float[batch, 3] y")
    graph.metadata_props.add(key="names", value=names)
    model, _ = exported(tmp_path, graph)
    assert [answer[0]["label"] for answer in model.predict(np.eye(3))] == expected


def test_rare_answers_are_found_in_the_scores_that_follow_the_features(tmp_path):
    graph = parse(
        """(float[batch, 2] x) => (float[batch, 2] features, float[batch, 2] logits) {
        features = MatMul(x, zeros)  logits = Identity(x) }""",
        zeros=np.zeros((2, 2), np.float32),
    )
    x = np.c_[np.arange(1, 4001), np.zeros(4000)].astype(np.float32)
    x[::400] *= -1
    with contextlib.chdir(Job(tmp_path, graph, {"x": x}, effort="quick").folder):
        used = [
            batch.feeds["x"] for name in ("tune", "judge", "rare") for batch in read_batches(name)
        ]
    assert (np.concatenate(used)[:, 0] < 0).sum() == 10


def test_a_detector_is_read_from_the_few_samples_that_hold_an_object(tmp_path):
    graph = parse(
        """(float[1, 6] x) => (float[found, 6] boxes) <int64 score = {4}, float zero = {0}> {
        scores = Gather<axis = 1>(x, score)  kept = Greater(scores, zero)
        boxes = Compress<axis = 0>(x, kept) }"""
    )
    x = np.zeros((100, 6), np.float32)
    x[:, 2:4] = np.arange(100)[:, None] + 10
    x[37, 4] = 0.9
    model, notes = exported(tmp_path, graph, {"x": x}, task="detect")
    assert model, notes
    assert model.predict(x[37:38]) == [[{"label": "0", "score": x[37, 4], "box": [0, 0, 47, 47]}]]
