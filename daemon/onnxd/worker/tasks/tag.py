"""Any number of tags for each sample, each by its own threshold."""

from typing import Any

from onnxd.messages import Port
from onnxd.worker.tasks import differences, modules
from onnxd.worker.tasks.base import BaseTask, Clues
from onnxd.worker.tasks.clues import NO_LOGITS


class Task(BaseTask):
    needs, reads = "a first output with a score for each tag", ("tags",)

    def outputs(self, clues: Clues) -> list[Port]:
        return [port] if (port := clues.answer(2)) else []

    def recognize(self, clues: Clues) -> str | None:
        if clues.config.get("problem_type") == "multi_label_classification":
            return "its configuration says multi_label_classification"
        has_sigmoid = (modules.activation(clues.config) or "").endswith(".Sigmoid")
        if has_sigmoid and not clues.is_lone(clues.outputs[0]) and clues.label_kind != "i":
            return "it is a cross-encoder with a sigmoid for each class"
        return "its samples have several labels each" if clues.label_kind == "b" else None

    def obstacle(self, clues: Clues) -> str | None:
        return NO_LOGITS if clues.gives_logarithms(self.outputs(clues)[0]) else None

    def ask(self, model: Any, items: list[Any], **options: Any) -> list[Any]:
        answers = model.predict(items, threshold=-1)
        return [differences.scores_by_label(answer) for answer in answers]

    def difference(self, wanted: Any, got: Any, tolerance: float) -> str | None:
        return differences.in_scores(wanted, got, tolerance)
