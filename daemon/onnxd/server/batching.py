"""Run together the requests that wait together for one version."""

import asyncio
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from onnxd.server import metrics
from onnxd.server.errors import from_model

# No further request joins a batch that would then have more items than this.
_MAX_ITEMS = 256

# From a list of items to a list of their answers.
Call = Callable[[list[Any]], Sequence[Any]]


@dataclass(eq=False)
class _Waiting:
    key: Hashable
    call: Call
    items: list[Any]
    answers: "asyncio.Future[Sequence[Any]]"


def _outcomes(batch: list[_Waiting]) -> list[Sequence[Any] | Exception]:
    """Each request's answers or error. After an error, each half of the batch runs by itself."""
    items = [item for request in batch for item in request.items]
    try:
        answers = batch[0].call(items)
        if len(answers) != len(items):
            raise ValueError(f"The model gives {len(answers)} answers for {len(items)} items.")
    except BaseException as error:
        if len(batch) == 1:
            return [from_model(error)]
    else:
        remaining = iter(answers)
        return [[next(remaining) for _ in request.items] for request in batch]
    middle = len(batch) // 2
    return _outcomes(batch[:middle]) + _outcomes(batch[middle:])


class Batcher:
    """One batch runs at a time. The next is whatever has arrived meanwhile, so none waits idly."""

    def __init__(self, model_name: str) -> None:
        self._sizes = metrics.BATCH_REQUESTS.labels(model_name)
        self._waiting: list[_Waiting] = []
        self._runner: asyncio.Task[None] | None = None

    async def answer(self, key: Hashable, call: Call, items: list[Any]) -> Sequence[Any]:
        """Requests with equal keys must have calls that do the same."""
        request = _Waiting(key, call, items, asyncio.get_running_loop().create_future())
        self._waiting.append(request)
        if not self._runner:
            self._runner = asyncio.create_task(self._run_all())
        try:
            return await request.answers
        finally:
            if request in self._waiting:  # Its client has left.
                self._waiting.remove(request)

    async def finish(self) -> None:
        """Wait for the batch that is running, if there is one."""
        if self._runner:
            await self._runner

    def _take_batch(self) -> list[_Waiting]:
        oldest, *others = self._waiting
        batch, count, self._waiting = [oldest], len(oldest.items), []
        for request in others:
            if request.key == oldest.key and count + len(request.items) <= _MAX_ITEMS:
                batch.append(request)
                count += len(request.items)
            else:
                self._waiting.append(request)
        return batch

    async def _run_all(self) -> None:
        try:
            while self._waiting:
                batch = self._take_batch()
                self._sizes.observe(len(batch))
                outcomes = await asyncio.to_thread(_outcomes, batch)
                for request, outcome in zip(batch, outcomes, strict=True):
                    if request.answers.cancelled():
                        continue
                    if isinstance(outcome, Exception):
                        request.answers.set_exception(outcome)
                    else:
                        request.answers.set_result(outcome)
        finally:
            self._runner = None
