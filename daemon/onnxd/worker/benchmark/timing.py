"""Time models against a baseline in alternating blocks, so that drift falls on all alike."""

import contextlib
import gc
import itertools
import math
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from statistics import median_low

import numpy as np

from onnxd.messages import Timing
from onnxd.worker.values import Array, Values, shape_label

Call = Callable[[Values], object]
# A speedup, and the low and high ends of its 95% interval.
Interval = tuple[float, float, float]
_ROUNDS_PER_CHECK = 10
# If a machine is too noisy for this many rounds to decide, more would hardly narrow the interval.
_MAX_ROUNDS = 120
# Short, because a shared machine changes its pace several times a second.
_BLOCK_SECONDS = 0.008
# A block's first run is not counted, so with fewer, half of the time would be spent on it.
_MIN_VARIED_RUNS = 3
# Samples differ, and waiting for spinning threads takes about 30 ms a block. So blocks of samples
# are longer, except in a first look at calls that are even.
_VARIED_BLOCK_SECONDS, _MAX_VARIED_RUNS = 0.15, 9
# A speedup whose interval lies above this is far beyond doubt.
_CLEAR_GAIN = 1.5
# Student's t at 97.5%, by degrees of freedom.
_STUDENT_T = {1: 12.71, 2: 4.30, 3: 3.18, 4: 2.78, 5: 2.57, 7: 2.36, 10: 2.23, 15: 2.13, 30: 2.04}


def _time_block(call: Call, inputs: Iterator[Values], seconds: float, min_runs: int) -> list[float]:
    times: list[float] = []
    end = time.perf_counter() + seconds
    for feeds in inputs:
        start = time.perf_counter()
        call(feeds)
        stop = time.perf_counter()
        times.append(stop - start)
        if len(times) >= min_runs and stop >= end:
            break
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


def _student_t(count: int) -> float:
    return _STUDENT_T[max(freedom for freedom in _STUDENT_T if freedom < count)]


def _interval_of_totals(baseline: Array, candidate: Array) -> Interval:
    """The ratio of the total times, and its 95% interval. No slow round is left out."""
    residuals = baseline / baseline.mean() - candidate / candidate.mean()
    margin = _student_t(len(residuals)) * residuals.std(ddof=1) / math.sqrt(len(residuals))
    speedup = float(baseline.sum() / candidate.sum())
    return speedup, speedup * math.exp(-margin), speedup * math.exp(margin)


def _interval(ratios: Array) -> Interval:
    """The trimmed geometric mean of paired ratios, and its 95% interval (Yuen's).

    Trimming drops the pairs in which something else took the machine for a moment.
    """
    logs, cut = np.sort(np.log(ratios)), len(ratios) // 5
    kept = logs[cut : len(logs) - cut]
    spread = logs.clip(kept[0], kept[-1]).var() * len(logs) / (len(kept) * (len(kept) - 1))
    mean, margin = kept.mean(), _student_t(len(kept)) * math.sqrt(spread)
    return math.exp(mean), math.exp(mean - margin), math.exp(mean + margin)


def is_precise(speedup: Interval) -> bool:
    """A gain that is far beyond doubt need not be known as closely."""
    _, low, high = speedup
    return high / low < (1.08 if low > _CLEAR_GAIN else 1.03)


def is_decided(speedup: Interval) -> bool:
    """Enough for a first look: there is plainly no gain, or the gain is roughly known."""
    _, low, high = speedup
    return high < 1.03 or high / low < 1.08


def is_clear(speedup: Interval) -> bool:
    """Enough on samples, where narrowing the interval of a clear gain takes many seconds."""
    return speedup[1] > _CLEAR_GAIN or is_precise(speedup)


def _batch_size(feeds: Values, batch_axes: Mapping[str, int] | None) -> int:
    """Without `batch_axes`, the batch is the first axis of the first input with several axes."""
    if batch_axes is None:
        return next((len(value) for value in feeds.values() if getattr(value, "ndim", 0) > 1), 1)
    for name, axis in batch_axes.items():
        if size := np.shape(feeds[name])[axis : axis + 1]:
            return int(size[0])
    return 1


def _label(samples: Sequence[Values]) -> str:
    """As `shape_label`, with a range for each size that varies: "1x4–52"."""
    pieces = (re.split(r"(\d+)", shape_label(feeds)) for feeds in samples)
    label = ""
    for variants in zip(*pieces, strict=False):
        if len(set(variants)) > 1 and all(map(str.isdecimal, variants)):
            label += f"{min(variants, key=int)}–{max(variants, key=int)}"
        else:
            label += variants[0]
    return label


def measure(
    baseline: Call | None,
    candidates: Sequence[Call],
    feeds: Values | Sequence[Values],
    seconds: float,
    enough: Callable[[Interval], bool] = is_precise,
    min_runs: int = 1,
    min_rounds: int = 5,
    batch_axes: Mapping[str, int] | None = None,
    is_uneven: bool = False,
) -> list[Timing]:
    """Time until every speedup is known well `enough`, or for `seconds`.

    Several `feeds` are run in turn, as a server would get them. Each round gives all calls the same
    ones. With `is_uneven`, a call is slow on some of them by design, and total times are compared.
    """
    samples = [feeds] if isinstance(feeds, dict) else list(feeds)
    varies = len(samples) > 1
    min_runs = max(min_runs, _MIN_VARIED_RUNS) if varies else min_runs
    calls = [*candidates, baseline] if baseline else list(candidates)
    # By call: the seconds of every run, and one figure for each round.
    runs: list[list[float]] = [[] for _ in calls]
    rounds: list[list[float]] = [[] for _ in calls]
    position = 0

    def block(call: Call) -> list[float]:
        inputs = itertools.islice(itertools.cycle(samples), position % len(samples), None)
        times = _time_block(call, inputs, _BLOCK_SECONDS, min_runs)
        return times[1:] or times  # The first run wakes the threads and refills the caches.

    def speedups() -> list[Interval]:
        if not baseline:
            return []
        *others, plain = np.array(rounds)
        if is_uneven and varies:
            return [_interval_of_totals(plain, candidate) for candidate in others]
        return [_interval(plain / candidate) for candidate in others]

    slowest = max(median_low(block(call)) for call in calls)
    if varies and (is_uneven or enough is not is_decided):
        min_runs = max(min_runs, min(int(_VARIED_BLOCK_SECONDS / slowest), _MAX_VARIED_RUNS))
    gc.disable()
    try:
        end, order = time.perf_counter() + seconds, list(range(len(calls)))
        for count in itertools.count(1):
            blocks = {}
            for index in order:
                _let_threads_rest()
                blocks[index] = block(calls[index])
            order.reverse()
            shared = min(map(len, blocks.values()))
            for index, times in blocks.items():
                runs[index] += times[:shared] if varies else times
                rounds[index].append(sum(times[:shared]) if varies else median_low(times))
            position += shared
            if count == _MAX_ROUNDS or (count >= min_rounds and time.perf_counter() > end):
                break
            is_checked = count % _ROUNDS_PER_CHECK == 0
            if is_uneven and varies:  # After each pass over the samples, so that all count alike.
                is_checked = count >= _ROUNDS_PER_CHECK and position % len(samples) < shared
            if is_checked and all(map(enough, speedups())):
                break
    finally:
        gc.enable()

    rows = _batch_size(samples[0], batch_axes)
    pooled_ms = [np.array(times) * 1000 for times in runs]
    intervals = speedups() or [(None, None, None)] * len(candidates)  # type: ignore[list-item]
    return [
        Timing(
            _label(samples),
            rows,
            float(np.median(times_ms)),
            float(np.percentile(times_ms, 95)),
            float(rows * 1000 / times_ms.mean()),
            float(np.median(pooled_ms[-1])) if baseline else None,
            *interval,
        )
        for times_ms, interval in zip(pooled_ms, intervals, strict=False)
    ]
