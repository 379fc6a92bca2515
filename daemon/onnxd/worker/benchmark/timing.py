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
# A speedup, and the low and high ends of its 95% interval.
Interval = tuple[float, float, float]
_ROUNDS_PER_CHECK = 10
# If a machine is too noisy for this many rounds to decide, more would hardly narrow the interval.
_MAX_ROUNDS = 120
# Short, because a shared machine changes its pace several times a second.
_BLOCK_SECONDS = 0.008
# Student's t at 97.5%, by degrees of freedom.
_STUDENT_T = {1: 12.71, 2: 4.30, 3: 3.18, 4: 2.78, 5: 2.57, 7: 2.36, 10: 2.23, 15: 2.13, 30: 2.04}


def _time_block(call: Call, feeds: Values, seconds: float, min_runs: int) -> list[float]:
    times: list[float] = []
    start = time.perf_counter()
    end = start + seconds
    while len(times) < min_runs or start < end:
        call(feeds)
        stop = time.perf_counter()
        times.append(stop - start)
        start = stop
    return times


def _let_threads_rest() -> None:
    """A session's threads spin after a run, and would take cores from the next session."""
    end = time.perf_counter() + 0.5
    while time.perf_counter() < end:
        running = 0
        for stat in Path("/proc/self/task").glob("*/stat"):
            with contextlib.suppress(OSError):
                state = stat.read_text().rpartition(") ")[2]
                if state.startswith("R"):
                    running += 1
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
    t = _STUDENT_T[max(freedom for freedom in _STUDENT_T if freedom < len(kept))]
    mean, margin = kept.mean(), t * math.sqrt(spread)
    return math.exp(mean), math.exp(mean - margin), math.exp(mean + margin)


def is_precise(speedup: Interval) -> bool:
    """A gain that is far beyond doubt need not be known as closely."""
    _, low, high = speedup
    return high / low < (1.08 if low > 1.5 else 1.03)


def is_decided(speedup: Interval) -> bool:
    """Enough for a first look: there is plainly no gain, or the gain is roughly known."""
    _, low, high = speedup
    return high < 1.03 or high / low < 1.08


def _batch_size(feeds: Values, batch_axes: Mapping[str, int] | None) -> int:
    """Without `batch_axes`, the batch is the first axis of the first input with several axes."""
    if batch_axes is None:
        return next((len(value) for value in feeds.values() if getattr(value, "ndim", 0) > 1), 1)
    for name, axis in batch_axes.items():
        if size := np.shape(feeds[name])[axis : axis + 1]:
            return int(size[0])
    return 1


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
    calls = list(candidates)
    if baseline:
        calls.append(baseline)
    # By call, then by round: the seconds of each run.
    blocks: list[list[list[float]]] = [[] for _ in calls]

    def speedups() -> list[Interval]:
        if not baseline:
            return []
        medians = np.array(
            [list(map(statistics.median_low, call_blocks)) for call_blocks in blocks]
        )
        return [_interval(medians[-1] / candidate) for candidate in medians[:-1]]

    for call in calls:
        _time_block(call, feeds, _BLOCK_SECONDS, min_runs)
    gc.disable()
    try:
        end, order = time.perf_counter() + seconds, list(range(len(calls)))
        for rounds in itertools.count(1):
            for index in order:
                _let_threads_rest()
                times = _time_block(calls[index], feeds, _BLOCK_SECONDS, min_runs)
                # The first run of a block wakes the threads and refills the caches.
                blocks[index].append(times[1:] or times)
            order.reverse()
            if rounds == _MAX_ROUNDS or (rounds >= min_rounds and time.perf_counter() > end):
                break
            if rounds % _ROUNDS_PER_CHECK == 0 and all(map(enough, speedups())):
                break
    finally:
        gc.enable()

    rows = _batch_size(feeds, batch_axes)
    pooled_ms = [np.concatenate(call_blocks) * 1000 for call_blocks in blocks]
    intervals = speedups() or [(None, None, None)] * len(candidates)  # type: ignore[list-item]
    return [
        Timing(
            shape_label(feeds),
            rows,
            float(np.median(times_ms)),
            float(np.percentile(times_ms, 95)),
            float(rows * 1000 / times_ms.mean()),
            float(np.median(pooled_ms[-1])) if baseline else None,
            *interval,
        )
        for times_ms, interval in zip(pooled_ms, intervals, strict=False)
    ]
