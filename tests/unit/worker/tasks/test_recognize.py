from dataclasses import replace

import numpy as np
import pytest

from models import parse
from onnxd.messages import StageError
from onnxd.runtime.detect import detections
from onnxd.worker import tasks
from onnxd.worker.graph.facts import GraphFacts
from onnxd.worker.tasks.base import Clues

LOGITS, SCORE = "float[n, 3] logits", "float[n, 1] logits"
SOFT = np.array([[0.7, 0.2, 0.1]])
BOXES = np.array([[[0, 0, 5, 5, 0.9]]])


def head(name, **more):
    return {"config": {"architectures": [name], **more}}


def clues(outputs, body="", inputs="float[n] x", **known):
    graph = GraphFacts(parse(f"({inputs}) => ({outputs}) {{ {body} }}"))
    return Clues(graph=graph, **{"config": {}} | known)


WITH_SAMPLES = head("BertForSequenceClassification") | {"has_samples": True}


SIGMOID_CROSS_ENCODER = head(
    "BertForSequenceClassification", sentence_transformers={"activation_fn": "torch.nn.Sigmoid"}
)


def tuned_from_a_reranker(problem_type):
    config = SIGMOID_CROSS_ENCODER["config"] | {"problem_type": problem_type}
    return SIGMOID_CROSS_ENCODER | {"config": config}


@pytest.mark.parametrize(
    ("outputs", "known", "task"),
    [
        (LOGITS, {}, "tensors"),
        (LOGITS, {"body": "logits = Softmax(x)"}, "classify"),
        (LOGITS, {"classifier": True}, "classify"),
        (LOGITS, {"labels": np.array([1])}, "classify"),
        (LOGITS, {"labels": np.ones((1, 3), bool)}, "tag"),
        (LOGITS, {"labels": np.ones((1, 3))}, "regress"),
        (LOGITS, {"wanted": "tag"}, "tag"),
        (LOGITS, head("BertForSequenceClassification"), "classify"),
        (
            LOGITS,
            head("ViTForImageClassification", problem_type="multi_label_classification"),
            "tag",
        ),
        (SCORE, head("BertForSequenceClassification") | {"inputs": "int64[n, s] ids"}, "rank"),
        (LOGITS, SIGMOID_CROSS_ENCODER, "tag"),
        (LOGITS, SIGMOID_CROSS_ENCODER | {"labels": np.array([2])}, "classify"),
        (SCORE, SIGMOID_CROSS_ENCODER, "rank"),
        (LOGITS, tuned_from_a_reranker("single_label_classification"), "classify"),
        (LOGITS, tuned_from_a_reranker("regression"), "regress"),
        (SCORE, head("Wav2Vec2ForSequenceClassification"), "tensors"),
        (SCORE, head("ResNetForImageClassification"), "classify"),
        (SCORE, head("BertForSequenceClassification", problem_type="regression"), "regress"),
        (SCORE, {**WITH_SAMPLES, "labels": SOFT[:, :1]}, "classify"),
        (LOGITS, {**WITH_SAMPLES, "labels": SOFT}, "classify"),
        (SCORE, {**WITH_SAMPLES, "labels": 5 * SOFT[:, :1]}, "regress"),
        (SCORE, {"grouped": True, "labels": np.array([1])}, "rank"),
        (SCORE, {"grouped": True, "labels": np.array([[990.0]])}, "regress"),
        (SCORE, {"config": {"sentence_transformers": None, "model_type": None}}, "tensors"),
        ("float[1, 300, 84] output0", {"stated": "detect"}, "tensors"),
        ("float[n, 4] boxes, float[n] scores, string[n] labels", {}, "tensors"),
        ("float[n, s, 3] logits", head("BertForTokenClassification"), "tokens"),
        ("float[n, s, 3] logits", head("GPT2LMHeadModel"), "tensors"),
        ("float[n, s] start_logits, float[n, s] end_logits", {}, "tokens"),
        ("float[n, s, 8] last_hidden_state, float[n, 8] pooled", {}, "embed"),
        ("float[n, 9, 3] logits, float[n, 9, 4] pred_boxes", {}, "detect"),
        ("float[n, 84, 90] output0", {"stated": "detect"}, "detect"),
        ("float[n, 1, 5] detections", {"examples": [{"detections": BOXES}]}, "detect"),
        ("float[n, 1, 5] detections", {"examples": [{"detections": -BOXES}]}, "tensors"),
        ("float[n, 4, 8, 8] logits", head("SegformerForSemanticSegmentation"), "segment"),
    ],
)
def test_the_task_follows_from_the_clues(outputs, known, task):
    assert tasks.recognize(clues(outputs, **known)).name == task


def test_a_task_that_the_outputs_cannot_have_is_refused():
    with pytest.raises(StageError, match=r'task = "segment" needs .* logits \[.n., 3\]'):
        tasks.recognize(clues(LOGITS, wanted="segment"))


@pytest.mark.parametrize(
    ("outputs", "labels", "answer"),
    [
        ("float[n, 9] features, float[n, 3] out", [0, 1], "out"),
        ("float[n, 9] embedding, float[n, 1] out", [[0.5]], "out"),
        ("float[n, 1] pool_price, float[n, 1] sigma", [[0.5]], "pool_price"),
        ("float[n, 3] aux_logits, float[n, 3] logits", [0, 2], "logits"),
        ("float[n, 5] output, float[n, 4] bbox", [0, 3], "output"),
        ("float[n, 9] logits, float[n, 3] aux", [0, 2], "logits"),
        ("float[n, 3] output_0, float[n, 3] output_1", [0, 2], "output_0"),
        ("float[n, 3] features, int64[n] count", [0, 2], "features"),
    ],
)
def test_labels_are_not_for_features_that_come_first(outputs, labels, answer):
    known = clues(outputs, labels=np.array(labels))
    (port,) = tasks.load(tasks.recognize(known).name).outputs(known)
    assert port.name == answer


def seen(**outputs):
    """The clues of a graph that has given these outputs."""
    ports = ", ".join(
        f"{'int64' if array.dtype.kind == 'i' else 'float'}{list(array.shape)} {name}"
        for name, array in outputs.items()
    )
    return clues(ports, examples=[outputs])


@pytest.mark.parametrize(
    ("outputs", "classes"),
    [
        ({"dets": BOXES, "labels": np.array([[2]])}, [2]),
        ({"boxes": BOXES[..., :4], "scores": BOXES[..., 4], "cls": np.array([[2.0]])}, [2]),
        ({"boxes": BOXES[..., :4], "class_scores": BOXES[..., 4], "out": np.array([[2]])}, [2]),
        ({"boxes": BOXES[..., :4], "scores": BOXES[..., 4], "indices": np.array([[2]])}, [0]),
    ],
)
def test_a_detectors_classes_are_found_under_any_name(outputs, classes):
    known, image = seen(**outputs), {name: array[0] for name, array in outputs.items()}
    assert tasks.recognize(known).name == "detect"
    assert detections(image, tasks.load("detect").settings(known), 0.5)[:, 5].tolist() == classes


@pytest.mark.parametrize("labels", ["string[1, 1] labels", "float[1, 1, 3] labels"])
@pytest.mark.parametrize(
    "boxes", ["float[1, 1, 5] dets", "float[1, 1, 4] boxes, float[1, 1] scores"]
)
def test_classes_that_are_no_column_of_numbers_are_not_left_out(boxes, labels):
    assert not tasks.load("detect").outputs(clues(f"{boxes}, {labels}"))


def yolo_rows(*usual_scores):
    """Forty boxes, of which one holds an object."""
    rows = np.tile([48.0, 40, 24, 20, *usual_scores], (1, 40, 1))
    rows[0, 0, 4:6] = 0.9
    return rows


V5_ROWS, V8_ROWS = yolo_rows(1e-4, 0.3, 0.6), yolo_rows(1e-4, 2e-3, 1e-5)


@pytest.mark.parametrize(
    ("output", "layouts"),
    [(V5_ROWS, ["yolov5"]), (V8_ROWS.mT, ["yolo"]), (V5_ROWS.mT, []), (V8_ROWS, [])],
)
def test_a_transposed_yolo_without_names_is_not_read_as_the_other_yolo(output, layouts):
    known, task = replace(seen(out=output), wanted="detect"), tasks.load("detect")
    assert [task.settings(known).layout for _ in task.outputs(known)] == layouts


MIDDLES = np.array([[[48, 40, 24, 20, 0.9, 0.1]] * 9])
DETR_SCORES = np.array([[[3.0, 0, 0]]])


@pytest.mark.parametrize(
    ("task", "outputs", "known", "words"),
    [
        ("detect", {"out": MIDDLES}, {"stated": "detect", "label_names": "ab"}, "not two corners"),
        (
            "detect",
            {"out": MIDDLES * [0, 0, 1, 1, 0, 1] + [0, 0, 0, 0, 1, 0]},
            {},
            "not two corners",
        ),
        ("detect", {"logits": DETR_SCORES, "pred_boxes": BOXES[..., :4]}, {}, "from 0 to 1"),
        ("detect", {"logits": DETR_SCORES, "pred_boxes": BOXES[..., :4] / 9}, {}, "no class names"),
        ("detect", {"boxes": np.zeros((0, 4)), "scores": np.zeros(0)}, {}, "found no box"),
        ("detect", {"dets": np.zeros((1, 5, 6))}, {}, "found no box"),
        ("segment", {"mask": np.arange(16.0).reshape(1, 1, 4, 4)}, {}, "neither logits"),
    ],
)
def test_outputs_that_may_be_misread_cost_the_method(task, outputs, known, words):
    assert words in tasks.load(task).obstacle(replace(seen(**outputs), wanted=task, **known))


def test_a_mask_has_the_proportions_of_its_image():
    graph = parse(
        "(float[n, 3, 384, 512] x) => (float[n, 8, 96, 128] feat, float[n, 150, 96, 128] seg) {}"
    )
    settings = tasks.load("segment").settings(Clues(graph=GraphFacts(graph), config={}))
    assert (settings.outputs, settings.class_axis) == (("seg",), 0)


def test_embed_reads_the_embedding_wherever_it_comes():
    (port,) = tasks.load("embed").outputs(clues(f"{LOGITS}, float[n, 8] embedding"))
    assert port.name == "embedding"
