"""One class for each sample."""

from onnxd.worker.tasks.base import BaseTask, Clues


class Task(BaseTask):
    def recognize(self, clues: Clues) -> str | None:
        match clues.outputs:
            case [port] if len(port.shape or ()) == 2 and clues.kinds(port) == ["classes"]:
                return f'its output "{port.name}" is read as one score for each class'
        return None
