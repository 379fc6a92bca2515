"""What a strategy may do: ask whether a recipe is allowed, and attempt a plan."""

import shutil
from typing import Any

import structlog

from onnxd.catalog.recipes import Recipe
from onnxd.messages import Runnable, StageError
from onnxd.outbox import phrases
from onnxd.search.builds import Builds, UnchangedError
from onnxd.search.candidate import ROUGH_TIMING_NOISE, Candidate, Candidates
from onnxd.search.plan import Plan
from onnxd.search.target import Target
from onnxd.search.trials import Trials

log = structlog.get_logger()

MIN_TUNING_SAMPLES = 4
TOO_SLOW = "too slow to win, so it was not judged"
# A candidate that runs all judging samples in this time is judged even if it cannot win.
_CHEAP_JUDGING_MS = 2000
# Up to this size, a trial is so quick that no plan is left out.
_SMALL_MODEL_BYTES = 20 << 20
# How far a lossy candidate must lead the exact ones before further exact plans are left out.
_MIN_LEAD_TO_SKIP = 1.2


class Search:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.builds = Builds(target)
        self.trials = Trials(target, self.builds)
        self.candidates = Candidates(target.name)

    def suits(self, recipe: Recipe) -> bool:
        return self.target.task.workload in recipe.workloads

    def allows(self, recipe: Recipe, plan: Plan) -> bool:
        """Whether the recipe may follow `plan`. If not, a skipped candidate may say why."""
        if not self.suits(recipe) or (recipe.follows and recipe.follows not in plan.recipes):
            return False
        if not self._has_hardware_for(recipe):
            return False
        exported, is_quantized = self.target.exported, recipe.loss == "quantized"
        if is_quantized and not self.target.options.int8:
            reason = "int8 = false in the options"
        elif not recipe.applies(exported, plan.recipes):
            reason = recipe.otherwise(exported)
        elif recipe.loss != "exact" and exported.state_output:
            reason = f'"{exported.state_output}" may be fed back in, and errors would then add up'
        elif is_quantized and (shortage := _sample_shortage(self.target)):
            reason = shortage
        elif recipe.needs_samples and _sample_shortage(self.target):
            reason = "it needs as many real samples as int8 does"
        elif recipe.loss != "exact" and (lag := self.hopeless_lag(self.max_lossy_gain())):
            reason = lag
        else:
            return True
        if reason:
            self.skip(Plan().then_label(recipe.name), reason)
        return False

    def _has_hardware_for(self, recipe: Recipe) -> bool:
        needed = recipe.session.requires.get("cpu_features", {})
        features = self.target.cpu_features
        return all((feature in features) == wanted for feature, wanted in needed.items())

    def max_lossy_gain(self) -> float:
        """The most speedup that the provider's lossy recipes could give this model."""
        target = self.target
        is_barred = target.exported.state_output or _sample_shortage(target)
        if not target.provider.max_lossy_gain or is_barred:
            return 1
        return target.provider.max_lossy_gain(target.exported, target.cpu_features)

    def hopeless_lag(self, gain: float) -> str:
        """Why even this gain on the best exact candidate would not catch the leader, or ""."""
        leader = self.target.leader
        latencies = [
            candidate.timing.p50_ms
            for candidate in self.candidates.passed()
            if candidate.timing and not candidate.plan.lossy_recipes
        ]
        if not leader or not latencies:
            return ""
        lag = min(latencies) / leader.p50_ms
        # The two were timed at different moments, so a close race goes on.
        if lag <= gain * ROUGH_TIMING_NOISE:
            return ""
        return (
            f"it takes {lag:.1f}× as long as the winner on {leader.provider}, and could not catch "
            'up on this processor; effort = "thorough" tries it'
        )

    def skip(self, plan: Plan, reason: str) -> Candidate:
        return self.candidates.add(plan).end("skipped", reason)

    def attempt(self, plan: Plan, even_if_late: bool = False, **facts: Any) -> Candidate:
        """Build, verify and time a candidate. A lossy candidate must meet the gate as well.

        `facts` are added to those that its recipes report.
        """
        target = self.target
        if target.budget.seconds_left <= 0 and not even_if_late:
            return self.skip(plan, f'the time for effort = "{target.options.effort}" was spent')
        candidate = self.candidates.add(plan)
        try:
            self._build_and_try(candidate, facts)
        except UnchangedError as reason:
            candidate.end("skipped", str(reason))
        except StageError as error:
            # Only ONNX Runtime is expected to run every model.
            is_unsupported = plan.is_baseline and not target.provider.on_onnxruntime
            if is_unsupported and error.failure.kind == "compile":
                candidate.end("skipped", error.failure.message)
            else:
                candidate.end("failed", target.record_failure(error))
        if not candidate.passed:
            shutil.rmtree(target.stages.folder / candidate.folder, ignore_errors=True)
        _log(candidate)
        return candidate

    def _build_and_try(self, candidate: Candidate, facts: dict[str, Any]) -> None:
        exported, built = self.target.exported, self.builds.build(candidate.plan)
        candidate.facts = built.facts | facts
        is_lossy = self.trials.is_lossy(candidate.plan, built.model.session)
        if is_lossy and (failed := self.trials.failed_gate):
            candidate.end("skipped", after_failure(failed))
            return
        self.trials.verify(candidate, built.model)
        needs_gate = is_lossy or exported.precision == "quantized"
        if not (candidate.passed and needs_gate and exported.judge_samples):
            return
        if self.is_worth_judging(candidate):
            self.trials.judge(candidate, lossy=True)
        else:
            candidate.end("rejected", TOO_SLOW)

    def is_worth_judging(self, candidate: Candidate) -> bool:
        milliseconds = candidate.timing.p50_ms if candidate.timing else 0
        is_cheap = milliseconds * self.target.exported.judge_samples < _CHEAP_JUDGING_MS
        is_wanted = self.target.options.keep == "passed" or not candidate.plan.steps
        return is_cheap or is_wanted or self.candidates.may_win(candidate)

    def time_roughly(self, candidate: Candidate, model: Runnable) -> None:
        try:
            self.trials.time_roughly(candidate, model)
        except StageError as error:
            candidate.end("failed", self.target.record_failure(error))

    def attempt_once(self, plan: Plan, even_if_late: bool = False) -> Candidate:
        return self.candidates.find(plan) or self.attempt(plan, even_if_late)

    def attempt_unless_far_behind(self, plan: Plan) -> None:
        """Attempt the plan, unless a lossy candidate leads by too much for it to win.

        The plan must do less than an exact candidate that was already timed.
        """
        if self.candidates.find(plan):
            return
        options = self.target.options
        is_small = self.target.exported.size_bytes <= _SMALL_MODEL_BYTES
        wants_all = options.keep != "winner" or options.effort == "thorough"
        if is_small or wants_all or not self._lossy_leads_by_far():
            self.attempt(plan)
        else:
            self.skip(plan, 'it could not catch the leader; effort = "thorough" tries it')

    def _lossy_leads_by_far(self) -> bool:
        passed = self.candidates.passed()
        exact = [candidate.speedup for candidate in passed if not candidate.plan.lossy_recipes]
        if not exact:
            return False
        return any(candidate.speedup > _MIN_LEAD_TO_SKIP * max(exact) for candidate in passed)

    def build_only(self, plan: Plan) -> dict[str, Any] | None:
        """Build the plan and return its recipes' facts. On None, a candidate records the reason."""
        known = self.candidates.find(plan)
        if known and known.status == "failed":
            return None
        try:
            return self.builds.build(plan).facts
        except UnchangedError as reason:
            if not known:
                self.skip(plan, str(reason))
        except StageError as error:
            message = self.target.record_failure(error)
            if not known:
                self.candidates.add(plan).end("failed", message)
        return None

    def extended_if_changed(self, plan: Plan, recipe: Recipe) -> Plan:
        """The plan with the recipe, if that is allowed and changes the graph. Nothing is timed."""
        if self.allows(recipe, plan) and self.build_only(plan.then(recipe)) is not None:
            return plan.then(recipe)
        return plan


def after_failure(failed: Plan) -> str:
    return f"{failed.name} has failed the gate, and another try could pass by luck"


def _log(candidate: Candidate) -> None:
    fields = {"variant": candidate.plan.name}
    if candidate.passed and candidate.timing:
        fields["result"] = phrases.times(candidate.speedup)
    elif candidate.reason:
        fields["result"] = candidate.reason
    log.info(candidate.status, **fields)


def _sample_shortage(target: Target) -> str:
    """Why the samples cannot tune and judge a quantized candidate. Empty if they can."""
    exported, drop, needed = target.exported, target.stages.job.drop, target.min_samples
    advice = f"drop {max(needed + needed // 4, 5 * MIN_TUNING_SAMPLES)} or more"
    if not exported.judge_samples:
        if "/" in drop.source or drop.kind == "pretrained":
            where = "samples.npz or samples/"
        else:
            where = f"{drop.model}.npz or {drop.model}.samples/"
        return f"int8 needs real samples: {advice} as {where}, or give --samples"
    if exported.judge_samples < needed or exported.tune_samples < MIN_TUNING_SAMPLES:
        return (
            f"{exported.judge_samples + exported.tune_samples} distinct samples are too few: "
            f"int8 is judged on {needed} (accuracy.min_samples) and tuned on others, so {advice}"
        )
    return ""
