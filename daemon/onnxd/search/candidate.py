"""A candidate: a plan and what became of it. And the list of one provider's candidates."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import geometric_mean
from typing import Any, Self

from onnxd import messages as m
from onnxd.catalog.metrics import METRICS
from onnxd.search.plan import Plan

# A first, rough timing may be off by this factor.
ROUGH_TIMING_NOISE = 1.1


@dataclass(eq=False)
class Candidate:
    plan: Plan
    folder: str
    status: m.Status = "skipped"
    reason: str = ""
    # What its recipes reported.
    facts: dict[str, Any] = field(default_factory=dict)
    # The saved candidate, in `folder`, once it has had its trial.
    model: m.Runnable | None = None
    tolerance: m.Tolerance | None = None
    tried: m.Tried | None = None
    timing: m.Timing | None = None
    evaluation: m.Evaluation | None = None
    # Whether it passed the gate until many rows shared its scales.
    fails_only_in_large_batches: bool = False
    converted: m.Converted = field(default_factory=m.Converted)
    proof: m.Proof | None = None

    @property
    def runnable(self) -> m.Runnable:
        assert self.model
        return self.model

    @property
    def recheck_share(self) -> float:
        """The share of rows that it runs again in float32."""
        return float(self.facts.get("recheck_share", 0))

    @property
    def passed(self) -> bool:
        return self.status in ("passed", "published")

    @property
    def works(self) -> bool:
        """Whether it gives the source's answers, even if it was too slow to be judged."""
        if not self.tried or self.tried.refusal:
            return False
        return not self.evaluation or self.evaluation.passed

    @property
    def speedup(self) -> float:
        """Its speedup over the baseline, or runs per millisecond if the baseline does not run."""
        if self.timing is None:
            return 0
        return self.timing.speedup or 1 / self.timing.p50_ms

    @property
    def merit(self) -> float:
        """Its speedup. If the task has timings of its own, the geometric mean of their gains."""
        if self.timing is None:
            return 0
        gains = []
        for timing in self.timing.metrics:
            if timing.value and timing.source_value:
                ratio = timing.value / timing.source_value
                gains.append(ratio if METRICS[timing.metric].higher_is_better else 1 / ratio)
        return geometric_mean(gains) if gains else self.speedup

    @property
    def gains(self) -> bool:
        return self.timing is not None and m.is_gain(self.timing.speedup_low)

    def end(self, status: m.Status, reason: str) -> Self:
        self.status, self.reason = status, reason
        return self


class Candidates:
    """One provider's candidates, in the order in which they were tried."""

    def __init__(self, provider: str) -> None:
        self.folder = f"{m.WORK}/candidates/{provider}"
        self._by_name: dict[str, Candidate] = {}

    def __iter__(self) -> Iterator[Candidate]:
        return iter(self._by_name.values())

    def add(self, plan: Plan) -> Candidate:
        """The new candidate replaces any earlier one of the same name."""
        self._by_name.pop(plan.name, None)
        candidate = self._by_name[plan.name] = Candidate(plan, f"{self.folder}/{plan.name}")
        return candidate

    def find(self, plan: Plan) -> Candidate | None:
        return self._by_name.get(plan.name)

    def passed(self) -> list[Candidate]:
        return [candidate for candidate in self if candidate.passed]

    def may_win(self, candidate: Candidate) -> bool:
        """Whether its timing leaves room for it to be the fastest."""
        if candidate.timing is None:
            return True
        rivals = [rival for rival in self.passed() if rival is not candidate]
        if candidate.timing.metrics:
            return all(candidate.merit * ROUGH_TIMING_NOISE > rival.merit for rival in rivals)
        lower_bounds = [rival.timing.speedup_low or 0 for rival in rivals if rival.timing]
        return (candidate.timing.speedup_high or math.inf) > max([m.NOISE, *lower_bounds])
