"""The daemon: one lock, a thread that scans the inbox, and a loop that runs the jobs."""

from __future__ import annotations

import fcntl
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import structlog

from onnxd.config import Config
from onnxd.executors.local import LocalExecutor
from onnxd.inbox.watch import Watcher
from onnxd.pipeline.intake import Intake
from onnxd.pipeline.job import Pipeline
from onnxd.store.database import open_for_writing
from onnxd.store.queue import Queue

log = structlog.get_logger()

_SETTLING_POLL = 0.25
# The fork server holds more memory than the whole daemon, so it goes soon after the last job.
_LINGER_SECONDS = 2


class AlreadyRunningError(Exception):
    pass


def configure_logs() -> None:
    """Readable on a terminal, and JSON anywhere else."""
    terminal = sys.stderr.isatty()
    processors: list[Any] = [
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper("%H:%M:%S" if terminal else "iso", utc=not terminal),
        structlog.processors.format_exc_info,
        structlog.dev.ConsoleRenderer(pad_event_to=10, sort_keys=False)
        if terminal
        else structlog.processors.JSONRenderer(ensure_ascii=False),
    ]
    structlog.configure(
        processors,
        wrapper_class=structlog.make_filtering_bound_logger(logging.INFO),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
    )


@contextmanager
def _only_daemon(state: Path) -> Iterator[None]:
    state.mkdir(parents=True, exist_ok=True)
    with (state / "daemon.lock").open("a+") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.seek(0)
            raise AlreadyRunningError(
                f"onnxd is already running on {state}, as process {lock.read()}."
            ) from None
        lock.truncate(0)
        print(os.getpid(), end="", file=lock, flush=True)
        yield


def run(config: Config, once: bool) -> bool:
    """Run until a signal, or with `once` until the inbox is done. Tell whether no job failed."""
    with _only_daemon(config.paths.state):
        return _Daemon(config, once).run()


class _Daemon:
    def __init__(self, config: Config, once: bool) -> None:
        self.config, self.once = config, once
        self.stop, self.wake_scan, self.wake_jobs = (threading.Event() for _ in range(3))
        # Held while a model is timed, and while the inbox is scanned or copied.
        self.quiet = threading.Lock()
        self.executor = LocalExecutor(self.stop)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: self.stop.set())
        signal.signal(signal.SIGIO, signal.SIG_IGN)  # See inbox.settle.has_writer.
        for folder in (config.paths.inbox, config.paths.outbox):
            folder.mkdir(parents=True, exist_ok=True)
        if once:
            self.executor.warm()
        self.queue = Queue(open_for_writing(config.paths.state))
        self.pipeline = Pipeline(config, self.queue, self.executor, self.quiet)
        grace = 0 if once else config.inbox.grace_seconds
        self.intake = Intake(self.pipeline, grace, self.wake_jobs.set)

    def run(self) -> bool:
        self.pipeline.recover()
        paths = self.config.paths
        log.info("watching", inbox=str(paths.inbox), outbox=str(paths.outbox))
        # A daemon thread, so that copying a large drop cannot delay a stop.
        scanner = threading.Thread(target=self._scan, name="scanner", daemon=True)
        scanner.start()
        last_needed = time.monotonic()
        try:
            while not self.stop.is_set():
                self.wake_jobs.clear()
                scanning = scanner.is_alive()
                if job := self.queue.claim():
                    self.pipeline.run(job)
                elif not scanning:
                    break
                else:
                    self.wake_jobs.wait(1)  # Also polls, for jobs that `retry` queues.
                if job or self.intake.settling:
                    self.executor.warm()
                    last_needed = time.monotonic()
                elif time.monotonic() - last_needed > _LINGER_SECONDS:
                    self.executor.close()
        finally:
            self.executor.close()
            self.queue.engine.dispose()
        log.info("stopped")
        return not (self.once and (self.pipeline.failed or self.stop.is_set()))

    def _scan(self) -> None:
        watcher = Watcher(self.config.paths.inbox, self.wake_scan)
        while not self.stop.is_set():
            self.wake_scan.clear()
            spent, failed = time.thread_time(), False
            try:
                if not self.once:
                    watcher.ensure()
                with self.quiet:
                    self.intake.scan()
            except Exception:
                log.exception("the scan failed")
                failed = True
            if self.once and (failed or not self.intake.waiting):
                self.pipeline.failed += failed
                break
            if self.intake.settling:
                self.wake_jobs.set()
            # A busy or very large inbox must not keep a core scanning.
            self.stop.wait(max(_SETTLING_POLL, 3 * (time.thread_time() - spent)))
            if not self.intake.settling:
                self.wake_scan.wait(1 if self.intake.waiting else self.config.inbox.scan_seconds)
        self.wake_jobs.set()
