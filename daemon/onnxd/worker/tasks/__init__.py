"""What a model is for, which decides how it is exported, fed, run and judged."""

import importlib

from onnxd.catalog.tasks import TASKS
from onnxd.messages import ChosenTask
from onnxd.worker.tasks.base import BaseTask, Clues


def load(name: str) -> BaseTask:
    task: BaseTask = importlib.import_module(f"{__name__}.{name}").Task()
    return task


def recognize(clues: Clues) -> ChosenTask:
    found = ((name, load(name).recognize(clues)) for name in TASKS)
    return next(ChosenTask(name, grounds) for name, grounds in found if grounds)
