"""Run a job on the fleet: each provider on a worker that offers it. The first worker exports."""

import contextlib
import contextvars
import math
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace

import structlog

from onnxd.config import Config
from onnxd.executors.providers import Offered
from onnxd.executors.stages import CancelledError
from onnxd.fleet.link import Lease, Link, LostError
from onnxd.fleet.protocol import EXPORTED, Ended, Order, wanted_resource
from onnxd.fleet.remote import RemoteCall, RemoteError
from onnxd.jobs import phases
from onnxd.jobs.builder import VersionBuilder
from onnxd.jobs.lifecycle import StoppedError
from onnxd.messages import SNAPSHOT, VERSION, WORK, Failure, StageError
from onnxd.store.progress import Place

log = structlog.get_logger()

MAX_LOST_LEASES = 5
# An export is resumed only while these files are unchanged. Finalizing rewrites run.py.
_RESUMABLE_WITH = (f"{VERSION}/run.py", *phases.EXPORT_FILES)
_TICK_SECONDS = 0.25
# After this long, the link has polled again and knows which workers have left.
_SETTLE_SECONDS = 1.2


@dataclass(frozen=True)
class _Skipped:
    failure: Failure
    host: str = ""


@contextlib.contextmanager
def _marked(marks: set[tuple[int, str]], mark: tuple[int, str]) -> Iterator[None]:
    marks.add(mark)
    try:
        yield
    finally:
        marks.discard(mark)


class FleetDispatcher:
    def __init__(self, config: Config, link: Link) -> None:
        self.config, self.link = config, link
        # Pairs of job and provider, where no worker offers the provider now.
        self.unserved: set[tuple[int, str]] = set()
        # Pairs of job and provider, where every worker that offers the provider is busy.
        self.queued: set[tuple[int, str]] = set()

    def stalled(self) -> set[int]:
        """Waiting jobs that do not count as active, so that they cannot block runnable jobs."""
        marks = self.unserved.copy()
        if self.link.has_idle_worker():
            marks |= self.queued
        return {job_id for job_id, _ in marks}

    def offered(self, heartbeat: Callable[[], None]) -> Offered:
        config = self.config
        members = sorted(self.link.members.values(), key=lambda member: member.name)
        return {
            name: [
                member.providers[config.offered_as(name)]
                for member in members
                if wanted_resource(config, name) in member.resources
            ]
            for name in config.providers
        }

    def run(self, builder: VersionBuilder) -> None:
        builder.stages.enter(Place("fleet"))
        builder.begin("fleet")
        _Job(self, builder).run()


class _Job:
    def __init__(self, dispatcher: FleetDispatcher, builder: VersionBuilder) -> None:
        self._dispatcher, self._link, self._builder = dispatcher, dispatcher.link, builder
        self._stages, self._config = builder.stages, builder.stages.config
        self._resources = {name: wanted_resource(self._config, name) for name in builder.wanted}
        self._finished, self._exporting = threading.Event(), threading.Lock()
        self._export_order = self._order("", None)
        self._export = self._stages.cache.recall(self._export_order, Ended, _RESUMABLE_WITH)

    def run(self) -> None:
        stages, builder = self._stages, self._builder
        if self._export and self._export.prepared:
            log.info("resumed", stage="export")
            builder.adopt(self._export.prepared)
        with ThreadPoolExecutor(len(builder.wanted)) as pool:
            pending = {
                pool.submit(contextvars.copy_context().run, self._run_provider, name): name
                for name in builder.wanted
            }
            try:
                while pending:
                    if not stages.progress.is_in(stages.job.id, "running"):
                        raise CancelledError
                    for done in wait(pending, 1, FIRST_COMPLETED).done:
                        name, outcome = pending.pop(done), done.result()
                        if isinstance(outcome, _Skipped):
                            builder.skip(name, outcome.failure, outcome.host)
                        else:
                            builder.add(outcome)
            except RemoteError as error:
                stages.place, stages.log = error.place, error.log
                raise
            finally:
                self._finished.set()

    def _heartbeat(self) -> None:
        self._stages.heartbeat()
        if self._finished.is_set():
            raise CancelledError

    def _order(self, name: str, assignment: phases.Assignment | None) -> Order:
        config, options = self._config, self._builder.options.model_dump(mode="json")
        provider = config.offered_as(name) if assignment else ""
        provider_options = config.providers[name].options if assignment else {}
        job = replace(self._stages.job, interruptions=0)
        return Order(job, options, config.security.code, provider, provider_options, assignment)

    def _show_waiting(self, name: str | None, why: str) -> None:
        self._stages.progress.enter(self._stages.job.id, Place("waiting", name), f"({why})", True)

    def _run_provider(self, name: str) -> phases.Optimized | _Skipped:
        # A worker that fails quickly is always the idle one, which Dask would pick again.
        losses, failed = 0, set[str]()
        while not (absence := self._await_offer(name)):
            lease = None
            untried = self._link.offers(self._resources[name]) - failed
            try:
                with self._lease(name, untried if failed else set()) as (lease, must_export):
                    self._await_worker(lease, name)
                    if must_export:
                        self._prepare(lease, name)
                    outcome = self._optimize(lease, name)
                failed.add(lease.name)
                if not isinstance(outcome, _Skipped) or not untried - failed:
                    return outcome
            except LostError as error:
                log.warning("lost, so it starts over", provider=name, cause=str(error))
                time.sleep(_SETTLE_SECONDS)
                # Count a lost worker, which this job may have killed, but not a lost scheduler.
                if lease and lease.is_connected and (lease.name or lease.is_broken):
                    losses += 1
                    failed.add(lease.name)
                if losses == MAX_LOST_LEASES:
                    self._stages.place = Place("fleet", name)
                    message = f"Its work was lost {losses} times. The last time, {error}."
                    hint = (
                        "Look in that worker's journal, and check its versions of Python and Dask."
                    )
                    raise StageError("worker-lost", message, hint) from error
        return _Skipped(absence)

    def _await_worker(self, lease: Lease, name: str) -> None:
        if not lease.began.wait(_TICK_SECONDS):
            self._show_waiting(name, "for a free worker")
            with _marked(self._dispatcher.queued, (self._stages.job.id, name)):
                while not lease.began.wait(_TICK_SECONDS):
                    lease.check()

    def _await_offer(self, name: str) -> Failure | None:
        """Wait until some worker offers the provider, or return the reason for giving up."""
        link, max_wait_seconds = self._link, self._config.fleet.wait_seconds
        began, shown_at = time.monotonic(), -math.inf
        with _marked(self._dispatcher.unserved, (self._stages.job.id, name)):
            while not link.offers(self._resources[name]):
                self._heartbeat()
                now = time.monotonic()
                if link.obstacle and now - began > max_wait_seconds:
                    raise StoppedError  # The job goes back into the queue, which is paused.
                seconds_left = self._absent_since(name, began) + max_wait_seconds - now
                absence = self._absence_reason(name)
                if seconds_left <= 0 and not link.obstacle:
                    hint = "Start `onnxd worker` where it works; `onnxd doctor` lists the fleet."
                    return Failure("no-worker", absence, hint)
                if now - shown_at > 2:
                    if shown_at < began:
                        log.info("waiting", provider=name, reason=link.obstacle or absence)
                    shown_at = now
                    why = link.obstacle or f"{absence}; it gives up after {max_wait_seconds:g} s"
                    self._show_waiting(name if link.members else None, why)
                time.sleep(_TICK_SECONDS)
        return None

    def _absent_since(self, name: str, began: float) -> float:
        """The time from which the wait for a provider is counted.

        A job that can go on without the provider waits only for a worker that may be restarting.
        """
        link, config = self._link, self._config
        if config.providers[name].required or not any(map(link.offers, self._resources.values())):
            return max(began, link.connected_at)
        chosen = "providers" in config.model_fields_set or self._builder.options.providers
        seen = link.offered_at.get(self._resources[name], -math.inf)
        return max(seen, link.connected_at) if chosen else seen

    def _absence_reason(self, name: str) -> str:
        worker_class = self._config.providers[name].worker_class
        members = self._link.members.values()
        if not members:
            return "no worker has joined the fleet"
        refused = "".join(f", and {member.refusal}" for member in members if member.refusal)
        who = f"no worker of class {worker_class}" if worker_class else "no worker"
        return f"{who} offers {self._config.offered_as(name)}{refused}"

    @contextlib.contextmanager
    def _lease(self, name: str, among: set[str]) -> Iterator[tuple[Lease, bool]]:
        """Yield a lease, and whether it must do the export.

        Until the export is done, only the exporting provider holds a worker.
        """
        while not self._exporting.acquire(timeout=_TICK_SECONDS):
            self._heartbeat()
        must_export = self._export is None
        if not must_export:
            self._exporting.release()
        try:
            with self._link.lease(
                self._resources[name], self._stages.job.id, self._heartbeat, among
            ) as lease:
                yield lease, must_export
        # Any other error ends the job, which also ends the other providers' wait for this lock.
        except LostError:
            if must_export and self._export is None:
                self._exporting.release()
            raise

    def _prepare(self, lease: Lease, name: str) -> None:
        stages = self._stages
        snapshot = {
            f"{SNAPSHOT}/{path}": (stages.folder / SNAPSHOT / path, digest)
            for path, digest in stages.job.files.items()
        }
        shutil.rmtree(stages.folder / WORK, ignore_errors=True)
        ended = RemoteCall(stages, lease, name).run(self._export_order, snapshot, EXPORTED)
        assert ended.prepared
        self._builder.adopt(ended.prepared)
        stages.cache.remember(self._export_order, ended, _RESUMABLE_WITH)
        self._export = ended
        self._exporting.release()

    def _optimize(self, lease: Lease, name: str) -> phases.Optimized | _Skipped:
        stages, export = self._stages, self._export
        assert export and export.prepared
        assignment, inputs = self._builder.assignment(name)
        digests = {
            file: blob.digest for file, blob in export.files.items() if file.startswith(f"{WORK}/")
        }
        for library in export.prepared.exported.libraries:
            digests[library] = stages.job.files[library.removeprefix(f"{SNAPSHOT}/")]
        inputs |= {file: (stages.folder / file, digest) for file, digest in digests.items()}
        output_folders = (f"{VERSION}/{name}/", f"{VERSION}/variants/{name}/")
        for folder in output_folders:
            shutil.rmtree(stages.folder / folder, ignore_errors=True)
        order = self._order(name, assignment)
        ended = RemoteCall(stages, lease, name).run(order, inputs, output_folders)
        if ended.unavailable:
            return _Skipped(ended.unavailable, lease.name)
        assert ended.optimized
        for artifact, entry in ended.optimized.artifacts.items():
            if entry.session.cache_option:  # An empty cache folder is not transferred.
                (stages.folder / VERSION / artifact / "cache").mkdir(exist_ok=True)
        return ended.optimized
