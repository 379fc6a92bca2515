"""Numbers for each sample."""

from typing import Any

from onnxd.messages import Port
from onnxd.worker.tasks import differences
from onnxd.worker.tasks.base import BaseTask, Clues


class Task(BaseTask):
    needs, reads = "a first output of floats", ("numbers",)

    def outputs(self, clues: Clues) -> list[Port]:
        return [port] if (port := clues.answer(1, 2, 3, 4, 5)) else []

    def recognize(self, clues: Clues) -> str | None:
        if clues.classes:
            return None
        if clues.config.get("problem_type") == "regression":
            return "its configuration says regression"
        if clues.stated == "regress":
            return "it is a regressor"
        if clues.label_kind == "f" and not clues.has_soft_labels:
            return "its samples have numbers as targets"
        operator = clues.last_operator(clues.outputs[0])
        if operator.endswith("Regressor") and not clues.label_kind:
            return f"it ends in a {operator}"
        return None

    def readings(self, clues: Clues, port: Port) -> list[str]:
        readings = super().readings(clues, port)
        may_be_heatmap = port in self.outputs(clues) and len(clues.shape(port)) >= 4
        return [*readings, "peaks"] if may_be_heatmap else readings

    def difference(self, wanted: Any, got: Any, tolerance: float) -> str | None:
        return differences.in_numbers("the values", wanted, got, tolerance, scale=1)
