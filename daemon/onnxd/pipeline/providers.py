"""Which providers really work here. Each is proven once, by running a graph on it."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from onnxd.config import Config
from onnxd.executors import Task
from onnxd.executors.local import LocalExecutor
from onnxd.messages import CheckProvider, Failure, ProviderFacts, StageError
from onnxd.pipeline import staleness


class Providers:
    def __init__(self, config: Config, executor: LocalExecutor) -> None:
        self._config, self._executor = config, executor
        self._known: dict[str, ProviderFacts | Failure] = {}
        self._installation = staleness.installation(config)

    def notice_upgrade(self) -> None:
        """After one, what was proven is void, and the fork servers hold the old runtime."""
        if (now := staleness.installation(self._config)) != self._installation:
            self._installation, self._known = now, {}
            self._executor.close()

    def check(self, name: str, pulse: Callable[[], object] = int) -> ProviderFacts | Failure:
        known = self._known.get(name)
        # A failure is checked again, since a driver may come up later than we do.
        if not isinstance(known, ProviderFacts):
            request = CheckProvider(replace(self._config.session(name), cache_option=""))
            with tempfile.TemporaryDirectory() as scratch:
                log = Path(scratch, "check.log")
                task = Task(None, log, 120, name, lambda _: pulse(), lambda _: pulse())
                try:
                    known = self._executor.run(request, ProviderFacts, task)
                except StageError as error:
                    known = _with_last_words(error.failure, task.log)
            self._known[name] = known
        return known

    def survey(self, pulse: Callable[[], object] = int) -> dict[str, ProviderFacts | Failure]:
        """Every provider, as it was last found."""
        self.notice_upgrade()
        return {n: self._known.get(n) or self.check(n, pulse) for n in self._config.providers}

    def offered(self, pulse: Callable[[], object] = int) -> staleness.Offered:
        return as_offered(self.survey(pulse))


def as_offered(survey: dict[str, ProviderFacts | Failure]) -> staleness.Offered:
    return {
        name: [own.environment] for name, own in survey.items() if isinstance(own, ProviderFacts)
    }


def survey_aside(config: Config) -> dict[str, ProviderFacts | Failure]:
    """The same for a command, which may not be able to write to the state folder."""
    with (
        tempfile.TemporaryDirectory() as slots,
        contextlib.closing(LocalExecutor(config, Path(slots))) as executor,
    ):
        return Providers(config, executor).survey()


def _with_last_words(failure: Failure, log: Path) -> Failure:
    if failure.kind != "crash":
        return failure
    last = log.read_text(errors="replace").strip().rpartition("\n")[2]
    hint = "Its environment needs Python 3.11 or later, numpy, onnx and its runtime."
    return Failure(failure.kind, f"its worker does not start: {last or failure.message}", hint)
