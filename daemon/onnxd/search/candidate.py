"""A candidate: a chain of recipes with session settings, and what became of it."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field, replace
from statistics import geometric_mean
from typing import Any

from onnxd import messages as m
from onnxd.catalog.metrics import METRICS
from onnxd.catalog.recipes import RECIPES, Recipe

BASELINE = "baseline"


@dataclass(frozen=True)
class Plan:
    """How to make a candidate. `session` holds what differs from the baseline's settings."""

    name: str = BASELINE
    steps: tuple[m.Step, ...] = ()
    session: dict[str, Any] = field(default_factory=dict)

    def then(self, recipe: Recipe, name: str = "", **settings: Any) -> Plan:
        """`name` and `settings` lie over the recipe's own."""
        step = [m.Step(recipe.name, recipe.settings | settings)] if recipe.rewrite else []
        merged = {
            key: self.session.get(key, {}) | value if isinstance(value, dict) else value
            for key, value in recipe.session.items()
        }
        joined = "+".join([*self.applied, name or recipe.name])
        return Plan(joined, (*self.steps, *step), self.session | merged)

    def before_last_step(self) -> Plan:
        return Plan("+".join(self.applied[:-1]) or BASELINE, self.steps[:-1], self.session)

    @property
    def applied(self) -> list[str]:
        return [] if self.name == BASELINE else self.name.split("+")

    @property
    def losses(self) -> set[str]:
        return {RECIPES[step.recipe].loss for step in self.steps}

    def settings(self, baseline: m.Session) -> m.Session:
        changes = {
            k: getattr(baseline, k) | v if isinstance(v, dict) else v
            for k, v in self.session.items()
        }
        return replace(baseline, **changes)


@dataclass(eq=False)
class Candidate:
    plan: Plan
    folder: str
    status: m.Status = "skipped"
    reason: str = ""
    tolerance: float = 0
    facts: dict[str, Any] = field(default_factory=dict)
    tried: m.Tried | None = None
    timing: m.Timing | None = None
    evaluation: m.Evaluation | None = None
    converted: m.Converted = field(default_factory=m.Converted)
    proof: m.Proof | None = None
    # It meets the gate in small batches, and not in large ones.
    fails_wide: bool = False

    @property
    def passed(self) -> bool:
        return self.status in ("passed", "published")

    @property
    def speedup(self) -> float:
        if self.timing is None:
            return 0
        return self.timing.speedup or 1 / self.timing.p50_ms  # The latter if no baseline runs.

    @property
    def merit(self) -> float:
        """Its speedup, or the geometric mean of those in the timings that its task has."""
        ratios = [
            (own.value / own.source_value) ** (1 if METRICS[own.metric].higher_is_better else -1)
            for own in (self.timing.metrics if self.timing else ())
            if own.value and own.source_value
        ]
        return geometric_mean(ratios) if ratios else self.speedup

    @property
    def gains(self) -> bool:
        return self.timing is not None and m.is_gain(self.timing.speedup_low)

    def end(self, status: m.Status, reason: str) -> Candidate:
        self.status, self.reason = status, reason
        return self

    def results(self, provider: str, exported: m.Exported, host: str) -> list[m.Result]:
        """One row for each shape that was timed, `opt` first."""
        recipe = asdict(self.plan) | {"facts": self.facts, "tolerance": self.tolerance or None}
        row: dict[str, Any] = {"recipe": recipe}
        if tried := self.tried:
            measured = ("error", "size_bytes", "gpu_bytes", "copies", "placement")
            row |= {key: getattr(tried, key) for key in (*measured, "attention_fused")}
            row |= {"shape": exported.shapes[0], "attention_blocks": exported.attention_blocks}
            starts = {
                "": tried.startup,
                "ort_": self.converted.startup,
                "baseline_": tried.benchmarked.baseline_startup,
            }
            for prefix, startup in starts.items():
                row |= {prefix + k: v for k, v in asdict(startup).items()} if startup else {}
        if self.evaluation:
            row |= self.evaluation.columns() | {
                "error": self.evaluation.error or row.get("error", 0)
            }
        row["evidence"] = exported.evidence if self.tried or self.evaluation else None
        reason = self.reason
        if self.status == "published" and self.converted.obstacle:
            reason += f"; no .ort: {self.converted.obstacle}"
        if self.status == "published" and self.tried and self.tried.compiles_again:
            reason += "; its runtime compiles again at each load, despite the cache"
        first = m.Result(provider, self.plan.name, self.status, reason, host, **row)
        scores = self.evaluation.metrics if self.evaluation else ()

        def timed(timing: m.Timing | None) -> m.Result:
            own: dict[str, Any] = vars(timing) if timing else {"metrics": ()}
            return replace(replace(first, **own), metrics=scores + own["metrics"])

        if not self.proof or not self.proof.timings:
            return [timed(self.timing)]
        proof = self.proof
        opt, *others = (
            replace(timed(timing), device_p50_ms=proof.device_p50_ms.get(timing.shape))
            for timing in proof.timings
        )
        profiles: dict[str, Any] = {
            key: [asdict(operator) for operator in getattr(proof, key)[:10]]
            for key in ("operators", "baseline_operators")
        }
        rest = (replace(r, is_opt=0, metrics=(), error=proof.errors[r.shape or ""]) for r in others)
        return [replace(opt, **profiles), *rest]
