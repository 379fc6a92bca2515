"""Tasks. Each is the class `Task` in the module of its name under worker/tasks/."""

from dataclasses import dataclass

from onnxd.messages import MAIN


@dataclass(frozen=True)
class Task:
    name: str
    # The first that has a verdict leads its results.
    metrics: tuple[str, ...]
    graphs: tuple[str, ...] = (MAIN,)
    # The modules under runtime/ that give its run.py more methods.
    runtime: tuple[str, ...] = ()


# A model has the first task that recognizes it, and the last recognizes any.
_ROWS = (
    Task("classify", ("agreement", "relative_error", "accuracy")),
    Task("embed", ("cosine", "relative_error")),
    Task("tensors", ("agreement", "cosine", "relative_error", "accuracy")),
)
TASKS = {row.name: row for row in _ROWS}
