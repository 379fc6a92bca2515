"""Metrics. Each is computed by the function of its name in worker/evaluate/metrics.py."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Metric:
    name: str
    # The kind of answer that it takes from a task, and the function that sums up its samples.
    reads: str
    summary: str = "mean"
    # If so, its best value is 1; else 0.
    higher_is_better: bool = True
    # The default of its key under [accuracy], which may follow from the bounds above it.
    bound: float | Callable[[Mapping[str, float]], float] | None = None
    # The distance from its best value grows with this power of the outputs' error.
    power: float = 1
    # A function of all the answers' margins, whose estimate is steadier than the count.
    forecast: str = ""
    format: str = ".4f"
    resolution: float = 1e-4
    phrase: str = "{name} {value}"
    # How a verdict says it. A metric without one never leads a result.
    verdict: str = "at {name} {value} with the source on {samples}"

    @property
    def key(self) -> str:
        return f"{'min' if self.higher_is_better else 'max'}_{self.name}"

    @property
    def words(self) -> str:
        return self.name.replace("_", " ")

    def loss(self, value: float) -> float:
        return max(1 - value, 0) if self.higher_is_better else value


def _error_bound(bounds: Mapping[str, float]) -> float:
    """Half as much again as the error that the cosine bound allows at equal scale."""
    return max(1.5 * math.sqrt(2 * (1 - bounds["cosine"])), 0.01)


_ROWS = (
    Metric(
        "agreement",
        reads="classes",
        summary="proportion",
        bound=0.99,
        forecast="expected_agreement",
        format=".1%",
        resolution=1e-3,
        phrase="{value} agree",
        verdict="and agrees with the source on {value} of {samples}",
    ),
    Metric("cosine", reads="vectors", bound=0.995, power=2),
    Metric(
        "relative_error",
        reads="values",
        summary="root_ratio",
        higher_is_better=False,
        bound=_error_bound,
        format=".3g",
        verdict="",
    ),
    Metric("accuracy", reads="classes", summary="with_source", format=".1%", verdict=""),
)
METRICS = {row.name: row for row in _ROWS}
