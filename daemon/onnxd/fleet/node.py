"""A worker's side of a lease: take a job's files, carry out orders, and hand back the work."""

import contextlib
import queue
import shutil
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import structlog

from onnxd.config import Config, Options
from onnxd.executors import Executor, Invocation, sandbox
from onnxd.executors.local import SANDBOXES, LocalExecutor
from onnxd.executors.machine_lock import between_timings
from onnxd.executors.mounts import recover_mounts
from onnxd.executors.providers import Providers
from onnxd.executors.stages import CancelledError, Stages
from onnxd.fleet import files
from onnxd.fleet.protocol import EXPORTED, Ended, Entered, Event, Failed, Order, Timed
from onnxd.jobs import phases
from onnxd.messages import SNAPSHOT, VERSION, WORK, Failure, Outcome, Request, StageError, wire
from onnxd.store import disk
from onnxd.store.progress import Place

log = structlog.get_logger()

_POLL_SECONDS = 0.02
_MAX_EVENT_WAIT_SECONDS = 5
# The daemon may not override these options: the sandbox and the providers that this worker offers
# were set up for the devices in its own configuration.
_DEVICE_OPTIONS = ("device_type", "device_id")


class Node:
    def __init__(self, config: Config, name: str, hidden: Sequence[Path]) -> None:
        self.config, self.name = config, name
        recover_mounts(config.paths.state / SANDBOXES)
        shutil.rmtree(config.paths.state / "jobs", ignore_errors=True)
        self.executor = LocalExecutor(config, hidden=hidden)
        self.providers = Providers(config, self.executor)
        self.cache = files.Cache(config.paths.state / "cache", config.fleet.cache_gb * 1e9)
        self.leases: dict[str, Lease] = {}
        # After the scheduler restarts, a new lease may begin before the previous lease has ended.
        self.busy = threading.Lock()

    def has_room(self) -> bool:
        """Whether the disk has room. An idle worker first empties its cache if the disk is full."""
        if not self.leases and disk.free_bytes(self.config.paths.state) < disk.RESERVE_BYTES:
            self.cache.trim(0)
        return disk.free_bytes(self.config.paths.state) >= disk.RESERVE_BYTES

    def serve(
        self, key: str, job_id: int, is_active: Callable[[], bool], announce: Callable[[], None]
    ) -> None:
        with self.busy, structlog.contextvars.bound_contextvars(job=job_id):
            self.leases[key] = lease = Lease(self, self.config.paths.job(job_id), is_active)
            try:
                announce()
                lease.serve()
            finally:
                del self.leases[key]
                lease.close()
                structlog.contextvars.clear_contextvars()


def _failed(place: Place, failure: Failure, log: Path | None) -> Failed:
    return Failed(place, failure, log.name if log else None)


class _EventQueue:
    """Stands in for the daemon's `Progress`, and buffers events until the daemon polls for them."""

    def __init__(self, is_active: Callable[[], bool]) -> None:
        self._is_active = is_active
        self.pending: queue.Queue[Event] = queue.Queue()

    def enter(self, job_id: int, place: Place, progress: str = "", waiting: bool = False) -> bool:
        self.pending.put(Entered(place, progress, waiting))
        return self._is_active()

    def is_in(self, job_id: int, state: str) -> bool:
        return self._is_active()

    def record_stage(self, job_id: int, place: Place, seconds: float, outcome: str) -> None:
        self.pending.put(Timed(place, seconds, outcome))

    def record_failure(self, job_id: int, place: Place, failure: Failure, log: Path | None) -> None:
        self.pending.put(_failed(place, failure, log))


class _ProviderAlias:
    """Runs requests for the daemon's provider, such as "cuda-h100", as the local one, "cuda"."""

    def __init__(self, executor: Executor, provider: str) -> None:
        self._executor, self._provider = executor, provider

    def run(self, request: Request[Outcome], invocation: Invocation) -> Outcome:
        if invocation.provider:
            invocation = replace(invocation, provider=self._provider)
        return self._executor.run(request, invocation)


class Lease:
    """One job's folder and orders, for as long as the job holds this worker.

    The daemon calls `place`, `receive`, `begin`, `events` and `send`, from other threads.
    """

    def __init__(self, node: Node, folder: Path, is_active: Callable[[], bool]) -> None:
        self._node, self._folder, self._is_active = node, folder, is_active
        self._events, self._orders = _EventQueue(is_active), queue.Queue[Order]()
        self._placed: dict[str, str] = {}
        self._made: dict[str, str] = {}
        self._handling = threading.Lock()

    def _heartbeat(self, _: object = None) -> None:
        if not self._is_active():
            raise CancelledError

    @contextlib.contextmanager
    def _moving_files(self) -> Iterator[None]:
        with self._handling, between_timings(self._node.config.lock, self._heartbeat):
            self._heartbeat()
            yield

    def place(self, wanted: dict[str, str]) -> list[str]:
        """Copy files from the cache to the job's folder. Return the names that the cache lacks."""
        with self._moving_files():
            for name, digest in wanted.items():
                self._heartbeat()
                target = files.inside(self._folder, name)
                if self._placed.get(name) != digest and self._node.cache.copy_out(digest, target):
                    self._placed[name] = digest
        return [name for name, digest in wanted.items() if self._placed.get(name) != digest]

    def receive(self, pieces: Sequence[tuple[str, int, bytes]]) -> None:
        with self._moving_files():
            self._node.cache.receive(pieces)

    def send(self, pieces: Sequence[files.Piece]) -> list[bytes]:
        with self._moving_files():
            return [
                files.read_piece(files.inside(self._folder, name), offset, length)
                for name, offset, length in pieces
            ]

    def begin(self, order: str) -> None:
        self._orders.put(wire.loads(order, Order))

    def events(self) -> list[str]:
        """Return the pending events, waiting up to a few seconds for the first.

        The wait keeps the daemon's polls rare, so that they do not disturb a timing.
        """
        events = []
        with contextlib.suppress(queue.Empty):
            events.append(self._events.pending.get(timeout=_MAX_EVENT_WAIT_SECONDS))
            while True:
                events.append(self._events.pending.get_nowait())
        return [wire.dumps(item) for item in events]

    def serve(self) -> None:
        while self._is_active():
            try:
                self._events.pending.put(self._execute(self._orders.get(timeout=_POLL_SECONDS)))
            except queue.Empty:
                continue
            except CancelledError:
                log.info("called off")
            except Exception as error:
                log.exception("the worker itself failed")
                self._events.pending.put(Ended(fault=f"{type(error).__name__}: {error}"))

    def close(self) -> None:
        """Remove the job's folder, but cache its outputs for the next provider or version."""
        with self._handling:
            for name, digest in self._made.items():
                self._node.cache.move_in(digest, self._folder / name)
            shutil.rmtree(self._folder, ignore_errors=True)
            self._node.cache.trim()

    def _execute(self, order: Order) -> Ended:
        node = self._node
        for name in (SNAPSHOT, WORK, "logs", "finished"):
            (self._folder / name).mkdir(parents=True, exist_ok=True)
        disk.require_room(self._folder)
        stages = Stages(order.job, self._settings(order), self._events, self._heartbeat)
        stages.through(_ProviderAlias(node.executor, order.provider))
        stages.host = node.name
        log.info(
            "started", model=order.job.drop.model, part="search" if order.assignment else "export"
        )
        try:
            ended, made = self._run(order, stages)
        except StageError as error:
            failure = replace(error.failure, command="")  # The files to reproduce it are not kept.
            log.error("failed", cause=failure.message)
            ended, made = Ended(failed=_failed(stages.place, failure, stages.log)), []
        logs = {f"logs/{path.name}" for path in self._folder.glob("logs/*")} - self._placed.keys()
        with self._moving_files():
            blobs = {name: files.describe(self._folder / name) for name in [*made, *sorted(logs)]}
        self._placed |= {name: blob.digest for name, blob in blobs.items()}
        self._made |= {name: blobs[name].digest for name in made}
        return replace(ended, files=blobs)

    def _settings(self, order: Order) -> Config:
        """This worker's configuration, with the daemon's name and options for the provider."""
        config, update = self._node.config, dict[str, object]()
        if order.code == "refuse":
            update["security"] = config.security.model_copy(update={"code": "refuse"})
        if order.assignment:
            table = config.providers[order.provider]
            daemon_options = {
                key: value
                for key, value in order.provider_options.items()
                if key not in _DEVICE_OPTIONS
            }
            changes = {
                "name": config.session(order.provider).provider,
                "options": table.options | daemon_options,
            }
            update["providers"] = {order.assignment.provider: table.model_copy(update=changes)}
        return config.model_copy(update=update)

    def _run(self, order: Order, stages: Stages) -> tuple[Ended, list[str]]:
        options, providers = Options.model_validate(order.options), self._node.providers
        providers.notice_upgrade()
        if not (assignment := order.assignment):
            prepared = phases.prepare(stages, options)
            return Ended(prepared=prepared), self._files(*EXPORTED)
        name = assignment.provider
        stages.enter(Place("providers", name))
        if assignment.prepared.exported.libraries and not sandbox.lets_code_run(stages.config):
            message = f"the worker {stages.host} may not run the model's operator library"
            hint = "Check security.code and bubblewrap there, with `onnxd doctor`."
            return Ended(unavailable=Failure("code-refused", message, hint)), []
        facts = providers.check(order.provider, self._heartbeat)
        if isinstance(facts, Failure):
            return Ended(unavailable=facts), []
        optimized = phases.optimize(stages, options, assignment, facts)
        made = self._files(*(f"{VERSION}/{artifact}" for artifact in optimized.artifacts))
        return Ended(optimized=optimized), made

    def _files(self, *names: str) -> list[str]:
        """The files with these names, and all files in the folders with these names."""
        paths = []
        for name in names:
            top = self._folder / name
            paths += [top, *sorted(top.rglob("*"))]
        return [path.relative_to(self._folder).as_posix() for path in paths if path.is_file()]
