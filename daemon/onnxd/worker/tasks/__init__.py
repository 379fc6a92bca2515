"""What a model is for, which decides how it is exported, fed, run and judged."""

import importlib

from onnxd.catalog.tasks import TASKS, UNKNOWN
from onnxd.messages import ChosenTask, StageError
from onnxd.worker.tasks.base import BaseTask, Clues

BY_OPTIONS = "its options say so"


def load(name: str) -> BaseTask:
    task: BaseTask = importlib.import_module(f"{__name__}.{name}").Task()
    return task


def recognize(clues: Clues) -> ChosenTask:
    if clues.wanted == "transcribe" and load("ctc").outputs(clues):  # Users have one word for both.
        return ChosenTask("ctc", BY_OPTIONS)
    if clues.wanted != "auto":
        if not (task := load(clues.wanted)).outputs(clues):
            has = ", ".join(f"{port.name} {list(port.shape or ())}" for port in clues.outputs)
            message = f'task = "{clues.wanted}" needs {task.needs}, but the outputs are {has}.'
            raise StageError("options", message, "Correct `task`, or leave it out.")
        return ChosenTask(clues.wanted, BY_OPTIONS)
    for name, row in TASKS.items():
        task = load(name)
        is_possible = row is UNKNOWN or task.outputs(clues)
        if is_possible and (grounds := task.recognize(clues)):
            return ChosenTask(name, grounds)
    raise AssertionError("the last task recognizes any model")
