"""A candidate: a chain of recipes with session settings, and what became of it."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from onnxd.messages import Converted, Exported, Proof, Quality, Session, Timing, Tried
from onnxd.store.tables import Result

BASELINE = "baseline"
# Two sessions of one model differ by this much, through where their memory happens to lie.
NOISE = 1.03

Status = Literal["published", "passed", "rejected", "skipped", "failed"]


@dataclass(frozen=True)
class Step:
    recipe: str
    settings: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Plan:
    """How to make a candidate. `session` holds what differs from the baseline's settings."""

    name: str = BASELINE
    steps: tuple[Step, ...] = ()
    session: dict[str, Any] = field(default_factory=dict)

    def then(self, name: str, step: Step | None = None, **session: Any) -> Plan:
        merged = {
            k: self.session.get(k, {}) | v if isinstance(v, dict) else v for k, v in session.items()
        }
        return Plan(
            name if self.name == BASELINE else f"{self.name}+{name}",
            (*self.steps, step) if step else self.steps,
            self.session | merged,
        )

    def uses(self, recipe: str) -> bool:
        return any(step.recipe == recipe for step in self.steps)

    def settings(self, baseline: Session) -> Session:
        changes = {
            k: getattr(baseline, k) | v if isinstance(v, dict) else v
            for k, v in self.session.items()
        }
        return replace(baseline, **changes)


def is_gain(timing: Timing | None) -> bool:
    return timing is not None and (timing.speedup_low or 0) > NOISE


@dataclass(eq=False)
class Candidate:
    plan: Plan
    folder: str
    status: Status = "skipped"
    reason: str = ""
    tolerance: float = 0
    facts: dict[str, Any] = field(default_factory=dict)
    tried: Tried | None = None
    timing: Timing | None = None
    quality: Quality | None = None
    converted: Converted = field(default_factory=Converted)
    proof: Proof | None = None

    @property
    def passed(self) -> bool:
        return self.status in ("passed", "published")

    @property
    def speedup(self) -> float:
        if self.timing is None:
            return 0
        return self.timing.speedup or 1 / self.timing.p50_ms  # The latter if no baseline runs.

    def end(self, status: Status, reason: str) -> Candidate:
        self.status, self.reason = status, reason
        return self

    def results(self, provider: str, exported: Exported, host: str) -> list[Result]:
        """One row for each shape that was timed, `opt` first."""
        recipe = asdict(self.plan) | {"facts": self.facts, "tolerance": self.tolerance or None}
        row: dict[str, Any] = {"recipe": recipe}
        if tried := self.tried:
            row |= {
                "error": tried.error,
                "size_bytes": tried.size_bytes,
                "shape": exported.shapes[0],
            }
            row |= {"gpu_bytes": tried.gpu_bytes, "copies": tried.copies}
            row |= {"placement": tried.placement, "evidence": exported.evidence}
            starts = {
                "": tried.startup,
                "ort_": self.converted.startup,
                "baseline_": tried.baseline_startup,
            }
            for prefix, startup in starts.items():
                row |= {prefix + k: v for k, v in asdict(startup).items()} if startup else {}
            row["attention_blocks"] = exported.attention_blocks
            row["attention_fused"] = tried.attention_fused
        if self.quality:
            row |= {
                k: v for k, v in asdict(self.quality).items() if k not in ("budget_used", "refusal")
            }
            row["evidence"] = exported.evidence
        reason = self.reason
        if self.status == "published" and self.converted.obstacle:
            reason += f"; no .ort: {self.converted.obstacle}"
        if self.status == "published" and self.tried and self.tried.compiles_again:
            reason += "; its runtime compiles again at each load, despite the cache"
        first = Result(provider, self.plan.name, self.status, reason, host, **row)
        if not self.proof or not self.proof.timings:
            return [replace(first, **asdict(self.timing)) if self.timing else first]
        proof = self.proof
        opt, *others = (
            replace(first, **asdict(timing), device_p50_ms=proof.device_p50_ms.get(timing.shape))
            for timing in proof.timings
        )
        return [
            replace(
                opt,
                operators=[asdict(operator) for operator in proof.operators[:10]],
                baseline_operators=[asdict(operator) for operator in proof.baseline_operators[:10]],
            ),
            *(replace(row, is_opt=0, error=proof.errors[row.shape or ""]) for row in others),
        ]
