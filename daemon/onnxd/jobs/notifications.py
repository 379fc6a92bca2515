"""Announce ended jobs: update the index, Triton and the metrics, and run the hook."""

import contextlib
import sqlite3
from collections.abc import Callable, Iterator
from typing import Any

import structlog

from onnxd.config import Config
from onnxd.jobs.lifecycle import StoppedError, as_failure
from onnxd.messages import Failure
from onnxd.outbox import hook, index, triton
from onnxd.outbox.publish import ModelFolder
from onnxd.store import overview, reading, reports
from onnxd.store.progress import Place
from onnxd.store.queue import Queue
from onnxd.versions import staleness

log = structlog.get_logger()


class Notifications:
    """No notification can fail a job or hold up the queue. `problems` has the last failures."""

    def __init__(self, config: Config, queue: Queue, heartbeat: Callable[[], object] = int) -> None:
        self._config, self._queue, self._heartbeat = config, queue, heartbeat
        self.problems: list[Failure] = []

    def _reading(self) -> contextlib.closing[sqlite3.Connection]:
        return contextlib.closing(reading.open_for_reading(self._config.paths.state))

    @contextlib.contextmanager
    def _recording_failures(self, stage: str, job_id: int | None = None) -> Iterator[None]:
        try:
            yield
        except (StoppedError, sqlite3.OperationalError):
            raise
        except Exception as error:
            failure = as_failure(error, "Check that folder's permissions, and its disk.")
            log.error("not updated", job=job_id, stage=stage, cause=failure.message)
            self.problems = [*self.problems[-9:], failure]
            if job_id:
                self._queue.progress.record_failure(job_id, Place(stage), failure, None)

    def catch_up(self) -> None:
        """Update the index and Triton, which may have missed changes while the daemon was away."""
        self.write_index()
        if not self._config.triton.repository:
            return
        with self._reading() as db:
            models = [job["model"] for job in reports.latest(db)]
        for model in models:
            self._serve(model)

    def send_pending(self) -> None:
        """Announce each ended job, then mark it. A crash may repeat a hook, but cannot lose one."""
        if ended := self._queue.unannounced():
            self.write_index()
        for job_id in ended:
            self.send(job_id)
            self._queue.mark_announced(job_id)

    def send(self, job_id: int, name: str | None = None) -> None:
        with self._reading() as db:
            event = overview.event(db, job_id)
        event["event"] = name or event["event"]
        if event["is_latest"]:
            self._serve(event["model"], job_id)
        if self._config.hook.command:
            with self._recording_failures("hook", job_id):
                hook.run_hook(self._config, event, self._heartbeat)

    def _serve(self, model: str, job_id: int | None = None) -> None:
        if repository := self._config.triton.repository:
            outbox = ModelFolder(self._config.paths.outbox, model)
            with self._recording_failures("triton", job_id):
                triton.update(
                    repository,
                    outbox,
                    self._config.triton.provider,
                    self._config.triton.onnxruntime,
                    self._heartbeat,
                )

    def write_index(self) -> None:
        with self._recording_failures("index"), self._reading() as db:
            index.write_index(self._config.paths.outbox, overview.page(db, index.MAX_TRENDS))

    def write_metrics(self, paused: str | None) -> None:
        if not (path := self._config.metrics.file):
            return
        from onnxd.outbox.prometheus import write_metrics

        with self._recording_failures("metrics"), self._reading() as db:
            offered = staleness.recorded(self._config) or {}
            state: dict[str, Any] = {
                "paused": paused,
                "counts": reports.counts(db),
                "best": overview.best(db),
                "regressions": reports.regressions(db),
                "stale": staleness.stale(reports.latest(db), offered),
            }
            write_metrics(path, state)
