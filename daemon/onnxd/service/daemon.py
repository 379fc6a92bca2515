"""The loop that runs the jobs, and answers signals."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import threading
import time

import structlog
from sqlalchemy.exc import OperationalError

from onnxd.config import Config, ConfigError, load_config
from onnxd.executors.local import SLOTS, LocalExecutor
from onnxd.executors.slot import recover_slots
from onnxd.messages import WORK
from onnxd.pipeline import storage
from onnxd.pipeline.finished import Finished
from onnxd.pipeline.intake import Intake
from onnxd.pipeline.job import Pipeline, StoppedError
from onnxd.pipeline.retention import prune
from onnxd.service.presence import Presence, only_daemon
from onnxd.service.scanner import Scanner
from onnxd.service.systemd import Notifier, keep_capabilities_from_children
from onnxd.store import database, reading
from onnxd.store.queue import Queue

log = structlog.get_logger()

# The fork server holds more memory than the whole daemon, so it goes soon after the last job.
_LINGER_SECONDS = 2
_PRUNE_SECONDS = 3600
_CLEAR_SECONDS = 60
_STOP_SECONDS = 8


def run(config: Config, once: bool) -> bool:
    """Run until a signal, or with `once` until the inbox is done. Tell whether no job failed."""
    keep_capabilities_from_children()
    with only_daemon(config.paths.state) as presence:
        return _Daemon(config, once, presence).run()


class _Daemon:
    def __init__(self, config: Config, once: bool, presence: Presence) -> None:
        self.once, self.presence, self.systemd = once, presence, Notifier()
        self.stop, self.wake = threading.Event(), threading.Event()
        # Held while a model is timed, and while the inbox is scanned or copied.
        self.quiet = threading.Lock()
        self.signals: list[int] = []
        signal.signal(signal.SIGHUP, lambda number, _: self.signals.append(number))
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._on_stop)
        signal.signal(signal.SIGIO, signal.SIG_IGN)  # See inbox.settle.has_writer.
        # Later, a missing outbox means a disk that is not mounted.
        first = not (config.paths.state / reading.FILE).exists()
        for folder in (config.paths.inbox, *[config.paths.outbox] * first):
            folder.mkdir(parents=True, exist_ok=True)
        self.queue = Queue(database.open_for_writing(config.paths.state))
        self.failed = 0
        self.paused: str | None = None
        self.reloaded: Config | None = None
        self.unsettled = True  # Whether a job may be marked as running.
        self.running, self.shown = "idle", ""
        self.shown_at = self.needed_at = 0.0
        self.pruned_at = self.cleared_at = -math.inf
        self.scanner = Scanner(self._adopt(config), once, self.stop, self.wake)

    def _adopt(self, config: Config) -> Intake:
        self.config, self.executor = config, LocalExecutor(config)
        self.pipeline = Pipeline(config, self.queue, self.executor, self.quiet, self._pulse)
        grace = 0 if self.once else config.inbox.grace_seconds
        return Intake(self.pipeline, grace, self.wake.set)

    def _on_stop(self, number: int, _: object) -> None:
        """A step that cannot be cut short, such as a long copy, is left for the next start."""
        if not {signal.SIGTERM, signal.SIGINT} & set(self.signals):
            signal.signal(signal.SIGALRM, lambda *_: os._exit(int(self.once)))
            signal.alarm(_STOP_SECONDS)
        self.signals.append(number)

    def _pulse(self) -> None:
        """Called wherever the loop waits, so that only a loop that turns feeds the watchdog."""
        if {signal.SIGTERM, signal.SIGINT} & set(self.signals):
            raise StoppedError
        if signal.SIGHUP in self.signals:
            self.signals.remove(signal.SIGHUP)
            self._reload()
        self.systemd.ping()
        if time.monotonic() - self.shown_at > 1:
            self._show()

    def _show(self) -> None:
        self.shown_at = time.monotonic()
        status = f"paused: {self.paused}" if self.paused else self.running
        with contextlib.suppress(OperationalError):
            # An idle loop has just found the queue empty, and should cost next to nothing.
            status = f"{0 if status == 'idle' else self.queue.count_queued()} queued; {status}"
        if status != self.shown:
            self.shown = status
            self.systemd.send(STATUS=status)

    def _reload(self) -> None:
        self.systemd.send(RELOADING=1, MONOTONIC_USEC=time.monotonic_ns() // 1000)
        try:
            config = load_config(self.config.file)
            if config.paths != self.config.paths:
                raise ConfigError("a change to [paths] needs a restart")
            self.reloaded = config
            log.info("reloaded", applies="from the next job")
        except ConfigError as error:
            log.error("not reloaded, so the old settings stay", cause=str(error))
        self.systemd.send(READY=1)

    def run(self) -> bool:
        paths = self.config.paths
        self.scanner.start()
        log.info("watching", inbox=str(paths.inbox), outbox=str(paths.outbox))
        self.systemd.send(READY=1)
        try:
            while self._turn():
                pass
            if self.config.inbox.consume:
                self.scanner.intake.scan()
        except StoppedError:
            self.failed += 1
        finally:
            self.systemd.send(STOPPING=1)
            self.stop.set()
            self.scanner.wake.set()
            self.executor.close()
            self.scanner.join(1)
            database.close(self.queue.engine, paths.state)
        log.info("stopped")
        failed = self.failed or self.pipeline.failed or self.scanner.failed or self.paused
        return not (self.once and failed)

    def _turn(self) -> bool:
        """Run a job, or wait a second. False once there is nothing more to wait for."""
        self._pulse()
        self.wake.clear()
        scanning, worked = self.scanner.is_alive(), False
        try:
            self._take_up_reload()
            if obstacle := storage.obstacle(self.config.paths):
                self._make_room()
            else:
                worked = self._work()
        except StoppedError:
            raise
        except (OSError, OperationalError) as error:
            obstacle = f"cannot write: {getattr(error, 'orig', error)}"
        except Exception as error:
            log.exception("onnxd itself failed")
            obstacle = f"onnxd itself failed: {error}"
        if not worked:
            self._pause(obstacle or self.pipeline.waiting_for_room or self.scanner.intake.obstacle)
            if scanning:
                self.wake.wait(1)  # Also polls, for jobs that another command queues.
        return worked or scanning

    def _make_room(self) -> None:
        """Nothing else would free a disk that our own leftovers have filled."""
        paths = self.config.paths
        if time.monotonic() - self.cleared_at < _CLEAR_SECONDS:
            return
        self.cleared_at = time.monotonic()
        with contextlib.suppress(OSError, OperationalError):
            if storage.free_bytes(paths.state) < storage.RESERVE_BYTES:
                recover_slots(paths.state / SLOTS)
                for work in paths.state.glob(f"jobs/*/{WORK}"):
                    Finished(work.parent).forget(with_work=True)
            prune(self.config, self.queue.engine)

    def _take_up_reload(self) -> None:
        if self.reloaded:
            self.executor.close()
            self.failed += self.pipeline.failed
            self.scanner.intake, self.reloaded = self._adopt(self.reloaded), None
            self.scanner.wake.set()
            self.pruned_at = self.cleared_at = -math.inf

    def _work(self) -> bool:
        if self.unsettled:
            recover_slots(self.config.paths.state / SLOTS)
            self.pipeline.recover()
        self.unsettled = True
        if job := self.pipeline.claim():
            self._pause(None)
            self.running = f"running job {job.id}, {job.drop.model}"
            self._show()
            try:
                self.pipeline.run(job)
            finally:
                self.running = "idle"
            prune(self.config, self.queue.engine, job.drop.model)
            if self.config.inbox.consume:
                self.scanner.wake.set()
        self.unsettled = False
        if job or self.scanner.intake.settling:
            self.executor.warm()
            self.needed_at = time.monotonic()
        elif time.monotonic() - self.needed_at > _LINGER_SECONDS:
            self.executor.close()
        if time.monotonic() - self.pruned_at > _PRUNE_SECONDS:
            self.pruned_at = time.monotonic()
            prune(self.config, self.queue.engine)
        return job is not None

    def _pause(self, reason: str | None) -> None:
        if reason == self.paused:
            return
        self.paused = reason
        self.presence.tell(reason)
        self._show()
        log.warning("paused", reason=reason) if reason else log.info("resumed")
