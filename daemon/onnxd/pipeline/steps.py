"""Send one job's requests to the executor, and record each as a stage."""

from __future__ import annotations

import contextlib
import itertools
import re
import threading
import time
from dataclasses import asdict
from pathlib import Path
from typing import TypeVar

import structlog

from onnxd.executors import Executor
from onnxd.messages import TIMED, Failure, Request, StageError
from onnxd.store.queue import Job, Place, Queue

T = TypeVar("T")
log = structlog.get_logger()


class Steps:
    def __init__(
        self,
        job: Job,
        folder: Path,
        queue: Queue,
        executor: Executor,
        quiet: threading.Lock,
        seconds: float,
    ) -> None:
        self.job, self.folder, self.queue = job, folder, queue
        self._executor, self._quiet, self._seconds = executor, quiet, seconds
        self._numbers = itertools.count(1)
        self.place = Place("options")
        self.log: Path | None = None

    def enter(self, place: Place) -> None:
        self.place, self.log = place, None
        self.queue.enter(self.job.id, place)
        structlog.contextvars.unbind_contextvars("provider", "variant")
        structlog.contextvars.bind_contextvars(**{k: v for k, v in asdict(place).items() if v})

    def ask(
        self, place: Place, request: Request, outcome: type[T], seconds: float | None = None
    ) -> T:
        self.enter(place)
        label = re.sub(r"[^\w+-]", "_", "-".join(filter(None, asdict(place).values())))
        self.log = self.folder / "logs" / f"{next(self._numbers):02}-{label}.log"
        began = time.monotonic()
        try:
            with self._quiet if isinstance(request, TIMED) else contextlib.nullcontext():
                return self._executor.run(
                    request, outcome, self.folder, self.log, seconds or self._seconds
                )
        finally:
            self.queue.record_stage(self.job.id, place, time.monotonic() - began)

    def survive(self, error: StageError) -> Failure:
        """Record that the last request failed, where that does not end the job."""
        self.queue.record_failure(self.job.id, self.place, error.failure, self.log)
        return error.failure
