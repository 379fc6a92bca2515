"""A job on the fleet: each provider on a worker that offers it, and the export on the first."""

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
from onnxd.store.queue import Place

log = structlog.get_logger()

MAX_LOSSES = 5
# Finalizing writes run.py anew, and from then on the export is no longer whole.
_RESUMABLE_WITH = (f"{VERSION}/run.py", *phases.EXPORT_FILES)
_TICK_SECONDS = 0.25
# By then the link knows who has gone.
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
        # Jobs, each with a provider that no worker offers now, or only busy ones do.
        self.unserved: set[tuple[int, str]] = set()
        self.queued: set[tuple[int, str]] = set()

    def stalled(self) -> set[int]:
        """The jobs that must not keep out others, which a worker could take."""
        marks = self.unserved | self.queued if self.link.has_idle_worker() else self.unserved.copy()
        return {job_id for job_id, _ in marks}

    def offered(self, heartbeat: Callable[[], None]) -> Offered:
        config, members = self.config, sorted(self.link.members.values(), key=lambda m: m.name)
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
        self._over, self._exporting = threading.Event(), threading.Lock()
        self._export_order = self._order("", None)
        self._export = self._stages.cache.recall(self._export_order, Ended, _RESUMABLE_WITH)

    def run(self) -> None:
        stages, builder = self._stages, self._builder
        if self._export and self._export.prepared:
            log.info("resumed", stage="export")
            builder.adopt(self._export.prepared)
        with ThreadPoolExecutor(len(builder.wanted)) as pool:
            pending = {
                pool.submit(contextvars.copy_context().run, self._provider, name): name
                for name in builder.wanted
            }
            try:
                while pending:
                    if not stages.queue.is_in(stages.job.id, "running"):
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
                self._over.set()

    def _heartbeat(self) -> None:
        self._stages.heartbeat()
        if self._over.is_set():
            raise CancelledError

    def _order(self, name: str, assignment: phases.Assignment | None) -> Order:
        config, options = self._config, self._builder.options.model_dump(mode="json")
        own = (config.offered_as(name), config.providers[name].options) if assignment else ("", {})
        job = replace(self._stages.job, interruptions=0)
        return Order(job, options, config.security.code, *own, assignment)

    def _say(self, name: str | None, why: str) -> None:
        self._stages.queue.enter(self._stages.job.id, Place("waiting", name), f"({why})", True)

    def _provider(self, name: str) -> phases.Optimized | _Skipped:
        # A worker that fails quickly is always the idle one, which Dask would pick again.
        losses, failed = 0, set[str]()
        while not (absence := self._await_offer(name)):
            lease, others = None, self._link.offers(self._resources[name]) - failed
            try:
                with self._lease(name, others if failed else set()) as (lease, must_export):
                    self._await_worker(lease, name)
                    if must_export:
                        self._prepare(lease, name)
                    outcome = self._optimize(lease, name)
                failed.add(lease.name)
                if not isinstance(outcome, _Skipped) or not others - failed:
                    return outcome
            except LostError as error:
                log.warning("lost, so it starts over", provider=name, cause=str(error))
                time.sleep(_SETTLE_SECONDS)
                # Only a worker's own end counts, as the job may be what brings it about.
                if lease and lease.is_connected and (lease.name or lease.is_broken):
                    losses, failed = losses + 1, failed | {lease.name}
                if losses == MAX_LOSSES:
                    self._stages.place = Place("fleet", name)
                    message = f"Its work was lost {losses} times. The last time, {error}."
                    hint = (
                        "Look in that worker's journal, and check its versions of Python and Dask."
                    )
                    raise StageError("worker-lost", message, hint) from error
        return _Skipped(absence)

    def _await_worker(self, lease: Lease, name: str) -> None:
        if not lease.began.wait(_TICK_SECONDS):
            self._say(name, "for a free worker")
            with _marked(self._dispatcher.queued, (self._stages.job.id, name)):
                while not lease.began.wait(_TICK_SECONDS):
                    lease.check()

    def _await_offer(self, name: str) -> Failure | None:
        """Wait until some worker offers the provider, or say why that is given up."""
        link, patience = self._link, self._config.fleet.wait_seconds
        began, said_at, mark = time.monotonic(), -math.inf, (self._stages.job.id, name)
        with _marked(self._dispatcher.unserved, mark):
            while not link.offers(self._resources[name]):
                self._heartbeat()
                now = time.monotonic()
                if link.obstacle and now - began > patience:
                    raise StoppedError  # It goes back into the queue, which is paused.
                left = self._absent_since(name, began) + patience - now
                absence = self._absence(name)
                if left <= 0 and not link.obstacle:
                    hint = "Start `onnxd worker` where it works; `onnxd doctor` lists the fleet."
                    return Failure("no-worker", absence, hint)
                if now - said_at > 2:
                    if said_at < began:
                        log.info("waiting", provider=name, reason=link.obstacle or absence)
                    said_at = now
                    why = link.obstacle or f"{absence}; it gives up after {patience:g} s"
                    self._say(name if link.members else None, why)
                time.sleep(_TICK_SECONDS)
        return None

    def _absent_since(self, name: str, began: float) -> float:
        """A job that can go on without the provider waits only for one that may be restarting."""
        link, config = self._link, self._config
        if config.providers[name].required or not any(map(link.offers, self._resources.values())):
            return max(began, link.connected_at)
        chosen = "providers" in config.model_fields_set or self._builder.options.providers
        seen = link.offered_at.get(self._resources[name], -math.inf)
        return max(seen, link.connected_at) if chosen else seen

    def _absence(self, name: str) -> str:
        own = self._config.providers[name].worker_class
        refused = "".join(f", and {m.refusal}" for m in self._link.members.values() if m.refusal)
        if not self._link.members:
            return "no worker has joined the fleet"
        who = f"no worker of class {own}" if own else "no worker"
        return f"{who} offers {self._config.offered_as(name)}{refused}"

    @contextlib.contextmanager
    def _lease(self, name: str, among: set[str]) -> Iterator[tuple[Lease, bool]]:
        """Until the export is done, only the provider that does it holds a worker."""
        while not self._exporting.acquire(timeout=_TICK_SECONDS):
            self._heartbeat()
        if not (must_export := self._export is None):
            self._exporting.release()
        try:
            with self._link.lease(
                self._resources[name], self._stages.job.id, self._heartbeat, among
            ) as lease:
                yield lease, must_export
        except LostError:  # Any other error ends the job, and the other providers' wait with it.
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
        digests = {n: blob.digest for n, blob in export.files.items() if n.startswith(f"{WORK}/")}
        for library in export.prepared.exported.libraries:
            digests[library] = stages.job.files[library.removeprefix(f"{SNAPSHOT}/")]
        inputs |= {file: (stages.folder / file, digest) for file, digest in digests.items()}
        takes = (f"{VERSION}/{name}/", f"{VERSION}/variants/{name}/")
        for own in takes:
            shutil.rmtree(stages.folder / own, ignore_errors=True)
        ended = RemoteCall(stages, lease, name).run(self._order(name, assignment), inputs, takes)
        if ended.unavailable:
            return _Skipped(ended.unavailable, lease.name)
        assert ended.optimized
        for artifact, entry in ended.optimized.artifacts.items():
            if entry.session.cache_option:  # Only files cross, and it may hold none.
                (stages.folder / VERSION / artifact / "cache").mkdir(exist_ok=True)
        return ended.optimized
