"""Any model. Each output is read in every way that its name and shape allow."""

from onnxd.worker.tasks.base import BaseTask, Clues


class Task(BaseTask):
    def recognize(self, clues: Clues) -> str:
        return "no other task fits its outputs"
