"""Time models against a baseline in alternating blocks, so that drift falls on all alike."""

import contextlib
import gc
import itertools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from onnxd.messages import Timing
from onnxd.worker.values import Values, shape_label

Call = Callable[[Values], object]
Interval = tuple[float, float, float]
_ROUNDS_PER_LOOK = 10
# On a machine so restless that these leave it open, more would hardly narrow the interval.
_MAX_ROUNDS = 120
# Short, because a shared machine changes its pace several times a second.
_BLOCK_SECONDS = 0.008
# Student's t at 97.5%, by degrees of freedom.
_T = {1: 12.71, 2: 4.30, 3: 3.18, 4: 2.78, 5: 2.57, 7: 2.36, 10: 2.23, 15: 2.13, 30: 2.04}


def _block(call: Call, feeds: Values, seconds: float, min_runs: int) -> list[float]:
    times: list[float] = []
    end = (start := time.perf_counter()) + seconds
    while len(times) < min_runs or start < end:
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


def _interval(ratios: Sequence[float]) -> Interval:
    """The trimmed geometric mean of paired ratios, and its 95% interval (Yuen's).

    Trimming drops the pairs in which something else took the machine for a moment.
    """
    logs, cut = np.sort(np.log(ratios)), len(ratios) // 5
    kept = logs[cut : len(logs) - cut]
    spread = logs.clip(kept[0], kept[-1]).var() * len(logs) / (len(kept) * (len(kept) - 1))
    t = _T[max(freedom for freedom in _T if freedom < len(kept))]
    mean, margin = kept.mean(), t * math.sqrt(spread)
    return math.exp(mean), math.exp(mean - margin), math.exp(mean + margin)


def is_precise(speedup: Interval) -> bool:
    """A gain that is far beyond doubt need not be known as closely."""
    return speedup[2] / speedup[1] < (1.08 if speedup[1] > 1.5 else 1.03)


def is_decided(speedup: Interval) -> bool:
    """Enough for a first look: it is plainly no gain, or its gain is roughly known."""
    return speedup[2] < 1.03 or speedup[2] / speedup[1] < 1.08


def measure(
    baseline: Call | None,
    candidates: Sequence[Call],
    feeds: Values,
    seconds: float,
    enough: Callable[[Interval], bool] = is_precise,
    min_runs: int = 1,
    min_rounds: int = 5,
    batch_axes: Mapping[str, int] | None = None,
) -> list[Timing]:
    """Time until every speedup is known well `enough`, or for `seconds`."""
    calls = [*candidates, *([baseline] if baseline else [])]
    blocks: list[list[list[float]]] = [[] for _ in calls]

    def speedups() -> list[Interval]:
        typical = np.array([[statistics.median_low(times) for times in own] for own in blocks])
        return [_interval(typical[-1] / own) for own in typical[:-1]] if baseline else []

    for call in calls:
        _block(call, feeds, _BLOCK_SECONDS, min_runs)
    gc.disable()
    try:
        end, order = time.perf_counter() + seconds, list(range(len(calls)))
        for rounds in itertools.count(1):
            for index in order:
                _let_threads_rest()
                times = _block(calls[index], feeds, _BLOCK_SECONDS, min_runs)
                # The first run of a block wakes the threads and refills the caches.
                blocks[index].append(times[1:] or times)
            order.reverse()
            if rounds == _MAX_ROUNDS or (rounds >= min_rounds and time.perf_counter() > end):
                break
            if rounds % _ROUNDS_PER_LOOK == 0 and all(map(enough, speedups())):
                break
    finally:
        gc.enable()

    rows = next((len(value) for value in feeds.values() if getattr(value, "ndim", 0) > 1), 1)
    if batch_axes is not None:
        sizes = (np.shape(feeds[name])[axis : axis + 1] for name, axis in batch_axes.items())
        rows = next((own[0] for own in sizes if own), 1)
    pooled = [np.concatenate(own) * 1000 for own in blocks]
    intervals = speedups() or [(None, None, None)] * len(candidates)  # type: ignore[list-item]
    return [
        Timing(
            shape_label(feeds),
            rows,
            float(np.median(own)),
            float(np.percentile(own, 95)),
            float(rows * 1000 / own.mean()),
            float(np.median(pooled[-1])) if baseline else None,
            *interval,
        )
        for own, interval in zip(pooled, intervals, strict=False)
    ]
