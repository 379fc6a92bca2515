"""The daemon's connection to the scheduler: who is in the fleet, and leases on them."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import json
import math
import operator
import pkgutil
import threading
import time
import uuid
from collections.abc import Callable, Coroutine, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import structlog
from dask.task_spec import Task
from distributed import Client, Future

from onnxd.config import Fleet
from onnxd.fleet import transport, worker
from onnxd.fleet.protocol import PROTOCOL

T = TypeVar("T")
log = structlog.get_logger()

_POLL_SECONDS = 1
_CONNECT_SECONDS = 3
_ANSWER_SECONDS = 30
_TICK_SECONDS = 0.25


class LostError(Exception):
    """The lease ended before its work did, so the work must be done again."""


@dataclass(frozen=True)
class Member:
    """A worker in the fleet. `refusal`, if set, says why the worker gets no work."""

    name: str
    address: str
    resources: frozenset[str]
    classes: tuple[str, ...] = ()
    providers: dict[str, Any] = field(default_factory=dict)
    refusal: str | None = None


def _lease_key() -> str:
    return f"lease-{uuid.uuid4().hex}"


def _member(address: str, identity: dict[str, Any]) -> Member:
    name, offer = str(identity["name"]), json.loads(identity.get("onnxd", "{}"))
    if offer.get("protocol") == PROTOCOL:
        resources = frozenset(identity["resources"])
        return Member(name, address, resources, tuple(offer["classes"]), offer["providers"])
    why = f"speaks protocol {offer.get('protocol')}, not {PROTOCOL}" if offer else "is not onnxd's"
    return Member(name, address, frozenset(), refusal=f"the worker {name} {why}")


class Link:
    """Runs Dask's client on a separate thread, and reconnects whenever the connection breaks."""

    def __init__(self, fleet: Fleet, logs: bool = True) -> None:
        self._fleet, self._security = fleet, transport.configure(fleet, logs)
        self._topic, self._logs = f"onnxd-{uuid.uuid4().hex}", logs
        self.members: dict[str, Member] = {}
        self.obstacle: str | None = "not connected yet"
        # When the link last connected, last polled the members, and last saw each resource offered.
        self.connected_at = self.polled_at = -math.inf
        self.offered_at: dict[str, float] = {}
        self.client: Client | None = None
        self._leases: dict[str, Lease] = {}
        self._first_attempt_done = threading.Event()
        self._thread = threading.Thread(target=asyncio.run, args=[self._run()], daemon=True)
        self._thread.start()
        self._first_attempt_done.wait()

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join(2)

    async def _run(self) -> None:
        self._loop, self._closing = asyncio.get_running_loop(), asyncio.Event()
        while not self._closing.is_set():
            try:
                async with Client(
                    self._fleet.scheduler,
                    asynchronous=True,
                    security=self._security,
                    set_as_default=False,
                    timeout=_CONNECT_SECONDS,
                ) as client:
                    try:
                        await self._poll_members(client)
                    finally:
                        self._mark_disconnected("the connection broke")
            except Exception as error:
                cause = error.__cause__ or error
                self._mark_disconnected(str(cause).rpartition(": ")[2] or type(cause).__name__)
            await self._await_next_poll()

    def _mark_disconnected(self, cause: str) -> None:
        self.obstacle = f"the scheduler at {self._fleet.scheduler} does not answer ({cause})"
        self.client, self.members = None, {}
        self._first_attempt_done.set()

    async def _await_next_poll(self) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._closing.wait(), _POLL_SECONDS)

    async def _poll_members(self, client: Client) -> None:
        client.subscribe_topic(self._topic, self._on_announcement)
        # A task that never runs, so that the scheduler always has one. Otherwise its memory would
        # grow, since it stores a record each time that it runs out of tasks.
        self._anchor = client.submit(int, key=_lease_key(), resources={"onnxd nowhere": 1})
        stream, self.connected_at = client.scheduler_comm, time.monotonic()
        # If the client reconnects by itself, it has lost its leases and its subscription.
        while client.scheduler_comm is stream and not self._closing.is_set():
            asked = time.monotonic()
            identity = await asyncio.wait_for(client.scheduler.identity(), _ANSWER_SECONDS)
            members = {
                address: _member(address, details)
                for address, details in identity["workers"].items()
            }
            self._log_changes(members)
            offered = {resource for member in members.values() for resource in member.resources}
            self.offered_at |= dict.fromkeys(offered, asked)
            self.members = members
            self.polled_at = asked
            self.client = client
            self.obstacle = None
            self._first_attempt_done.set()
            await self._await_next_poll()

    def _log_changes(self, members: dict[str, Member]) -> None:
        if not self._logs:
            return
        for address, member in (self.members | members).items():
            if address not in members:
                log.warning("a worker has left", worker=member.name)
            elif address not in self.members and member.refusal:
                log.error("a worker is refused", worker=member.name, cause=member.refusal)
            elif address not in self.members:
                log.info(
                    "a worker has joined", worker=member.name, providers=list(member.providers)
                )

    async def _on_announcement(self, event: tuple[float, dict[str, str]]) -> None:
        _, announcement = event
        if lease := self._leases.get(announcement["key"]):
            lease.begin(announcement["address"], announcement["name"])

    def offers(self, resource: str) -> set[str]:
        """The names of the workers that offer `resource`."""
        return {member.name for member in self.members.values() if resource in member.resources}

    def has_idle_worker(self) -> bool:
        busy = {lease.name for lease in self._leases.copy().values()}
        return any(
            not member.refusal and member.name not in busy for member in self.members.values()
        )

    def run(self, work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    @contextlib.contextmanager
    def lease(
        self, resource: str, job_id: int, heartbeat: Callable[[], None], among: set[str]
    ) -> Iterator[Lease]:
        """Yield a lease, which may still be waiting for a free worker. Older jobs go first.

        `among` names the workers to choose from. If empty, any worker with the resource will do.
        """
        if not (client := self.client):
            raise LostError(self.obstacle)
        lease = Lease(self, client, resource, heartbeat, among)

        async def submit() -> None:
            # Refer to `hold` by name, so that the scheduler can unpickle the task without onnxd.
            hold = Task(None, pkgutil.resolve_name, f"{worker.__name__}:hold")
            lease.task = client.submit(
                operator.call,
                hold,
                self._topic,
                job_id,
                key=lease.key,
                resources={resource: 1},
                priority=-job_id,
                workers=among or None,
            )

        def release() -> None:
            if lease.task:
                lease.task.release()

        self._leases[lease.key] = lease
        try:
            lease.result(self.run(submit()))
            yield lease
        finally:
            del self._leases[lease.key]
            # Dask cancels a task once nobody refers to it.
            self._loop.call_soon_threadsafe(release)


class Lease:
    def __init__(
        self,
        link: Link,
        client: Client,
        resource: str,
        heartbeat: Callable[[], None],
        among: set[str],
    ) -> None:
        self._among = among
        self._link, self._client, self._resource, self.heartbeat = link, client, resource, heartbeat
        self.key, self.name = _lease_key(), ""
        self.task: Future | None = None
        self._address, self._began_at, self._moved = "", math.inf, False
        self.began = threading.Event()

    def begin(self, address: str, name: str) -> None:
        if self.began.is_set():  # Dask has lost the first worker, which has our files.
            self._moved = True
            return
        self._address, self.name, self._began_at = address, name, time.monotonic()
        self.began.set()

    @property
    def is_connected(self) -> bool:
        return self._link.client is self._client

    @property
    def is_broken(self) -> bool:
        return self.task is not None and self.task.status == "error"

    def _error(self) -> str:
        async def fetch() -> str:
            assert self.task
            return f"{await self.task.exception()!r:.300}"

        return self._link.run(fetch()).result(_ANSWER_SECONDS)

    def check(self) -> None:
        self.heartbeat()
        link = self._link
        if not self.is_connected:
            raise LostError("the scheduler has gone")
        if self.is_broken:
            raise LostError(f"Dask could not run its task: {self._error()}")
        offering = link.offers(self._resource)
        if self._among:
            offering &= self._among
        if not self.began.is_set() and not offering:
            raise LostError("the last worker for it has left")
        gone = link.polled_at > self._began_at and self._address not in link.members
        if gone or self._moved or (self.task and self.task.done()):
            raise LostError(f"the worker {self.name} has gone")

    def result(self, future: concurrent.futures.Future[T]) -> T:
        try:
            while not concurrent.futures.wait([future], _TICK_SECONDS).done:
                self.check()
        except BaseException:
            future.cancel()
            raise
        try:
            return future.result()
        except Exception as error:
            raise LostError(f"the worker {self.name} failed: {error!r:.300}") from error

    def call(self, method: str, *arguments: Any) -> Any:
        """Call a method of the worker's side of the lease, `node.Lease`."""

        async def run() -> Any:
            results_by_address = await self._client.run(
                worker.call, self.key, method, *arguments, workers=[self._address]
            )
            return results_by_address[self._address]

        self.check()
        return self.result(self._link.run(run()))
