"""The versions in memory: loaded at first use, swapped as `latest` moves, and kept to a budget."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import structlog

from onnxd.config.schema import Serve
from onnxd.outbox.manifest import read_manifest
from onnxd.server import loading, metrics
from onnxd.server.errors import RequestError
from onnxd.server.served import Served
from onnxd.server.versions import Version, find_version, is_removed, split_name

log = structlog.get_logger()
_POLL_SECONDS = 0.2
# A version that did not load is tried again after this long.
_RETRY_SECONDS = 30


class Pool:
    """Only the event loop's thread may call it."""

    def __init__(self, outbox: Path, limits: Serve) -> None:
        self.outbox, self.limits = outbox, limits
        self._budget = limits.memory_gb * 1e9 if limits.memory_gb else loading.default_budget()
        # Those that take new requests, whether they are loaded or still loading.
        self._open: dict[Version, Served] = {}
        # Those that take no more, each with the task that frees it after its last request.
        self._retiring: dict[Served, asyncio.Task[None]] = {}
        # By model: the version that answers for `latest`, and the swap that is under way.
        self._latest: dict[str, Served] = {}
        self._swaps: dict[str, asyncio.Task[None]] = {}
        self._retry_at: dict[Version, float] = {}
        self._requests: Counter[str] = Counter()
        self._one_load = asyncio.Lock()
        metrics.MEMORY.set_function(lambda: sum(served.bytes for served in self._in_memory()))

    def _version_of(self, name: str) -> Version:
        """The version that would answer now."""
        model, number = split_name(name)
        if number is None and model in self._latest:
            return self._latest[model].version
        return find_version(self.outbox, model, number)

    def answering_for(self, latest: Version) -> Version:
        """An earlier version answers until `latest` has loaded."""
        served = self._latest.get(latest.model)
        return served.version if served else latest

    def _may_load(self, version: Version) -> bool:
        return self._retry_at.get(version, 0) <= time.monotonic()

    @asynccontextmanager
    async def use(self, name: str) -> AsyncIterator[Served]:
        version = self._version_of(name)
        if self._requests[version.model] >= self.limits.queue:
            message = f"{version.model} has {self.limits.queue} requests already (serve.queue)."
            raise RequestError(429, message, code="rate_limit_exceeded")
        served = self._start_loading(version)
        if split_name(name)[1] is None and version.model not in self._latest:
            self._latest[version.model] = served
        self._requests[version.model] += 1
        try:
            with served.held(), metrics.IN_FLIGHT.labels(version.model).track_inprogress():
                await asyncio.shield(served.loading)
                if served.model is None:
                    raise _does_not_load(version)
                yield served
        finally:
            self._requests[version.model] -= 1

    def _start_loading(self, version: Version, replacing: Served | None = None) -> Served:
        if version not in self._open:
            if not self._may_load(version):
                raise _does_not_load(version)
            served = self._open[version] = Served(version)
            served.loading = asyncio.create_task(self._load(served, replacing))
        return self._open[version]

    async def _load(self, served: Served, replacing: Served | None) -> None:
        version = served.version
        names = {"model": version.model, "version": version.number}
        try:
            async with self._one_load:
                start = time.monotonic()
                served.manifest = manifest = await asyncio.to_thread(read_manifest, version.folder)
                needed = loading.estimate_bytes(version, manifest, manifest.preference[0])
                await self._make_room(needed, replacing)
                model = await asyncio.to_thread(loading.load_warm, version, manifest)
                served.bytes = loading.estimate_bytes(version, manifest, model.provider)
                served.model = model
        except (Exception, SystemExit) as error:
            log.error("not loaded", **names, cause=f"{type(error).__name__}: {error}"[:500])
            metrics.LOAD_FAILURES.labels(version.model).inc()
            self._retry_at[version] = time.monotonic() + _RETRY_SECONDS
            self._retire(served)
        else:
            self._retry_at.pop(version, None)
            seconds = round(time.monotonic() - start, 2)
            log.info("loaded", **names, artifact=model.provider, seconds=seconds)
        with suppress(RequestError):
            self._report(find_version(self.outbox, version.model))

    def _in_memory(self) -> list[Served]:
        return [served for served in [*self._open.values(), *self._retiring] if served.bytes]

    async def _make_room(self, needed: int, replacing: Served | None) -> None:
        """The version that is being replaced does not count, since it must answer until then."""
        if needed > self._budget:
            raise MemoryError(
                f"it needs {needed / 1e9:.2f} GB, and serve.memory_gb is {self._budget / 1e9:.2f}"
            )
        while True:
            others = [served for served in self._in_memory() if served is not replacing]
            if needed + sum(served.bytes for served in others) <= self._budget:
                return
            # Idle versions go first: those that are leaving anyway, and then the longest unused.
            leaving = min(
                others,
                key=lambda other: (other.holders > 0, other not in self._retiring, other.last_used),
            )
            self._retire(leaving)
            await self._retiring[leaving]

    def _retire(self, served: Served) -> None:
        """Requests that have begun on it finish on it."""
        if self._open.get(served.version) is not served:
            return
        del self._open[served.version]
        if self._latest.get(served.version.model) is served:
            del self._latest[served.version.model]
            metrics.VERSION.remove(served.version.model)
        self._retiring[served] = asyncio.create_task(self._free(served))

    async def _free(self, served: Served) -> None:
        while served.holders:
            await served.unheld.wait()
        await served.batcher.finish()
        # In a thread, since closing a session takes time.
        await asyncio.to_thread(setattr, served, "model", None)
        await asyncio.to_thread(loading.release_memory)
        del self._retiring[served]
        if served.bytes:
            log.info("unloaded", model=served.version.model, version=served.version.number)

    def _report(self, latest: Version) -> None:
        served = self._latest.get(latest.model)
        if served and served.model is not None:
            metrics.VERSION.labels(latest.model).set(served.version.number)
        metrics.BEHIND.labels(latest.model).set(latest in self._retry_at)

    async def follow_latest(self) -> None:
        """Runs for as long as the server does."""
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            # In a thread, since the outbox may be on a network's disk.
            named = await asyncio.to_thread(self._read_links, {v.model for v in self._open})
            for model, latest in named.items():
                self._follow(model, latest)

    def _read_links(self, models: set[str]) -> dict[str, Version | None]:
        """What `latest` names, or None for a model that was removed from the outbox."""
        named: dict[str, Version | None] = {}
        for model in models:
            try:
                named[model] = find_version(self.outbox, model)
            except RequestError:
                if is_removed(self.outbox, model):
                    named[model] = None
                else:
                    metrics.BEHIND.labels(model).set(1)
        return named

    def _follow(self, model: str, latest: Version | None) -> None:
        old = self._latest.get(model)
        if model in self._swaps or not old or old.model is None:
            return
        if latest is None:
            self._retire(old)
            return
        self._report(latest)
        if latest != old.version and self._may_load(latest):
            self._swaps[model] = asyncio.create_task(self._swap(old, latest))

    async def _swap(self, old: Served, latest: Version) -> None:
        try:
            new = self._start_loading(latest, replacing=old)
            with new.held():
                await new.loading
                try:
                    is_still_named = find_version(self.outbox, latest.model) == latest
                except RequestError:
                    is_still_named = False
            if not is_still_named:  # It was rolled back while it loaded, and must never answer.
                self._retire(new)
            elif self._open.get(latest) is new:
                self._latest[latest.model] = new
                self._retire(old)
                self._report(latest)
                log.info(
                    "swapped", model=latest.model, version=latest.number, was=old.version.number
                )
        finally:
            del self._swaps[latest.model]


def _does_not_load(version: Version) -> RequestError:
    message = f"{version.model}/{version.number} does not load. The server's log says why."
    return RequestError(503, message, "model", "model_not_loaded")
