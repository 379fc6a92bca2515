"""One version in memory, and the requests that hold it."""

import asyncio
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from onnxd.messages import Manifest
from onnxd.server import metrics
from onnxd.server.batching import Batcher, Call
from onnxd.server.errors import RequestError, from_model
from onnxd.server.loading import takes
from onnxd.server.versions import Version

Result = TypeVar("Result")
# A decoder takes one sequence at a time, so answers share the cores, each with its own cache.
_GENERATIONS_AT_ONCE = 4


class Served:
    manifest: Manifest
    # Once it has ended, `model` is warm, or is None because the version does not load.
    loading: "asyncio.Task[None]"

    def __init__(self, version: Version) -> None:
        self.version, self.batcher = version, Batcher(version.model)
        self.model: Any = None
        # What it counts against the budget.
        self.bytes = 0
        self.last_used = time.monotonic()
        self.holders, self.unheld = 0, asyncio.Event()
        self.unheld.set()
        self._generations = asyncio.Semaphore(_GENERATIONS_AT_ONCE)

    @property
    def name(self) -> str:
        return f"{self.version.model}/{self.version.number}"

    @property
    def serving(self) -> dict[str, Any]:
        return self.manifest.task.serving if self.manifest.task else {}

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep the version in memory."""
        self.holders += 1
        self.unheld.clear()
        try:
            yield
        finally:
            self.holders -= 1
            self.last_used = time.monotonic()
            if not self.holders:
                self.unheld.set()

    def method(self, name: str) -> Any:
        if self.serving.get("method") != name:
            own = self.serving.get("method", "run")
            message = f"{self.name} has {own}(), and this route needs {name}()."
            raise RequestError(400, message, "model")
        return getattr(self.model, name)

    async def answer(self, key: Hashable, call: Call, items: list[Any]) -> Sequence[Any]:
        """Requests are joined only if the job has seen that an answer is the same in any batch."""
        task = self.manifest.task
        is_independent = self.manifest.export.row_size or (task and task.compared_with)
        return await self.batcher.answer(key if is_independent else object(), call, items)

    def require_stoppable(self, method: Any) -> None:
        if not takes(method, "before_token"):
            message = f"{self.name} was built by onnxd 0.2, whose generators cannot be stopped."
            raise RequestError(400, f"{message} Build it again with `onnxd submit`.", "model")

    async def generate(self, work: Callable[[], Result]) -> Result:
        """Run it in a thread. If the caller is cancelled, `work` must stop by itself."""
        await self._generations.acquire()
        # A task of its own holds the version and the turn until the thread has really ended.
        outcome = await asyncio.shield(asyncio.create_task(self._run_generation(work)))
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    async def _run_generation(self, work: Callable[[], Result]) -> Result | Exception:
        def outcome() -> Result | Exception:
            try:
                return work()
            except BaseException as error:
                return from_model(error)

        try:
            with self.held(), metrics.GENERATIONS.labels(self.version.model).track_inprogress():
                return await asyncio.to_thread(outcome)
        finally:
            self._generations.release()
