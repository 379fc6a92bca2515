"""Verify, judge and time built candidates on the provider."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from onnxd import messages as m
from onnxd.catalog.metrics import METRICS
from onnxd.messages import WORK, StageError
from onnxd.outbox import phrases
from onnxd.search.builds import Builds
from onnxd.search.candidate import Candidate
from onnxd.search.plan import Plan
from onnxd.search.streams import without_streams
from onnxd.search.target import Target


def _with_label_metrics(wide: m.Evaluation, usual: m.Evaluation) -> m.Evaluation:
    """`wide`, with the label metrics of `usual`.

    A version's accuracy always comes from the usual batches, on all judging samples.
    """
    metrics = [measured for measured in wide.metrics if not METRICS[measured.metric].uses_labels]
    metrics += [measured for measured in usual.metrics if METRICS[measured.metric].uses_labels]
    return replace(wide, metrics=tuple(metrics), label_scores=usual.label_scores)


def uncompiled(built: m.Runnable) -> m.Runnable:
    """A built model as it runs before the provider has a cache for it."""
    return replace(built, session=replace(built.session, cache_option=""))


class Trials:
    def __init__(self, target: Target, builds: Builds) -> None:
        self._target, self._builds = target, builds
        # The lossy candidate that has failed the gate. No other is judged after it, since each
        # further try would be another chance to pass by luck.
        self.failed_gate: Plan | None = None

    @functools.cached_property
    def baseline(self) -> m.Runnable | None:
        """What every timing is compared with. None if the provider cannot compile it."""
        try:
            plain = self._builds.build(Plan()).model
            compiled = self._builds.compile(Plan(), plain, f"{WORK}/baselines/{self._target.name}")
        except StageError:  # The candidate named "baseline" meets the same error, and records it.
            return None
        return replace(compiled, call="session")

    def is_lossy(self, plan: Plan, session: m.Session) -> bool:
        """Whether a recipe or an option of the provider lowers the precision."""
        computes_in_half = session.provider_options.items() & self._target.provider.half
        return bool(plan.lossy_recipes or computes_in_half)

    def tolerance(self, plan: Plan, session: m.Session) -> m.Tolerance:
        target, limits = self._target, self._target.options.tolerance
        if plan.is_quantized:
            return m.QUANTIZED_TOLERANCE
        if self.is_lossy(plan, session) or target.exported.precision != "float32":
            return m.Tolerance(limits.float16)
        # CUDA multiplies float32 as TF32 unless it is told not to.
        if target.provider.on_gpu and target.session.provider_options.get("use_tf32") != "0":
            return m.Tolerance(limits.approximate)
        return m.Tolerance(limits.float32)

    def keeps_portable_files(self, plan: Plan) -> bool:
        """Whether its files are the portable model's, so that a version stores them only once."""
        on_cpu = self._target.session.provider == m.CPU
        return plan.is_baseline and on_cpu and self._target.exported.precision != "quantized"

    def _seconds_to_look(self, plan: Plan) -> float:
        """Half the usual time for the baseline, whose speedup is known."""
        return self._target.effort.screen / (2 if plan.is_baseline else 1)

    def _first_look(self, candidate: Candidate, *models: m.Runnable) -> m.Benchmark:
        seconds, is_uneven = self._seconds_to_look(candidate.plan), candidate.recheck_share > 0
        return m.Benchmark(models, self.baseline, seconds, "rough", is_uneven=is_uneven)

    def time_roughly(self, candidate: Candidate, model: m.Runnable) -> None:
        """Time a candidate that has had no trial."""
        request = self._first_look(candidate, model)
        timed = self._target.run("benchmark", candidate.plan, request, model.bundle.paths)
        (candidate.timing,) = timed.timings

    def verify(self, candidate: Candidate, built: m.Runnable) -> None:
        """Save the model in the candidate's folder, verify it on the probes and time it roughly."""
        plan, folder = candidate.plan, candidate.folder
        candidate.tolerance = self.tolerance(plan, built.session)
        model = self._builds.compile(plan, built, folder)
        unchanged = self.keeps_portable_files(plan) or plan.is_final
        request = m.Trial(
            model, folder, candidate.tolerance, self._first_look(candidate), unchanged
        )
        saved = built.bundle.at(folder)
        tried = self._target.run("verify", plan, request, [*built.bundle.paths, *saved.paths])
        candidate.tried, candidate.model = tried, m.Runnable(saved, tried.session)
        candidate.timing = next(iter(tried.benchmarked.timings), None)
        candidate.end("rejected" if tried.refusal else "passed", tried.refusal or "")

    def _scoring_request(self, model: m.Runnable, split: m.Split, **how: Any) -> m.Evaluate:
        target = self._target
        reference = m.Runnable(self._builds.plain, target.reference_session)
        gate, judging = target.options.accuracy.gate(), target.exported.judge_samples
        # A whole batch is the worst case for shared scales, since all its rows share each one.
        candidate = without_streams(model) if split.endswith("wide") else model
        request = m.Evaluate(candidate, reference, gate, split, judging=judging, **how)
        return replace(request, has_independent_rows=target.exported.row_size > 0)

    def _evaluate(self, plan: Plan, model: m.Runnable, split: m.Split, **how: Any) -> m.Evaluation:
        request = self._scoring_request(model, split, **how)
        return self._target.run(split.removesuffix("-wide"), plan, request, model.bundle.paths)

    def _depends_on_batch(self, candidate: Candidate) -> bool:
        return bool(self._target.exported.wide_batch and candidate.facts.get("shared_scales"))

    def _tuning_split(self, candidate: Candidate) -> m.Split:
        """The batches on which it does worst."""
        return "tune-wide" if self._depends_on_batch(candidate) else "tune"

    def tune(self, candidate: Candidate, built: m.Runnable) -> m.Evaluation:
        return self._evaluate(candidate.plan, uncompiled(built), self._tuning_split(candidate))

    def rehearse(self, tuned: Candidate, watched: Plan, may_pass_alone: bool) -> m.Rehearsed:
        """`watched` is the plan of `tuned`, with the signals of a recheck as outputs."""
        model = uncompiled(self._builds.build(watched).model)
        gates = [self._scoring_request(model, "judge", is_gate=True)]
        if self._depends_on_batch(tuned) and self._target.task.margin:
            gates.append(self._scoring_request(model, "wide", is_gate=True))
        tuning = self._scoring_request(model, self._tuning_split(tuned))
        request = m.Rehearse(tuning, tuple(gates), may_pass_alone)
        return self._target.run("rehearse", tuned.plan, request, model.bundle.paths)

    def judge(self, candidate: Candidate, lossy: bool) -> None:
        """Apply the gate: on all judging samples if `lossy`, and otherwise on a few."""
        target, plan, model, where = self._target, candidate.plan, candidate.runnable, ""
        seconds = None if lossy else target.effort.samples
        evaluation = self._evaluate(plan, model, "judge", seconds=seconds, is_gate=lossy)
        if evaluation.passed and self._depends_on_batch(candidate):
            wide = self._evaluate(plan, model, "wide", is_gate=True)
            candidate.fails_only_in_large_batches = not wide.passed
            if not wide.passed or wide.is_worse_than(evaluation):
                evaluation = _with_label_metrics(wide, evaluation)
                where = f" in batches of {target.exported.wide_batch}"
        candidate.evaluation = evaluation
        if not evaluation.passed:
            candidate.end("rejected", phrases.refusal(evaluation, where, on_bounds=lossy))
            if self.is_lossy(plan, model.session):
                self.failed_gate = plan
        elif evaluation.unproven and plan.is_quantized:
            candidate.end("rejected", evaluation.unproven)

    def sensitivity(self, plan: Plan) -> m.Sensitivity:
        """The error that the plan's last recipe causes in each layer."""
        target, last = self._target, plan.last
        bundle = self._builds.build(plan.without_last()).model.bundle
        bounds = target.options.accuracy.gate().bounds
        request = m.MeasureSensitivity(
            bundle, last.recipe, last.settings, target.effort.sensitivity, bounds
        )
        return target.run("sensitivity", plan, request, bundle.paths)

    def time_together(self, candidates: Sequence[Candidate]) -> None:
        """Replace their timings with a precise one, in which they alternate."""
        models = tuple(candidate.runnable for candidate in candidates)
        is_uneven = any(candidate.recheck_share for candidate in candidates)
        request = m.Benchmark(
            models, self.baseline, self._target.effort.retime, is_uneven=is_uneven
        )
        timings = self._target.run("benchmark", None, request).timings
        for candidate, timing in zip(candidates, timings, strict=True):
            candidate.timing = timing

    def time_settings(self, plan: Plan) -> m.Timing | None:
        """Roughly time the baseline's own files with the plan's settings. No file is written."""
        if not self.baseline:
            return None
        # What the provider compiled for the baseline does not hold for other settings.
        session = plan.session.applied_to(self.baseline.session)
        model = uncompiled(m.Runnable(self.baseline.bundle, session))
        seconds = self._target.effort.screen / 2
        request = m.Benchmark(
            (model,), self.baseline, seconds, "rough", min_rounds=2, short_call=True
        )
        (timing,) = self._target.run("benchmark", plan, request, model.bundle.paths).timings
        return timing
