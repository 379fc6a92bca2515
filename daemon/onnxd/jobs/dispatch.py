"""Run a job's phases. Without a fleet they run on this machine, one after another."""

import shutil
from collections.abc import Callable
from typing import Protocol

from onnxd.config import Config
from onnxd.executors.local import LocalExecutor
from onnxd.executors.providers import Offered, Providers
from onnxd.jobs import phases, standings
from onnxd.jobs.builder import VersionBuilder
from onnxd.messages import PREVIOUS, Failure, ProviderFacts
from onnxd.store.progress import Place


class Dispatcher(Protocol):
    def run(self, builder: VersionBuilder) -> None:
        """Give the builder its export, and for each provider an outcome or a reason to skip."""

    def offered(self, heartbeat: Callable[[], None]) -> Offered:
        """What a job would be built with now."""


class LocalDispatcher:
    def __init__(self, config: Config, executor: LocalExecutor) -> None:
        self._executor, self._providers = executor, Providers(config, executor)

    def offered(self, heartbeat: Callable[[], None]) -> Offered:
        return self._providers.offered(heartbeat)

    def run(self, builder: VersionBuilder) -> None:
        stages = builder.stages.through(self._executor)
        working: dict[str, ProviderFacts] = {}
        self._providers.notice_upgrade()
        for name in builder.wanted:
            stages.enter(Place("providers", name))
            facts = self._providers.check(name, stages.heartbeat)
            if isinstance(facts, Failure):
                builder.skip(name, facts, stages.host)
            else:
                working[name] = facts
        builder.begin(working)
        builder.adopt(phases.prepare(stages, builder.options))
        for name, facts in working.items():
            assignment, files = builder.assignment(name)
            shutil.rmtree(stages.folder / PREVIOUS, ignore_errors=True)
            for target, (source, _) in files.items():
                stages.heartbeat()
                (stages.folder / target).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, stages.folder / target)
            leader = standings.leader(builder.winners(), facts)
            builder.add(phases.optimize(stages, builder.options, assignment, facts, leader))
        exported = builder.prepared.exported
        for optimized in standings.race(stages, builder.options, exported, builder.winners()):
            builder.amend(optimized)
