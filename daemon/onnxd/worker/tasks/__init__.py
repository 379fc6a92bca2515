"""What a model is for, which decides how it is exported, fed, run and judged."""

import importlib

from onnxd.catalog.tasks import TASKS, UNKNOWN
from onnxd.messages import ChosenTask, StageError
from onnxd.worker.tasks.base import BaseTask, Clues


def load(name: str) -> BaseTask:
    task: BaseTask = importlib.import_module(f"{__name__}.{name}").Task()
    return task


def recognize(clues: Clues) -> ChosenTask:
    if clues.wanted != "auto":
        if clues.graph and not (task := load(clues.wanted)).outputs(clues):
            has = ", ".join(f"{port.name} {list(port.shape or ())}" for port in clues.outputs)
            message = f'task = "{clues.wanted}" needs {task.needs}, but the outputs are {has}.'
            raise StageError("options", message, "Correct `task`, or leave it out.")
        return ChosenTask(clues.wanted, "its options say so")
    for name, row in TASKS.items():
        task, allowed = load(name), clues.measure in ("auto", row.metrics[0])
        possible = row is UNKNOWN or (allowed and task.outputs(clues))
        if grounds := possible and task.recognize(clues):
            return ChosenTask(name, grounds)
    raise AssertionError("the last task recognizes any model")
