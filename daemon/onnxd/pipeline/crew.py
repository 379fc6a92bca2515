"""Who runs a job's parts. Without a fleet it is this machine, one part after another."""

from __future__ import annotations

import shutil
from collections.abc import Callable
from typing import Protocol

from onnxd.config import Config
from onnxd.executors.local import LocalExecutor
from onnxd.messages import PREVIOUS, Failure, ProviderFacts
from onnxd.pipeline import parts
from onnxd.pipeline.assembly import Assembly
from onnxd.pipeline.providers import Providers
from onnxd.pipeline.staleness import Offered
from onnxd.store.queue import Place


class Crew(Protocol):
    def run(self, assembly: Assembly) -> None:
        """Give the assembly its export, and for each provider an outcome or a reason to skip."""

    def offered(self, pulse: Callable[[], None]) -> Offered:
        """What a job would be built with now."""


class LocalCrew:
    def __init__(self, config: Config, executor: LocalExecutor) -> None:
        self._executor, self._providers = executor, Providers(config, executor)

    def offered(self, pulse: Callable[[], None]) -> Offered:
        return self._providers.offered(pulse)

    def run(self, assembly: Assembly) -> None:
        steps, working = assembly.steps.through(self._executor), dict[str, ProviderFacts]()
        self._providers.notice_upgrade()
        for name in assembly.wanted:
            steps.enter(Place("providers", name))
            facts = self._providers.check(name, steps.pulse)
            if isinstance(facts, Failure):
                assembly.skip(name, facts, steps.host)
            else:
                working[name] = facts
        assembly.begin(working)
        assembly.adopt(parts.prepare(steps, assembly.options))
        for name, facts in working.items():
            assignment, files = assembly.assignment(name)
            shutil.rmtree(steps.folder / PREVIOUS, ignore_errors=True)
            for target, (source, _) in files.items():
                steps.pulse()
                (steps.folder / target).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, steps.folder / target)
            assembly.add(parts.optimize(steps, assembly.options, assignment, facts))
