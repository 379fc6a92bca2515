"""The loop that runs the jobs, and answers signals."""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Sequence

import structlog
from sqlalchemy.exc import OperationalError

from onnxd.config import Config, ConfigError, load_config
from onnxd.executors.local import SANDBOXES
from onnxd.executors.mounts import recover_mounts
from onnxd.jobs.intake import Intake
from onnxd.jobs.lifecycle import Lifecycle, StoppedError
from onnxd.service.maintenance import Maintenance
from onnxd.service.pidfile import PidFile, only_daemon
from onnxd.service.runners import make_runner
from onnxd.service.scanner import Scanner
from onnxd.service.systemd import Notifier, keep_capabilities_from_children
from onnxd.store import database, disk, expiry
from onnxd.store.queue import Queue

log = structlog.get_logger()

_MAX_STOP_SECONDS = 8
_STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT}


def run(config: Config, once: bool, only: Sequence[int] = ()) -> bool:
    """Run until a signal, or with `once` until the inbox is done. Tell whether no job failed.

    With `only`, run just the jobs with those numbers, and do not look at the inbox.
    """
    keep_capabilities_from_children()
    with only_daemon(config.paths.state, visiting=bool(only)) as pidfile:
        return _Daemon(config, once or bool(only), only, pidfile).run()


class _Daemon:
    def __init__(self, config: Config, once: bool, only: Sequence[int], pidfile: PidFile) -> None:
        self.only = only
        self.once, self.pidfile, self.systemd = once, pidfile, Notifier()
        self.stop, self.wake = threading.Event(), threading.Event()
        self.signals: list[int] = []
        signal.signal(signal.SIGHUP, lambda number, _: self.signals.append(number))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGHUP})
        for number in _STOP_SIGNALS:
            signal.signal(number, self._on_stop)
        signal.signal(signal.SIGIO, signal.SIG_IGN)  # See inbox.settle.has_writer.
        disk.make_folders(config.paths)
        self.queue = Queue(database.open_for_writing(config.paths.state))
        expiry.follow_outbox(self.queue.engine, config.paths.outbox)
        self.failed = 0
        self.paused: str | None = None
        self.reloaded: Config | None = None
        self.needs_recovery = True  # A dead daemon's job may still be marked as running.
        self.shown_status, self.shown_at = "", 0.0
        self.runner = make_runner(config, self.wake.set)
        self.lifecycle = Lifecycle(config, self.queue, self.runner.dispatcher, self._heartbeat)
        self.scanner = Scanner(self._adopt(config), once, self.stop, self.wake)

    def _adopt(self, config: Config) -> Intake:
        self.config, self.maintenance = config, Maintenance(self.lifecycle)
        grace = 0 if self.once else config.inbox.grace_seconds
        return Intake(self.lifecycle, grace, self.wake.set)

    def _on_stop(self, number: int, _: object) -> None:
        """Request a stop, and force an exit after `_MAX_STOP_SECONDS`.

        A step that cannot be interrupted, such as a long copy, is then redone at the next start.
        """
        if not self._got_stop_signal():
            signal.signal(signal.SIGALRM, lambda *_: os._exit(int(self.once)))
            signal.alarm(_MAX_STOP_SECONDS)
        self.signals.append(number)

    def _got_stop_signal(self) -> bool:
        return not _STOP_SIGNALS.isdisjoint(self.signals)

    def _heartbeat(self) -> None:
        """Called wherever the loop waits, so that a stuck loop stops feeding the watchdog."""
        if self._got_stop_signal() or self.stop.is_set():
            raise StoppedError
        if threading.current_thread() is not threading.main_thread():
            return
        if signal.SIGHUP in self.signals:
            self.signals.remove(signal.SIGHUP)
            self._reload()
        self.systemd.ping()
        if time.monotonic() - self.shown_at > 1:
            self._show_status()
            self.maintenance.measure(self.paused)

    def _show_status(self) -> None:
        self.shown_at = time.monotonic()
        jobs = "; ".join(f"job {job.id}, {job.drop.model}" for job in self.runner.active.values())
        if self.paused:
            status = f"paused: {self.paused}"
        elif jobs:
            status = f"running {jobs}"
        else:
            status = "idle"
        with contextlib.suppress(OperationalError):
            # An idle loop has just found the queue empty, and should cost next to nothing.
            queued = 0 if status == "idle" else self.queue.count_queued()
            status = f"{queued} queued; {status}"
        if status != self.shown_status:
            self.shown_status = status
            self.systemd.send(STATUS=status)

    def _reload(self) -> None:
        self.systemd.send(RELOADING=1, MONOTONIC_USEC=time.monotonic_ns() // 1000)
        try:
            config = load_config(self.config.file)
            if config.paths != self.config.paths:
                raise ConfigError("a change to [paths] needs a restart")
            self.reloaded = config
            self.pidfile.record_reload(None)
            log.info("reloaded", applies="from the next job")
        except ConfigError as error:
            self.pidfile.record_reload(str(error))
            log.error("not reloaded, so the old settings stay", cause=str(error))
        self.systemd.send(READY=1)

    def run(self) -> bool:
        paths = self.config.paths
        if not self.only:
            self.scanner.start()
        log.info("watching", inbox=str(paths.inbox), outbox=str(paths.outbox))
        self.systemd.send(READY=1)
        try:
            while self._step():
                pass
            if self.config.inbox.consume and not self.only:
                self.scanner.intake.scan()
        except StoppedError:
            self.failed += 1
        finally:
            self.systemd.send(STOPPING=1)
            self.stop.set()
            self.scanner.wake.set()
            self.runner.close()
            if self.scanner.is_alive():
                self.scanner.join(1)
            self.maintenance.measure(self.paused, at_once=True)
            database.close(self.queue.engine, paths.state)
        log.info("stopped")
        if self.only and self.paused:  # `submit --wait` shows the last line.
            print(self.paused, file=sys.stderr)
        failed = self.failed or self.lifecycle.failed or self.scanner.failed or self.paused
        return not (self.once and failed)

    def _step(self) -> bool:
        """Run a job, or wait a second. False once there is nothing more to wait for."""
        self._heartbeat()
        self.wake.clear()
        scanning, worked = self.scanner.is_alive(), False
        try:
            self._apply_reload()
            if obstacle := disk.obstacle(self.config.paths):
                self.needs_recovery = True
                list(self.runner.reap())
                self.maintenance.make_room(self.runner.active)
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
            obstacle = obstacle or self.runner.obstacle() or self.lifecycle.waiting_for_room
            if self.reloaded and self.runner.active:
                obstacle = obstacle or "the change to [fleet] waits for the running jobs"
            self._pause(obstacle or self.scanner.intake.obstacle)
            if scanning or self.runner.active:
                self.wake.wait(1)  # Also polls, for jobs that another command queues.
        return worked or scanning or bool(self.runner.active)

    def _apply_reload(self) -> None:
        if not (config := self.reloaded):
            return
        if not self.runner.try_adopt(config):
            if self.runner.active:
                return
            try:
                old, self.runner = self.runner, make_runner(config, self.wake.set)
            except ConfigError as error:
                log.error("not reloaded, so the old settings stay", cause=str(error))
                self.reloaded = None
                return
            old.close()
        self.lifecycle.config, self.lifecycle.dispatcher = config, self.runner.dispatcher
        self.scanner.intake, self.reloaded = self._adopt(config), None
        self.scanner.wake.set()

    def _work(self) -> bool:
        runner, job = self.runner, None
        if self.needs_recovery:
            recover_mounts(self.config.paths.state / SANDBOXES)
            self.lifecycle.recover(runner.active)
            self.needs_recovery = False
        self.maintenance.before_jobs()
        self.needs_recovery = True
        if runner.has_room() and not self.reloaded:
            busy = [active.drop.model for active in runner.active.values()]
            job = self.lifecycle.claim(self.only, busy)
        if job:
            self._pause(None)
            self.shown_at = 0
            runner.start(job, self.lifecycle.run)
        ended = list(runner.reap())
        self.needs_recovery = False
        for ended_job in ended:
            self.maintenance.after_job(ended_job)
            if self.config.inbox.consume:
                self.scanner.wake.set()
        runner.keep_warm(bool(ended or self.scanner.intake.settling))
        return bool(job or ended)

    def _pause(self, reason: str | None) -> None:
        if reason == self.paused:
            return
        self.paused = reason
        self.pidfile.record_pause(reason)
        self.maintenance.measure(reason, at_once=True)
        self._show_status()
        if reason:
            log.warning("paused", reason=reason)
        else:
            log.info("resumed")
