"""Time models against a baseline in alternating blocks, so that drift falls on all alike."""

from __future__ import annotations

import contextlib
import gc
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from onnxd.messages import Timing
from onnxd.worker.values import Values, shape_label

Call = Callable[[Values], object]
_FEWEST_ROUNDS = 5
_AIMED_ROUNDS = 20
_ENOUGH_RUNS = 2000
# Student's t at 97.5%, by degrees of freedom.
_T = {1: 12.71, 2: 4.30, 3: 3.18, 4: 2.78, 5: 2.57, 7: 2.36, 10: 2.23, 15: 2.13, 30: 2.04}


def _block(call: Call, feeds: Values, seconds: float) -> list[float]:
    times: list[float] = []
    end = (start := time.perf_counter()) + seconds
    while not times or start < end:
        call(feeds)
        times.append((stop := time.perf_counter()) - start)
        start = stop
    return times


def _let_threads_rest() -> None:
    """A session's threads spin after a run, and would take cores from the next session."""
    end = time.perf_counter() + 0.5
    while time.perf_counter() < end:
        running = 0
        for stat in Path("/proc/self/task").glob("*/stat"):
            with contextlib.suppress(OSError):
                running += stat.read_text().rpartition(") ")[2].startswith("R")
        if running <= 1:
            return
        time.sleep(0.002)


def _interval(ratios: Sequence[float]) -> tuple[float, float, float]:
    """The geometric mean of paired ratios, and its 95% interval."""
    logs = np.log(ratios)
    t = _T[max(freedom for freedom in _T if freedom < len(logs))]
    mean, margin = logs.mean(), t * logs.std(ddof=1) / math.sqrt(len(logs))
    return math.exp(mean), math.exp(mean - margin), math.exp(mean + margin)


def measure(
    baseline: Call | None,
    candidates: Sequence[Call],
    feeds: Values,
    seconds: float,
    stop_when_clear: bool = False,
) -> list[Timing]:
    """With `stop_when_clear`, end early once each candidate is plainly slower or faster."""
    calls = [*candidates, *([baseline] if baseline else [])]
    for call in calls:
        call(feeds)
    # A few thousand runs of a fast model tell as much as more would.
    slowest = max(min(_block(call, feeds, seconds / 100)) for call in calls)
    seconds = min(seconds, max(slowest * _ENOUGH_RUNS * len(calls), seconds / 10))
    block = seconds / _AIMED_ROUNDS / len(calls)
    blocks: list[list[list[float]]] = [[] for _ in calls]

    def speedups() -> list[tuple[float, float, float]]:
        medians = np.array([[np.median(times) for times in own] for own in blocks])
        return [_interval(medians[-1] / own) for own in medians[:-1]] if baseline else []

    gc.disable()
    try:
        end, order = time.perf_counter() + seconds, list(range(len(calls)))
        while len(blocks[0]) < _FEWEST_ROUNDS or time.perf_counter() < end:
            for index in order:
                _let_threads_rest()
                times = _block(calls[index], feeds, block)
                # The first run of a block wakes the threads and refills the caches.
                blocks[index].append(times[1:] or times)
            order.reverse()
            may_stop = stop_when_clear and baseline and len(blocks[0]) >= _FEWEST_ROUNDS
            if may_stop and all(high < 1 or low > 1.15 for _, low, high in speedups()):
                break
    finally:
        gc.enable()

    rows = next((len(value) for value in feeds.values() if getattr(value, "ndim", 0) > 1), 1)
    pooled = [np.concatenate(own) * 1000 for own in blocks]
    intervals = speedups() or [(None, None, None)] * len(candidates)  # type: ignore[list-item]
    return [
        Timing(
            shape_label(feeds),
            float(np.median(own)),
            float(np.percentile(own, 95)),
            float(rows * 1000 / own.mean()),
            float(np.median(pooled[-1])) if baseline else None,
            *interval,
        )
        for own, interval in zip(pooled, intervals, strict=False)
    ]
