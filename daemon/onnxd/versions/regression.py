"""Compare a winner with the previous version's, and tell a real loss from chance."""

from __future__ import annotations

import math
from dataclasses import dataclass

from onnxd import messages as m
from onnxd.config.effort import Effort
from onnxd.executors.stages import Stages
from onnxd.store.queue import Place
from onnxd.store.tables import Change

# How often two equally accurate versions may be taken for a loss.
_FALSE_ALARMS = 0.01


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


def compare(
    stages: Stages, provider: str, new: m.Runnable, previous: Previous, effort: Effort
) -> Change:
    if previous.artifact.session.cache_option:  # Only files were copied, and it may hold none.
        (stages.folder / previous.artifact.graph).with_name("cache").mkdir(
            parents=True, exist_ok=True
        )
    request = m.Versus(new, previous.artifact, effort.prove / 2, effort.versus)
    try:
        found = stages.run(Place("compare", provider), request, m.Compared)
    except m.StageError as error:
        found = m.Compared(obstacle=stages.record_failure(error).message)
    timing, quality, old = found.timing, found.quality, f"version {previous.version}"
    if not timing or not timing.speedup or not timing.speedup_high:
        return Change(provider, previous.version, f"not compared with {old}: {found.obstacle}")
    facts = [f"{timing.speedup:.2f}× the speed of {old}"]
    slower, worse = facts * (timing.speedup_high < m.SLOWER), []
    if quality and quality.accuracy is not None and quality.source_accuracy is not None:
        accuracy = f"accuracy {quality.accuracy:.1%} against {quality.source_accuracy:.1%}"
        facts.append(f"{accuracy} on {quality.samples} samples")
        if is_loss(found.lost, found.won):
            worse = [f"{accuracy} in {old}"]
        elif previous.is_degraded and not is_loss(found.won, found.lost):
            worse = [f"{accuracy} in {old}, which had already lost accuracy"]
    else:
        why = found.obstacle or "that needs samples with labels"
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
        samples=quality.samples if quality else None,
        agreement=quality.agreement if quality else None,
        cosine=quality.cosine if quality else None,
        accuracy=quality.accuracy if quality else None,
        previous_accuracy=quality.source_accuracy if quality else None,
    )
