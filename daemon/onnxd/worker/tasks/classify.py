"""One class for each sample."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from onnxd.messages import Port
from onnxd.runtime.settings import ItemSettings
from onnxd.worker.reference.tolerance import Rules
from onnxd.worker.samples.batches import Batch
from onnxd.worker.tasks import differences
from onnxd.worker.tasks.answers import Answer, read_output
from onnxd.worker.tasks.base import BaseTask, Clues, Derive
from onnxd.worker.tasks.clues import NO_LOGITS, REVERSED
from onnxd.worker.values import Array, Values

# The output that a graph gains if it gives its scores only as maps.
_SCORES = "class_scores"


def _scores_after_label(clues: Clues) -> Port | None:
    """skl2onnx and onnxmltools give a label first, and then scores as an array or as maps."""
    if not clues.classes:
        return None
    for port in clues.outputs[1:]:
        if port.type.startswith("float") and clues.shape(port)[1:] == (len(clues.classes),):
            return port
    return next((port for port in clues.outputs if clues.last_operator(port) == "ZipMap"), None)


def _add_scores_output(graph: onnx.GraphProto, width: int) -> None:
    (*_, zip_map) = (node for node in graph.node if node.op_type == "ZipMap")
    graph.node.append(onnx.helper.make_node("Identity", zip_map.input, [_SCORES]))
    scores = onnx.helper.make_tensor_value_info(_SCORES, onnx.TensorProto.FLOAT, [None, width])
    graph.output.append(scores)


def class_indices(rules: Rules, labels: Any) -> Array:
    """-1 for a label that is none of the classes."""
    indices = {label: index for index, label in enumerate(rules.settings["labels"])}
    return np.array([indices.get(label, -1) for label in np.ravel(labels).tolist()])


def _follows_from(labels: list[Any], classes: list[Any], scores: Array) -> bool:
    """Only beside probabilities may a label be another than the one with the highest score."""
    if len(labels) != len(scores) or not {*labels} <= {*classes}:
        return False
    picked = scores[np.arange(len(scores)), [*map(classes.index, labels)]]
    are_probabilities = (scores >= 0).all() and np.allclose(scores.sum(1), 1, atol=1e-3)
    return bool(are_probabilities or not (picked < scores.max(1)).any())


class Task(BaseTask):
    needs = "a first output with a score for each class"

    def outputs(self, clues: Clues) -> list[Port]:
        return [port] if (port := clues.answer(1, 2) or _scores_after_label(clues)) else []

    def recognize(self, clues: Clues) -> str | None:
        if clues.classes:
            return "it names its classes"
        # One score for a text may be a rank's or a regression's.
        kind = "ImageClassification" if clues.is_lone(clues.outputs[0]) else "Classification"
        if clues.head.endswith(kind):
            return f"it is a {clues.head}"
        if clues.has_soft_labels:
            return f"it is a {clues.head}, and its samples are labelled with probabilities"
        if clues.label_kind == "i":
            return "its samples are labelled with classes"
        if clues.stated == "classify" or (clues.classifier and not clues.head):
            return "its architecture or metadata is a classifier's"
        return (
            "it ends in a softmax" if "Softmax" in clues.last_operator(clues.outputs[0]) else None
        )

    def extend(self, clues: Clues, graph: onnx.ModelProto, notes: list[str]) -> Derive | None:
        if not (port := _scores_after_label(clues)):
            return None
        classes, label_output = clues.classes, clues.outputs[0].name
        has_maps = clues.last_operator(port) == "ZipMap"
        if has_maps:
            _add_scores_output(graph.graph, len(classes))

        def derive(_: Values, outputs: Values) -> Values:
            scores = outputs[port.name]
            if has_maps:
                scores = np.array([[row[label] for label in classes] for row in scores], np.float32)
            if not _follows_from(np.ravel(outputs[label_output]).tolist(), classes, scores):
                clues.has_other_labels = True
            return {_SCORES: scores} if has_maps else {}

        return derive

    def settings(self, clues: Clues) -> ItemSettings:
        settings = self.score_settings(clues)
        if not _scores_after_label(clues) or clues.has_other_labels:
            return settings
        return replace(settings, outputs=(*settings.outputs, clues.outputs[0].name))

    def obstacle(self, clues: Clues) -> str | None:
        if clues.has_other_labels:
            return "the label that the model gives does not follow from its scores"
        (port,) = self.outputs(clues)
        if clues.scored.is_reversed(port.name):
            return REVERSED
        if not clues.is_lone(port) or clues.gives_chances(port):
            return None
        has_one_sign = clues.scored.is_never_negative(port.name) or clues.gives_logarithms(port)
        return NO_LOGITS if has_one_sign else None

    def readings(self, clues: Clues, port: Port) -> list[str]:
        if port not in self.outputs(clues):
            return super().readings(clues, port)
        readings = ["classes"]
        if clues.is_lone(port):  # Whoever has one score may set its threshold anywhere.
            readings.append("ordered")
        if clues.last_operator(port) == "Sigmoid":  # Sigmoids may each be read alone.
            readings.append("tags")
        if clues.gives_shares(port) and not clues.is_lone(port):
            readings.append("numbers")
        return readings

    def answers(
        self, rules: Rules, batch: Batch, source: Values, candidate: Values
    ) -> Iterator[Answer]:
        """A model that picks its own label is right or wrong by that, and not by its scores."""
        for name in source.keys() & rules.settings.get("outputs", ())[1:]:
            wanted, got = (class_indices(rules, outputs[name]) for outputs in (source, candidate))
            yield from read_output(name, rules, batch, wanted, got)
            source = {other: value for other, value in source.items() if other != name}
            batch = replace(batch, labels=None)
        yield from super().answers(rules, batch, source, candidate)

    def ask(self, model: Any, items: list[Any], **options: Any) -> list[Any]:
        answers = model.predict(items, top_k=None)
        return [differences.scores_by_label(answer) for answer in answers]

    def difference(self, wanted: Any, got: Any, tolerance: float) -> str | None:
        return differences.in_scores(wanted, got, tolerance)
