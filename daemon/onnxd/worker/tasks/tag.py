"""Any number of tags for each sample, each by its own threshold."""

from typing import Any

from onnxd.messages import Port
from onnxd.worker.samples.labels import is_tagging_cross_encoder
from onnxd.worker.tasks import differences, modules
from onnxd.worker.tasks.base import BaseTask, Clues
from onnxd.worker.tasks.clues import NO_LOGITS


def _is_old_cross_encoder(clues: Clues) -> bool:
    """Its sigmoid is in config.json, where a model that was tuned from a reranker inherits one."""
    has_sigmoid = (modules.activation(clues.config) or "").endswith(".Sigmoid")
    has_other_task = clues.config.get("problem_type") or clues.label_kind in ("i", "f")
    return has_sigmoid and not has_other_task and not clues.is_lone(clues.outputs[0])


class Task(BaseTask):
    needs, reads = "a first output with a score for each tag", ("tags",)

    def outputs(self, clues: Clues) -> list[Port]:
        return [port] if (port := clues.answer(2)) else []

    def recognize(self, clues: Clues) -> str | None:
        if clues.config.get("problem_type") == "multi_label_classification":
            return "its configuration says multi_label_classification"
        if is_tagging_cross_encoder() or _is_old_cross_encoder(clues):
            return "it is a cross-encoder with a sigmoid for each class"
        return "its samples have several labels each" if clues.label_kind == "b" else None

    def obstacle(self, clues: Clues) -> str | None:
        return NO_LOGITS if clues.gives_logarithms(self.outputs(clues)[0]) else None

    def ask(self, model: Any, items: list[Any], **options: Any) -> list[Any]:
        answers = model.predict(items, threshold=-1)
        return [differences.scores_by_label(answer) for answer in answers]

    def difference(self, wanted: Any, got: Any, tolerance: float) -> str | None:
        return differences.in_scores(wanted, got, tolerance)
