"""What the daemon does between jobs: prune, notice upgrades, and keep the outlets up to date."""

from __future__ import annotations

import contextlib
import math
import sqlite3
import time
from collections import defaultdict
from collections.abc import Collection

from sqlalchemy.exc import OperationalError

from onnxd.executors.local import SLOTS
from onnxd.executors.slot import recover_slots
from onnxd.messages import WORK
from onnxd.pipeline import staleness, storage
from onnxd.pipeline.finished import Finished
from onnxd.pipeline.job import Pipeline
from onnxd.pipeline.outlets import Outlets
from onnxd.pipeline.retention import prune
from onnxd.store.queue import Job

_SECONDS = {"catch up": math.inf, "prune": 3600, "clear": 60, "survey": 60, "measure": 15}


class Chores:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, self._config, self._queue = pipeline, pipeline.config, pipeline.queue
        self._outlets = Outlets(self._config, self._queue, pipeline.pulse)
        self._due: dict[str, float] = defaultdict(float)

    def _is_due(self, chore: str) -> bool:
        if due := time.monotonic() >= self._due[chore]:
            self._due[chore] = time.monotonic() + _SECONDS[chore]
        return due

    def before_jobs(self) -> None:
        pruned = self._is_due("prune") and prune(self._config, self._queue.engine)
        if self._is_due("catch up"):
            self._outlets.catch_up()
        elif pruned:
            self._outlets.write_index()
        if self._pipeline.ended.is_set():
            self._pipeline.ended.clear()
            try:
                self._outlets.tell_news()
            except BaseException:
                self._pipeline.ended.set()
                raise
            self._due["measure"] = 0
        fleet = self._config.fleet.scheduler
        if self._is_due("survey") and (fleet or staleness.recorded(self._config) is None):
            self._survey()

    def after_job(self, job: Job) -> None:
        prune(self._config, self._queue.engine, job.drop.model)
        self._survey()

    def _survey(self) -> None:
        if self._queue.has_published():
            staleness.record(self._config, self._pipeline.crew.offered(self._pipeline.pulse))

    def measure(self, paused: str | None, at_once: bool = False) -> None:
        if self._is_due("measure") or at_once:
            with contextlib.suppress(sqlite3.Error):  # The file's age then tells of the fault.
                self._outlets.write_metrics(paused)

    def make_room(self, active: Collection[int]) -> None:
        """Nothing else would free a disk that our own leftovers have filled."""
        paths = self._config.paths
        if not self._is_due("clear"):
            return
        with contextlib.suppress(OSError, OperationalError):
            if storage.free_bytes(paths.state) < storage.RESERVE_BYTES:
                recover_slots(paths.state / SLOTS)
                for work in paths.state.glob(f"jobs/*/{WORK}"):
                    if work.parent not in map(paths.job, active):
                        Finished(work.parent).forget(with_work=True)
            prune(self._config, self._queue.engine)
