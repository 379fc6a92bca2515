"""Compare a winner with the previous version's, and tell a real loss from chance."""

import math
from dataclasses import dataclass

from onnxd import messages as m
from onnxd.catalog.metrics import METRICS
from onnxd.config.effort import Effort
from onnxd.executors.stages import Stages
from onnxd.messages import Change
from onnxd.store.queue import Place

# How often two equally accurate versions may be taken for a loss.
_FALSE_ALARMS = 0.01
# A new version is a regression once it is surely no faster than this share of the previous one.
_SLOWER = 0.95
_LARGER_ERROR = 1.02
# Without labels the samples show only how alike the two are, which a few tell well enough.
_UNLABELLED = 100


@dataclass(frozen=True)
class Previous:
    """`is_degraded` if it lost accuracy itself, and nobody has accepted that."""

    version: int
    artifact: m.Runnable
    is_degraded: bool


def is_loss(lost: int, won: int) -> bool:
    """An exact sign test, on the samples that only one of the two gets right."""
    chance = sum(math.comb(lost + won, count) for count in range(won + 1)) / 2 ** (lost + won)
    return bool(chance < _FALSE_ALARMS)


def _is_slower(timing: m.Timing) -> bool:
    return (timing.speedup_high or 1) < _SLOWER


def _timed(stages: Stages, place: Place, request: m.Benchmark) -> m.Timing:
    found = stages.run(place, request)
    if found.baseline_error:
        message = f"it does not run on these inputs here: {found.baseline_error}"
        raise m.StageError("incompatible", message, "")
    return found.timings[0]


def _obstacle(stages: Stages, error: m.StageError) -> str:
    """That two versions differ too much to be compared is no failure."""
    if error.failure.kind != "incompatible":
        stages.record_failure(error)
    return error.failure.message


def compare(
    stages: Stages,
    provider: str,
    new: m.Runnable,
    previous: Previous,
    effort: Effort,
    exported: m.Exported,
) -> Change:
    place, old = Place("compare", provider), f"version {previous.version}"
    if previous.artifact.session.cache_option:  # Only files were copied, and it may hold none.
        (stages.folder / previous.artifact.bundle.cache).mkdir(parents=True, exist_ok=True)
    benchmark = m.Benchmark((new,), previous.artifact, effort.prove / 2, min_runs=2)
    try:
        timing = _timed(stages, place, benchmark)
        # Where a session's memory lies can slow it, so a loss has to show in a fresh process too.
        timing = _timed(stages, place, benchmark) if _is_slower(timing) else timing
    except m.StageError as error:
        return Change(
            provider, previous.version, f"not compared with {old}: {_obstacle(stages, error)}"
        )
    found, why = None, "that needs samples with labels"
    request = m.Evaluate(
        new, previous.artifact, seconds=effort.regression, max_unlabelled=_UNLABELLED
    )
    try:
        found = stages.run(place, request) if exported.judge_samples else None
    except m.StageError as error:
        why = _obstacle(stages, error)
    scores = found.columns() if found else {}
    facts = [f"{timing.speedup:.2f}× the speed of {old}"]
    slower, worse = facts * _is_slower(timing), []
    labelled = (own for own in (found.metrics if found else ()) if own.source_value is not None)
    if found and (own := next(labelled, None)):
        metric, after, before = METRICS[own.metric], own.value or 0, own.source_value or 0
        accuracy = f"{metric.words} {after:{metric.format}} against {before:{metric.format}}"
        facts.append(f"{accuracy} on {found.samples} samples")
        # An error that is a hair larger on most samples is sure, and still no loss to anyone.
        matters = metric.higher_is_better or after > before * _LARGER_ERROR
        if matters and is_loss(found.lost, found.won):
            worse = [f"{accuracy} in {old}"]
        elif previous.is_degraded and not is_loss(found.won, found.lost):
            worse = [f"{accuracy} in {old}, which had already lost accuracy"]
    else:
        facts.append(f"accuracy was not compared, as {why}")
    return Change(
        provider,
        previous.version,
        summary="; ".join(facts),
        regression=" and ".join(slower + worse) or None,
        is_slower=len(slower),
        is_less_accurate=len(worse),
        p50_ms=timing.p50_ms,
        previous_p50_ms=timing.baseline_p50_ms,
        speed=timing.speedup,
        speed_low=timing.speedup_low,
        speed_high=timing.speedup_high,
        previous_accuracy=scores.get("source_accuracy"),
        **{key: scores.get(key) for key in ("samples", "agreement", "cosine", "accuracy")},
    )
