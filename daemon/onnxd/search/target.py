"""What one search works on: a model on a provider, with a time budget."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from onnxd import messages as m
from onnxd.catalog.providers import provider_of, required_config
from onnxd.catalog.tasks import TASKS
from onnxd.config import Options
from onnxd.config.effort import EFFORTS
from onnxd.executors.stages import Stages
from onnxd.search.plan import Plan
from onnxd.store.progress import Place

# A provider that only challenges another's winner gets this share of the search's time.
_CHALLENGER_TIME_SHARE = 0.6


@dataclass(frozen=True)
class Leader:
    """The fastest winner that this job has so far on the same hardware."""

    provider: str
    p50_ms: float
    # Whether it rechecks with weights in 32 bits, since it failed the gate with 16.
    has_float32_branch: bool = False
    has_streams: bool = False


class Budget:
    """The time left for new candidates. Time spent waiting for the machine does not count."""

    def __init__(self, stages: Stages, seconds: float) -> None:
        self._stages = stages
        self._end = self._now() + seconds

    def _now(self) -> float:
        return time.monotonic() - self._stages.waited

    @property
    def seconds_left(self) -> float:
        return self._end - self._now()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        began = self._now()
        yield
        self._end += self._now() - began


class Target:
    def __init__(
        self,
        stages: Stages,
        name: str,
        facts: m.ProviderFacts,
        reference: m.Session,
        options: Options,
        exported: m.Exported,
        leader: Leader | None = None,
    ) -> None:
        """`name` is the provider's table in config.toml."""
        self.stages, self.name, self.facts = stages, name, facts
        self.options, self.exported = options, exported
        self.effort, self.task = EFFORTS[options.effort], TASKS[exported.task.name]
        self.min_samples = self.task.samples_needed(options.accuracy.min_samples)
        # The settings with which the portable model gives its true answers.
        self.reference_session = reference
        # The baseline's settings, from which every candidate starts.
        session = stages.config.session(name)
        self.session = replace(
            session,
            config=required_config(session.provider, exported) | session.config,
            threads=options.threads or 0,
            libraries=exported.libraries,
        )
        self.provider = provider_of(self.session)
        wants_all = options.keep != "winner" or options.effort == "thorough"
        # The search ends early if it cannot catch up with this other provider's winner.
        self.leader = leader if self.provider.max_lossy_gain and not wants_all else None
        seconds = self.effort.search * self.task.search_time_factor
        self.budget = Budget(stages, seconds * _CHALLENGER_TIME_SHARE if self.leader else seconds)

    @property
    def cpu_features(self) -> list[str]:
        return list(self.facts.hardware.get("features", ()))

    def use_streams(self, piece: int) -> None:
        self.session = replace(self.session, piece=piece)
        self.reference_session = replace(self.reference_session, piece=piece)

    def place(self, stage: str, plan: Plan | None = None) -> Place:
        return Place(stage, self.name, plan.name if plan else None)

    def run(
        self,
        stage: str,
        plan: Plan | None,
        request: m.Request[m.Outcome],
        files: Sequence[Path] | None = None,
    ) -> m.Outcome:
        """See `Stages.run`."""
        return self.stages.run(self.place(stage, plan), request, files)

    def record_failure(self, error: m.StageError) -> str:
        """Record that the last request failed, and return the message."""
        return self.stages.record_failure(error).message
