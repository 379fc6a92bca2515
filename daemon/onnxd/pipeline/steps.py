"""Send one job's requests to the executor, and record each as a stage."""

from __future__ import annotations

import contextlib
import itertools
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TypeVar

import structlog

from onnxd.config import Config
from onnxd.executors import REPRODUCE, Executor, Task
from onnxd.messages import TIMED, Compile, Failure, ProviderRequest, Request, StageError, Train
from onnxd.pipeline import storage
from onnxd.pipeline.finished import Finished
from onnxd.store.queue import Job, Place, Queue

T = TypeVar("T")
log = structlog.get_logger()

_PROGRESS_SECONDS = 15


class CancelledError(Exception):
    pass


class Steps:
    def __init__(
        self,
        job: Job,
        config: Config,
        queue: Queue,
        executor: Executor,
        quiet: threading.Lock,
        pulse: Callable[[], None],
    ) -> None:
        self.job, self.config, self.queue, self.pulse = job, config, queue, pulse
        self.folder = config.paths.job(job.id)
        self.finished = Finished(self.folder)
        self._executor, self._quiet = executor, quiet
        self._numbers = itertools.count(len(list(self.folder.glob("logs/*.log"))) + 1)
        self.place = Place("options")
        self.log: Path | None = None

    def enter(self, place: Place) -> None:
        self.place, self.log = place, None
        self.pulse()
        if not self.queue.enter(self.job.id, place):
            raise CancelledError
        structlog.contextvars.unbind_contextvars("provider", "variant")
        structlog.contextvars.bind_contextvars(**{k: v for k, v in asdict(place).items() if v})

    def ask(
        self, place: Place, request: Request, outcome: type[T], files: Sequence[str] | None = None
    ) -> T:
        """With `files`, an interrupted attempt's outcome stands while those are as it left them."""
        self.enter(place)
        if files is not None and (earlier := self.finished.recall(request, outcome, files)):
            log.info("resumed")
            self.queue.record_stage(self.job.id, place, 0)
            return earlier
        began = time.monotonic()
        try:
            try:
                result = self._run(request, outcome)
            except StageError as error:
                if error.failure.kind != "crash":
                    raise
                # Something else may have killed it, such as the kernel in want of memory.
                log.warning("crashed, so it runs once more", cause=error.failure.message)
                result = self._run(request, outcome)
        finally:
            self.queue.record_stage(self.job.id, place, time.monotonic() - began)
        if files is not None:
            self.finished.remember(request, result, files)
        return result

    def _run(self, request: Request, outcome: type[T]) -> T:
        label = re.sub(r"[^\w+-]", "_", "-".join(filter(None, asdict(self.place).values())))
        self.log = self.folder / "logs" / f"{next(self._numbers):02}-{label}.log"
        limits = self.config.limits
        own = {Train: limits.train_seconds, Compile: limits.build_seconds}
        seconds = own.get(type(request), limits.stage_seconds)
        theirs = isinstance(request, ProviderRequest) and self.place.provider != "portable"
        provider = self.place.provider if theirs else None
        task = Task(self.folder, self.log, seconds, provider, self._ticker(type(request) in own))
        try:
            with self._quietly() if isinstance(request, TIMED) else contextlib.nullcontext():
                return self._executor.run(request, outcome, task)
        except StageError as error:
            storage.check_complaint(self.folder, error.failure.message)
            raise

    @contextlib.contextmanager
    def _quietly(self) -> Iterator[None]:
        while not self._quiet.acquire(timeout=0.25):
            self.pulse()
        try:
            yield
        finally:
            self._quiet.release()

    def _ticker(self, shows_progress: bool) -> Callable[[str], None]:
        began = looked = shown = time.monotonic()

        def tick(line: str) -> None:
            nonlocal looked, shown
            self.pulse()
            if (now := time.monotonic()) - looked < 1:
                return
            looked = now
            storage.require_room(self.config.paths.state)
            if not self.queue.is_in(self.job.id, "running"):
                raise CancelledError
            if shows_progress and now - shown > _PROGRESS_SECONDS:
                shown = now
                log.info("working", seconds=round(now - began), output=line)
                self.queue.enter(self.job.id, self.place, f"({now - began:.0f} s: {line[-60:]})")

        return tick

    def survive(self, error: StageError) -> Failure:
        """Record that the last request failed, where that does not end the job."""
        # The files that the command would need go with the candidate.
        failure = replace(error.failure, hint=error.failure.hint.partition(REPRODUCE)[0])
        self.queue.record_failure(self.job.id, self.place, failure, self.log)
        return failure
