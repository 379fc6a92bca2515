"""Keep probes from changing a model. Swin, for one, keeps the small window of a small image."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from onnxd.messages import StageError
from onnxd.worker.reference.tolerance import relative_error
from onnxd.worker.values import Values

# An export may have switched to another attention function, which rounds otherwise.
_MAX_ERROR = 1e-4
_LASTING_CHANGE = StageError(
    "stateful",
    "The model's forward() changes the model on some inputs, so each answer depends on earlier "
    "calls. An ONNX graph keeps nothing between calls.",
    "Make that change in build_model(), or keep its result in a local variable.",
)


def are_close(expected: Values, actual: Values) -> bool:
    with contextlib.suppress(Exception):  # Other names, other shapes, or NaN on one side.
        return all(
            np.array_equal(array, actual[name], equal_nan=True)
            or relative_error(array, actual[name]) <= _MAX_ERROR
            for name, array in expected.items()
        )
    return False


class Undoing:
    """Undoes what the layers assign to themselves, if that changes the example's answers.

    Any other change stays. It may be a cache, or a flag for work that must not be done twice.
    """

    def __init__(self, model: torch.nn.Module, run_example: Callable[[], Values]) -> None:
        self._model, self._run_example = model, run_example
        self._answers = self._seeded_run()
        self._is_spoilt = False

    def _seeded_run(self) -> Values:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return self._run_example()

    def _answers_as_before(self) -> bool:
        with contextlib.suppress(Exception):
            return are_close(self._answers, self._seeded_run())
        return False

    @contextlib.contextmanager
    def changes(self) -> Iterator[None]:
        self._require_unspoilt()
        tables: list[dict[str, Any]] = [vars(layer) for layer in self._model.modules()]
        tables += [table["_buffers"] for table in tables if type(table.get("_buffers")) is dict]
        saved = [(table, dict(table)) for table in tables]
        try:
            yield
        finally:
            changed = [(table, old) for table, old in saved if not _hold_the_same(table, old)]
            if changed and not self._answers_as_before():
                for table, old in changed:
                    table.clear()
                    table.update(old)
                self._is_spoilt = not self._answers_as_before()
        self._require_unspoilt()

    def _require_unspoilt(self) -> None:
        if self._is_spoilt:
            raise _LASTING_CHANGE


def _hold_the_same(first: dict[str, Any], second: dict[str, Any]) -> bool:
    return first.keys() == second.keys() and all(first[key] is second[key] for key in first)
