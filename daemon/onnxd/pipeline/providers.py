"""Which providers really work here. Each is proven once, by running a graph on it."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from onnxd.config import Config
from onnxd.executors import Executor, Task
from onnxd.messages import CheckProvider, Failure, ProviderFacts, StageError


class Providers:
    def __init__(self, config: Config, executor: Executor) -> None:
        self._config, self._executor = config, executor
        self._known: dict[str, ProviderFacts | Failure] = {}

    def check(self, name: str, tick: Callable[[str], object] = len) -> ProviderFacts | Failure:
        known = self._known.get(name)
        # A failure is checked again, since a driver may come up later than we do.
        if not isinstance(known, ProviderFacts):
            request = CheckProvider(replace(self._config.session(name), cache_option=""))
            with tempfile.TemporaryDirectory() as scratch:
                task = Task(None, Path(scratch, "check.log"), 120, name, tick)
                try:
                    known = self._executor.run(request, ProviderFacts, task)
                except StageError as error:
                    known = _with_last_words(error.failure, task.log)
            self._known[name] = known
        return known


def _with_last_words(failure: Failure, log: Path) -> Failure:
    if failure.kind != "crash":
        return failure
    last = log.read_text(errors="replace").strip().rpartition("\n")[2]
    hint = "Its environment needs Python 3.11 or later, numpy, onnx and its runtime."
    return Failure(failure.kind, f"its worker does not start: {last or failure.message}", hint)
