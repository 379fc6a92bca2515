"""Send one job's requests to the executor, and record each as a stage."""

import itertools
import platform
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Protocol, Self

import structlog

from onnxd import messages as m
from onnxd.config import Config
from onnxd.executors import Executor, Invocation
from onnxd.executors.stage_cache import StageCache
from onnxd.messages import Compile, Failure, Outcome, Request, StageError, Train
from onnxd.outbox import phrases
from onnxd.store import disk
from onnxd.store.progress import Place
from onnxd.store.queue import Job

log = structlog.get_logger()

_PROGRESS_SECONDS = 15
_ANNOUNCE_WAIT_AFTER_SECONDS = 2


class CancelledError(Exception):
    pass


class Recorder(Protocol):
    """The store's `Progress`, or on a fleet's worker a stand-in that forwards to the daemon's."""

    def enter(
        self, job_id: int, place: Place, progress: str = "", waiting: bool = False
    ) -> bool: ...

    def is_in(self, job_id: int, state: str) -> bool: ...

    def record_stage(self, job_id: int, place: Place, seconds: float, outcome: str) -> None: ...

    def record_failure(
        self, job_id: int, place: Place, failure: Failure, log: Path | None
    ) -> None: ...


class Stages:
    def __init__(
        self, job: Job, config: Config, progress: Recorder, heartbeat: Callable[[], None]
    ) -> None:
        self.job, self.config, self.progress, self.heartbeat = job, config, progress, heartbeat
        self.folder = config.paths.job(job.id)
        self.cache = StageCache(self.folder)
        self._numbers = itertools.count(len(list(self.folder.glob("logs/*.log"))) + 1)
        self.place = Place("options")
        self.log: Path | None = None
        self.host = platform.node()
        # Seconds spent waiting for the machine.
        self.waited = 0.0

    def through(self, executor: Executor) -> Self:
        """Set the executor, which `run` needs. A fleet's daemon has none, and runs no request."""
        self._executor = executor
        return self

    def enter(self, place: Place) -> None:
        self.place, self.log = place, None
        self.heartbeat()
        if not self.progress.enter(self.job.id, place):
            raise CancelledError
        structlog.contextvars.unbind_contextvars("provider", "variant")
        fields = {name: value for name, value in asdict(place).items() if value}
        structlog.contextvars.bind_contextvars(**fields)

    def run(
        self, place: Place, request: Request[Outcome], files: Sequence[Path] | None = None
    ) -> Outcome:
        """Run the request as a stage, and once more if its worker crashes.

        With `files`, reuse an interrupted attempt's outcome if those files are unchanged.
        """
        self.enter(place)
        if files is not None and (earlier := self.cache.recall(request, request.outcome, files)):
            log.info("resumed")
            self.progress.record_stage(self.job.id, place, 0, "resumed")
            return earlier
        began, summary = time.monotonic(), "failed"
        try:
            try:
                result = self._execute(request)
            except StageError as error:
                if error.failure.kind == "incompatible":
                    summary = f"skipped: {error.failure.message}"
                if error.failure.kind != "crash":
                    raise
                # Something else may have killed the worker, such as the kernel's OOM killer.
                log.warning("crashed, so it runs once more", cause=error.failure.message)
                result = self._execute(request)
            summary = _summary(result)
        finally:
            self.progress.record_stage(self.job.id, place, time.monotonic() - began, summary)
        if files is not None:
            self.cache.remember(request, result, files)
        return result

    def _execute(self, request: Request[Outcome]) -> Outcome:
        parts = [part for part in asdict(self.place).values() if part]
        label = re.sub(r"[^\w+-]", "_", "-".join(parts))
        self.log = self.folder / "logs" / f"{next(self._numbers):02}-{label}.log"
        seconds = getattr(self.config.limits, request.deadline)
        needs_provider = request.on_provider and self.place.provider != "portable"
        provider = self.place.provider if needs_provider else None
        tick = self._ticker(shows_progress=isinstance(request, Train | Compile))
        waited_earlier = self.waited

        def waiting(more_seconds: float) -> None:
            so_far = self.waited - waited_earlier
            if so_far <= _ANNOUNCE_WAIT_AFTER_SECONDS < so_far + more_seconds:
                self.progress.enter(self.job.id, self.place, "(waiting for the machine)", True)
            self.waited += more_seconds
            tick("")

        invocation = Invocation(self.folder, self.log, seconds, provider, tick, waiting)
        try:
            return self._executor.run(request, invocation)
        except StageError as error:
            disk.check_complaint(self.folder, error.failure.blames_disk)
            raise

    def _ticker(self, shows_progress: bool) -> Callable[[str], None]:
        began = checked_at = shown_at = time.monotonic()

        def tick(line: str) -> None:
            nonlocal checked_at, shown_at
            self.heartbeat()
            if (now := time.monotonic()) - checked_at < 1:
                return
            checked_at = now
            disk.require_room(self.config.paths.state)
            if not self.progress.is_in(self.job.id, "running"):
                raise CancelledError
            if shows_progress and now - shown_at > _PROGRESS_SECONDS:
                shown_at = now
                log.info("working", seconds=round(now - began), output=line)
                self.progress.enter(self.job.id, self.place, f"({now - began:.0f} s: {line[-60:]})")

        return tick

    def check_size(self, subject: str, size: int) -> None:
        if size > (limit := self.config.limits.version_gb) * 1e9:
            message = f"{subject} {size / 1e9:,.1f} GB, over limits.version_gb = {limit:g}."
            raise StageError(
                "too-large", message, "Keep fewer variants, or have that limit raised."
            )

    def record_failure(self, error: StageError) -> Failure:
        """Record that the last request failed, where that does not end the job."""
        self.progress.record_failure(self.job.id, self.place, error.failure, self.log)
        return error.failure


def _summary(outcome: object) -> str:
    """A few words for whoever watches the job."""
    match outcome:
        case m.Evaluation(passed=False):
            return f"rejected: {phrases.refusal(outcome)}"
        case m.Evaluation() if leading := phrases.leading(map(asdict, outcome.metrics)):
            return f"{phrases.measurement(leading)} on {outcome.samples}"
        case m.Tried(refusal=str(why)):
            return f"rejected: {why}"
        case m.Tried():
            return _summary(outcome.benchmarked)
        case m.Built(skipped=str(why)):
            return f"skipped: {why}"
        case m.Exported():
            return f"{outcome.format}, {outcome.evidence} evidence"
        case m.Proof(timings=(timing, *_)) | m.Benchmarked(timings=(timing,)):
            return phrases.times(timing.speedup)
    return ""
