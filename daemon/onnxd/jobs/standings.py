"""Compare the providers' winners with each other, where they ran on the same hardware."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from onnxd import messages as m
from onnxd.catalog.providers import runs_on_cpu
from onnxd.config import Options
from onnxd.config.effort import EFFORTS
from onnxd.executors.stages import Stages
from onnxd.jobs.phases import Optimized
from onnxd.search.target import Leader
from onnxd.store.progress import Place

# Winners that are timed together are all in memory at once.
_MAX_RACED_BYTES = 2e9
# A race times them for this share of the time that a winner's proof has.
_RACE_TIME_SHARE = 1 / 3
# A later winner that takes longer than this many times the first stays behind it without a race.
_MAX_LAG_TO_RACE = 2
# On single rows, a lead under this factor comes and goes with the machine's load.
_CLOSE_RACE = 1.1


def leader(winners: Sequence[Optimized], facts: m.ProviderFacts) -> Leader | None:
    """The fastest of the winners that ran on the hardware that `facts` describe."""
    rivals = [
        _as_leader(winner, winner.p50_ms)
        for winner in winners
        if winner.p50_ms and winner.facts.hardware["name"] == facts.hardware["name"]
    ]
    return min(rivals, key=lambda rival: rival.p50_ms, default=None)


def _as_leader(winner: Optimized, p50_ms: float) -> Leader:
    artifact = winner.artifacts[winner.provider]
    has_float32_branch = any(step.settings.get("keeps_float32") for step in artifact.recipe)
    return Leader(winner.provider, p50_ms, has_float32_branch, artifact.session.piece > 0)


def race(
    stages: Stages, options: Options, exported: m.Exported, winners: Sequence[Optimized]
) -> Iterator[Optimized]:
    """Time together the winners that can share a process. Yield them with corrected `p50_ms`.

    Each winner's own timing is from another moment, when the machine may have been busier.
    """
    by_environment = defaultdict(list)
    for winner in winners:
        if runs_on_cpu(winner.artifacts[winner.provider].session):
            by_environment[stages.config.providers[winner.provider].python].append(winner)
    seconds = EFFORTS[options.effort].prove * _RACE_TIME_SHARE
    for first, *later in by_environment.values():
        max_ms = (first.p50_ms or 0) * _MAX_LAG_TO_RACE
        others = [other for other in later if (other.p50_ms or 0) <= max_ms]
        if not others or exported.size_bytes * (len(others) + 1) > _MAX_RACED_BYTES:
            continue
        costs = [_recheck_cost(winner) for winner in (first, *others)]
        challengers = tuple(_runnable(other, exported) for other in others)
        request = m.Benchmark(
            challengers,
            _runnable(first, exported),
            seconds,
            "final",
            min_runs=2,
            is_uneven=max(costs) > 1,
        )
        try:
            speeds = _speeds(stages, first, request, costs, has_batches=exported.judge_samples > 0)
        except m.StageError as error:
            stages.record_failure(error)
            continue
        for other, speed in zip(others, speeds, strict=True):
            yield _placed(other, first, speed)


def _is_winning(row: m.Result) -> bool:
    return row.status == "published" and bool(row.is_opt)


def _recheck_cost(winner: Optimized) -> float:
    """Its mean time over its median, since a row that runs again adds the baseline's time."""
    row = next(filter(_is_winning, winner.results))
    share = sum(found.value or 0 for found in row.metrics if found.metric == "recheck_share")
    return 1 + share * (row.baseline_p50_ms or 0) / (row.p50_ms or 1)


def _speeds(
    stages: Stages, first: Optimized, request: m.Benchmark, costs: list[float], has_batches: bool
) -> list[float]:
    """Each challenger's speed over `first`, or 0. In a close race, batches count for half.

    A race is too short to show how often rows run again. So each winner's median is multiplied by
    its entry in `costs`, which begins with that of `first`.
    """

    def timed(request: m.Benchmark) -> list[float]:
        timings = stages.run(Place("benchmark", first.provider), request).timings
        if request.is_uneven:
            return [
                (timing.baseline_p50_ms or 0) * costs[0] / (timing.p50_ms * cost)
                for timing, cost in zip(timings, costs[1:], strict=True)
            ]
        return [timing.speedup or 0 for timing in timings]

    speeds = timed(request)
    if has_batches and any(1 / _CLOSE_RACE < speed < _CLOSE_RACE for speed in speeds):
        in_batches = timed(replace(request, in_batches=True, min_rounds=3))
        return [math.sqrt(alone * more) for alone, more in zip(speeds, in_batches, strict=True)]
    return speeds


def _runnable(winner: Optimized, exported: m.Exported) -> m.Runnable:
    session = replace(winner.artifacts[winner.provider].session, libraries=exported.libraries)
    bundle = replace(exported.bundle, folder=f"{m.VERSION}/{winner.provider}")
    return m.Runnable(bundle, session)


def _placed(winner: Optimized, first: Optimized, speedup: float) -> Optimized:
    """`winner`, with its latency rescaled by its speed relative to `first`.

    It ranks ahead of `first` only if it is faster by more than the noise of a timing.
    """
    if not speedup or not first.p50_ms:
        return winner
    speed = speedup if speedup > m.NOISE else min(speedup, 1)
    note = f"; {speedup:.2f}× the speed of the winner on {first.provider}"
    results = tuple(
        replace(row, reason=f"{row.reason}{note}") if _is_winning(row) else row
        for row in winner.results
    )
    return replace(winner, p50_ms=first.p50_ms / speed, results=results)
