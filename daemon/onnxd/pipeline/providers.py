"""Which providers really work here. Each is proven once, by running a graph on it."""

from __future__ import annotations

import tempfile
from pathlib import Path

from onnxd.config import Config
from onnxd.executors import Executor
from onnxd.messages import CheckProvider, Failure, ProviderFacts, StageError


class Providers:
    def __init__(self, config: Config, executor: Executor) -> None:
        self._config, self._executor = config, executor
        self._known: dict[str, ProviderFacts | Failure] = {}

    def check(self, name: str) -> ProviderFacts | Failure:
        known = self._known.get(name)
        # A failure is checked again, since a driver may come up later than we do.
        if not isinstance(known, ProviderFacts):
            request = CheckProvider(self._config.session(name))
            with tempfile.TemporaryDirectory() as scratch:
                folder = Path(scratch)
                try:
                    known = self._executor.run(request, ProviderFacts, folder, folder / "log", 120)
                except StageError as error:
                    known = error.failure
            self._known[name] = known
        return known
