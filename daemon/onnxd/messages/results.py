"""What was measured, as the manifest and the views hold it. docs/sql.md has the meanings."""

from dataclasses import dataclass
from typing import Any, Literal

# Two sessions of one model differ in speed by this factor, from memory placement alone.
NOISE = 1.03

Status = Literal["published", "passed", "rejected", "skipped", "failed"]


def is_gain(speedup_low: float | None) -> bool:
    return (speedup_low or 0) > NOISE


@dataclass(frozen=True)
class Measurement:
    """One metric of one result. `low` and `high` are each a one-sided 95% bound.

    It has no `value` if the samples cannot support one.
    """

    metric: str
    samples: int
    value: float | None
    low: float | None = None
    high: float | None = None
    source_value: float | None = None
    bound: float | None = None
    passed: bool | None = None


@dataclass(frozen=True)
class Result:
    """A candidate on one provider, at one shape."""

    provider: str
    variant: str | None
    status: Status
    reason: str
    host: str
    shape: str | None = None
    batch: int | None = None
    is_opt: int = 1
    evidence: str | None = None
    p50_ms: float | None = None
    p95_ms: float | None = None
    throughput: float | None = None
    baseline_p50_ms: float | None = None
    speedup: float | None = None
    speedup_low: float | None = None
    speedup_high: float | None = None
    device_p50_ms: float | None = None
    load_ms: float | None = None
    first_run_ms: float | None = None
    ort_load_ms: float | None = None
    ort_first_run_ms: float | None = None
    baseline_load_ms: float | None = None
    baseline_first_run_ms: float | None = None
    size_bytes: int | None = None
    gpu_bytes: int | None = None
    copies: int | None = None
    error: float | None = None
    samples: int | None = None
    agreement: float | None = None
    agreement_low: float | None = None
    cosine: float | None = None
    cosine_low: float | None = None
    accuracy: float | None = None
    source_accuracy: float | None = None
    attention_fused: int | None = None
    attention_blocks: int | None = None
    recipe: Any = None
    placement: Any = None
    operators: Any = None
    baseline_operators: Any = None
    metrics: tuple[Measurement, ...] = ()


@dataclass(frozen=True)
class Change:
    """A provider's winner against the previous version's."""

    provider: str
    previous_version: int
    summary: str
    regression: str | None = None
    is_slower: int = 0
    is_less_accurate: int = 0
    p50_ms: float | None = None
    previous_p50_ms: float | None = None
    speed: float | None = None
    speed_low: float | None = None
    speed_high: float | None = None
    samples: int | None = None
    agreement: float | None = None
    cosine: float | None = None
    accuracy: float | None = None
    previous_accuracy: float | None = None
