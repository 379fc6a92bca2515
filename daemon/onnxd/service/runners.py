"""How the daemon runs its jobs: here and one at a time, or side by side on a fleet."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from onnxd.config import Config, require_fleet
from onnxd.executors.local import LocalExecutor
from onnxd.jobs.dispatch import Dispatcher, LocalDispatcher
from onnxd.store.queue import Job

# The fork server uses more memory than the whole daemon, so it is stopped soon after the last job.
_MAX_IDLE_SERVER_SECONDS = 2
# With two, one job's transfers and publication overlap with the next job's work.
_JOBS_PER_WORKER = 2
_MAX_ACTIVE_JOBS = 256


class _Serial:
    def __init__(self, config: Config) -> None:
        self._executor, self._needed_at = LocalExecutor(config), 0.0
        self.dispatcher: Dispatcher = LocalDispatcher(config, self._executor)
        self.active: dict[int, Job] = {}
        self._ended: list[Job] = []

    def obstacle(self) -> str | None:
        """Why no job could run now."""
        return None

    def try_adopt(self, config: Config) -> bool:
        """Apply new settings in place. False means that they need a new runner."""
        return False

    def has_room(self) -> bool:
        return True

    def start(self, job: Job, run: Callable[[Job], None]) -> None:
        self.active = {job.id: job}
        try:
            run(job)
        finally:
            self.active = {}
        self._ended.append(job)

    def reap(self) -> Iterator[Job]:
        while self._ended:
            yield self._ended.pop()

    def keep_warm(self, more_jobs_expected: bool) -> None:
        if more_jobs_expected:
            self._executor.warm()
            self._needed_at = time.monotonic()
        elif time.monotonic() - self._needed_at > _MAX_IDLE_SERVER_SECONDS:
            self._executor.close()

    def close(self) -> None:
        self._executor.close()


class _Parallel:
    def __init__(self, config: Config, wake: Callable[[], None]) -> None:
        require_fleet()
        from onnxd.fleet.dispatch import FleetDispatcher
        from onnxd.fleet.link import Link

        self._link, self._wake = Link(config.fleet), wake
        self._dispatcher = FleetDispatcher(config, self._link)
        self.dispatcher: Dispatcher = self._dispatcher
        self.active: dict[int, Job] = {}
        self._threads = ThreadPoolExecutor(_MAX_ACTIVE_JOBS, "job")
        self._futures: dict[int, Future[None]] = {}

    def obstacle(self) -> str | None:
        return self._link.obstacle

    def try_adopt(self, config: Config) -> bool:
        if config.fleet != self._dispatcher.config.fleet:
            return False
        self._dispatcher.config = config
        return True

    def has_room(self) -> bool:
        workers = sum(not member.refusal for member in self._link.members.values())
        served = len(self.active.keys() - self._dispatcher.stalled())
        fits = served < max(_JOBS_PER_WORKER * workers, 1) and len(self.active) < _MAX_ACTIVE_JOBS
        return fits and not self._link.obstacle

    def start(self, job: Job, run: Callable[[Job], None]) -> None:
        self.active[job.id], self._futures[job.id] = job, self._threads.submit(run, job)
        self._futures[job.id].add_done_callback(lambda _: self._wake())

    def reap(self) -> Iterator[Job]:
        """Yield the jobs that have ended since the last call, and re-raise their errors."""
        for job_id in [job_id for job_id, future in self._futures.items() if future.done()]:
            job = self.active.pop(job_id)
            self._futures.pop(job_id).result()
            yield job

    def keep_warm(self, more_jobs_expected: bool) -> None:
        """The workers keep their own fork servers."""

    def close(self) -> None:
        self._threads.shutdown()
        self._link.close()


def make_runner(config: Config, wake: Callable[[], None]) -> _Serial | _Parallel:
    return _Parallel(config, wake) if config.fleet.scheduler else _Serial(config)
