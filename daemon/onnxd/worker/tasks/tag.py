"""Any number of tags for each sample, each by its own threshold."""

from onnxd.messages import Port
from onnxd.worker.tasks.base import BaseTask, Clues


class Task(BaseTask):
    needs, reads = "a first output with a score for each tag", ("tags",)

    def outputs(self, clues: Clues) -> list[Port]:
        return [port] if (port := clues.first(2)) else []

    def recognize(self, clues: Clues) -> str | None:
        if clues.config.get("problem_type") == "multi_label_classification":
            return "its configuration says multi_label_classification"
        return "its samples have several labels each" if clues.label_kind == "b" else None
