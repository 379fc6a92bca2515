"""One class for each sample."""

from typing import Any

from onnxd.messages import Port
from onnxd.worker.tasks import differences
from onnxd.worker.tasks.base import BaseTask, Clues


class Task(BaseTask):
    needs = "a first output with a score for each class"

    def outputs(self, clues: Clues) -> list[Port]:
        return [port] if (port := clues.first(1, 2)) else []

    def recognize(self, clues: Clues) -> str | None:
        if clues.head.endswith("Classification") and not clues.is_lone(clues.outputs[0]):
            return f"it is a {clues.head}"
        if clues.label_kind == "i":
            return "its samples are labelled with classes"
        if clues.stated == "classify" or (clues.classifier and not clues.head):
            return "its architecture or metadata is a classifier's"
        return (
            "it ends in a softmax" if "Softmax" in clues.last_operator(clues.outputs[0]) else None
        )

    def readings(self, clues: Clues, port: Port) -> list[str]:
        if port is not clues.outputs[0]:
            return super().readings(clues, port)
        readings = ["classes"]
        if clues.is_lone(port):  # Whoever has one score may set its threshold anywhere.
            readings.append("ordered")
        if clues.last_operator(port) == "Sigmoid":  # Sigmoids may each be read alone.
            readings.append("tags")
        return readings

    def ask(self, model: Any, items: list[Any], **options: Any) -> list[Any]:
        answers = model.predict(items, top_k=None)
        return [differences.scores_by_label(answer) for answer in answers]

    def difference(self, wanted: Any, got: Any, tolerance: float) -> str | None:
        return differences.in_scores(wanted, got, tolerance)
