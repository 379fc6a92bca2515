"""The thread that scans the inbox."""

import threading
import time

import structlog

from onnxd.inbox.settle import on_network
from onnxd.inbox.watch import Watcher
from onnxd.jobs.intake import Intake

log = structlog.get_logger()

_MIN_SCAN_INTERVAL_SECONDS = 0.25
# Another machine's writes send no event.
_NETWORK_POLL_SECONDS = 5


class Scanner(threading.Thread):
    def __init__(
        self, intake: Intake, once: bool, stop: threading.Event, wake_jobs: threading.Event
    ) -> None:
        # A daemon thread, so that copying a large drop cannot delay a stop.
        super().__init__(name="scanner", daemon=True)
        self.intake, self.wake = intake, threading.Event()
        self._once, self._stopping, self._wake_jobs = once, stop, wake_jobs
        self.failed = False

    def run(self) -> None:
        inbox = self.intake.config.paths.inbox
        watcher = Watcher(inbox, self.wake)
        while not self._stopping.is_set():
            self.wake.clear()
            cpu_at_start = time.thread_time()
            intake = self.intake
            self.failed = False
            try:
                if not self._once:
                    watcher.ensure()
                # Scan even during a timing, since a trainer may soon delete its checkpoint.
                intake.scan()
            except Exception:
                log.exception("the scan failed")
                self.failed = True
            if self._once and (self.failed or intake.obstacle or not intake.waiting):
                break
            if intake.settling:
                self._wake_jobs.set()
            # A busy or very large inbox must not keep a core scanning.
            cpu_seconds = time.thread_time() - cpu_at_start
            self._stopping.wait(max(_MIN_SCAN_INTERVAL_SECONDS, 3 * cpu_seconds))
            seconds = intake.config.inbox.scan_seconds
            if self.failed or on_network(inbox):
                seconds = min(seconds, _NETWORK_POLL_SECONDS)
            if not intake.settling:
                self.wake.wait(1 if intake.waiting else seconds)
        self._wake_jobs.set()
