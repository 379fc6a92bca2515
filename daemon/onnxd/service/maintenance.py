"""What the daemon does between jobs: prune, notice upgrades, and send notifications."""

import contextlib
import math
import sqlite3
import time
from collections import defaultdict
from collections.abc import Collection

from sqlalchemy.exc import OperationalError

from onnxd.executors.local import SANDBOXES
from onnxd.executors.mounts import recover_mounts
from onnxd.executors.stage_cache import StageCache
from onnxd.jobs.lifecycle import Lifecycle
from onnxd.jobs.notifications import Notifications
from onnxd.messages import WORK
from onnxd.store import disk
from onnxd.store.queue import Job
from onnxd.versions import staleness
from onnxd.versions.retention import prune

_INTERVAL_SECONDS = {"catch up": math.inf, "prune": 3600, "clear": 60, "survey": 60, "measure": 15}


class Maintenance:
    def __init__(self, lifecycle: Lifecycle) -> None:
        self._lifecycle, self._config, self._queue = lifecycle, lifecycle.config, lifecycle.queue
        self._notifications = Notifications(self._config, self._queue, lifecycle.heartbeat)
        self._due_at: dict[str, float] = defaultdict(float)

    def _is_due(self, duty: str) -> bool:
        """Return whether the duty is due, and if so schedule its next run."""
        now = time.monotonic()
        if now < self._due_at[duty]:
            return False
        self._due_at[duty] = now + _INTERVAL_SECONDS[duty]
        return True

    def before_jobs(self) -> None:
        pruned = False
        if self._is_due("prune"):
            pruned = bool(prune(self._config, self._queue.engine))
        if self._is_due("catch up"):
            self._notifications.catch_up()
        elif pruned:
            self._notifications.write_index()
        if self._lifecycle.ended.is_set():
            self._lifecycle.ended.clear()
            try:
                self._notifications.send_pending()
            except BaseException:
                self._lifecycle.ended.set()
                raise
            self._due_at["measure"] = 0
        fleet = self._config.fleet.scheduler
        if self._is_due("survey") and (fleet or staleness.recorded(self._config) is None):
            self._survey()

    def after_job(self, job: Job) -> None:
        prune(self._config, self._queue.engine, job.drop.model)
        self._survey()

    def _survey(self) -> None:
        if self._queue.latest.exists():
            staleness.record(
                self._config, self._lifecycle.dispatcher.offered(self._lifecycle.heartbeat)
            )

    def measure(self, paused: str | None, at_once: bool = False) -> None:
        if self._is_due("measure") or at_once:
            # After a database error, the age of the metrics file shows that something is wrong.
            with contextlib.suppress(sqlite3.Error):
                self._notifications.write_metrics(paused)

    def make_room(self, active: Collection[int]) -> None:
        """Delete idle jobs' work files, and prune. Nothing else frees a disk that they fill."""
        paths = self._config.paths
        if not self._is_due("clear"):
            return
        with contextlib.suppress(OSError, OperationalError):
            if disk.free_bytes(paths.state) < disk.RESERVE_BYTES:
                recover_mounts(paths.state / SANDBOXES)
                for work in paths.state.glob(f"jobs/*/{WORK}"):
                    if work.parent not in map(paths.job, active):
                        StageCache(work.parent).forget(with_work=True)
            prune(self._config, self._queue.engine)
