"""Build, gate and time candidates on one provider, within a time budget."""

import contextlib
import functools
import math
import shutil
import time
from dataclasses import asdict, replace
from typing import Any

import structlog

from onnxd import messages as m
from onnxd.catalog.metrics import METRICS
from onnxd.catalog.providers import UNSIGNED_WEIGHTS, provider_of
from onnxd.catalog.recipes import Recipe
from onnxd.catalog.tasks import TASKS
from onnxd.config import Options
from onnxd.config.effort import EFFORTS
from onnxd.executors.stages import Stages
from onnxd.files import digest
from onnxd.messages import NOISE, WORK, StageError, Step
from onnxd.outbox import phrases
from onnxd.search import timing_cache
from onnxd.search.candidate import BASELINE, Candidate, Plan
from onnxd.store.queue import Place

log = structlog.get_logger()

MIN_TUNING = 4
# Streams hold a second copy of the weights, and a small model's run is too short to hand over.
_STREAMED_SIZES = range(5 << 20, 1 << 30)
# A first look at a timing is this far off.
_PACE_NOISE = 1.1


def _with_label_metrics(wide: m.Evaluation, usual: m.Evaluation) -> m.Evaluation:
    """A version's accuracy is always that of the usual batches, on all judging samples."""
    metrics = [found for found in wide.metrics if not METRICS[found.metric].uses_labels]
    metrics += [found for found in usual.metrics if METRICS[found.metric].uses_labels]
    return replace(wide, metrics=tuple(metrics), label_scores=usual.label_scores)


class Search:
    def __init__(
        self,
        stages: Stages,
        provider: str,
        facts: m.ProviderFacts,
        reference: m.Session,
        options: Options,
        exported: m.Exported,
    ) -> None:
        self.stages, self.provider = stages, provider
        self.options, self.exported, self.effort = options, exported, EFFORTS[options.effort]
        self.session = replace(
            stages.config.session(provider),
            threads=options.threads or 0,
            libraries=exported.libraries,
        )
        if exported.precision == "quantized":
            self.session = replace(self.session, config=UNSIGNED_WEIGHTS | self.session.config)
        self.traits = provider_of(self.session)
        self.portable = exported.bundle
        self.task = TASKS[exported.task.name]
        self._min_samples = TASKS[exported.task.name].samples_needed(options.accuracy.min_samples)
        self.candidates: list[Candidate] = []
        self._reference, self._failed_at = reference, 0
        limits = {"opset": facts.opset, "ir_version": facts.ir_version}
        too_new = exported.opset > facts.opset or exported.ir_version > facts.ir_version
        self._first_steps = (Step("lowered", limits),) if too_new else ()
        # One call of a generator is 64 runs, and takes seconds.
        self._end = self._clock() + self.effort.search * self.task.search_time_factor
        self._built: dict[str, tuple[m.Bundle, m.Built]] = {}

    @functools.cached_property
    def plain(self) -> m.Bundle:
        """The portable model, in a form that this provider's runtime loads."""
        bundle = self.build(Candidate(Plan(), ""))
        assert bundle
        return bundle

    @functools.cached_property
    def baseline(self) -> m.Runnable | None:
        try:
            plain = self._compiled(Plan(), self.plain, f"{WORK}/baselines/{self.provider}")
        except StageError:  # The candidate of that name meets the same error, and records it.
            return None
        return replace(plain, call="session")

    def _compiled(self, plan: Plan, bundle: m.Bundle, folder: str) -> m.Runnable:
        model = m.Runnable(bundle, plan.settings(self.session))
        if not self.traits.compiles:
            return model
        request, began = m.Compile(model, folder, self.options.ranges()), self._clock()
        builds_engine = self.traits.search == "tensorrt"
        with timing_cache.shared(self.stages) if builds_engine else contextlib.nullcontext():
            files = [*bundle.paths, *bundle.at(folder).paths]
            session = self.stages.run(self.place("build", plan), request, files)
        if builds_engine:
            self._end += self._clock() - began  # Builds have a deadline of their own.
        return m.Runnable(bundle.at(folder), session)

    def try_streams(self) -> None:
        """Every candidate then cuts large batches into pieces, if that pays on the plain model."""
        piece = self.exported.row_size
        if (
            not piece
            or self.session.threads == 1
            or self.exported.size_bytes not in _STREAMED_SIZES
        ):
            return
        whole, cut = (m.Runnable(self.plain, replace(self.session, piece=n)) for n in (0, piece))
        request = m.Benchmark((cut,), whole, 1, "rough", min_rounds=3, rows_per_core=2)
        with contextlib.suppress(StageError):  # The baseline meets the same error, and records it.
            (timing,) = self.stages.run(self.place("benchmark"), request, cut.bundle.paths).timings
            # int8 gains more from it than float32 does, so a tie counts for it.
            if (timing.speedup or 0) * _PACE_NOISE > 1:
                self.session, self._reference = cut.session, replace(self._reference, piece=piece)

    def runnable(self, candidate: Candidate) -> m.Runnable:
        assert candidate.tried
        return m.Runnable(self.portable.at(candidate.folder), candidate.tried.session)

    def _clock(self) -> float:
        """It stands still while something else has the machine."""
        return time.monotonic() - self.stages.waited

    @property
    def seconds_left(self) -> float:
        return self._end - self._clock()

    def allows(self, recipe: Recipe, plan: Plan) -> bool:
        """Whether the recipe may follow `plan`. If not, a result may say why."""
        if recipe.loss == "quantized" and not self.options.int8:
            reason = "int8 = false in the options"
        elif not recipe.applies(self.exported, plan.applied):
            reason = recipe.otherwise(self.exported)
        elif not (reason := self._lack_of_samples() if recipe.loss == "quantized" else ""):
            return True
        if reason:
            self.skip(Plan(recipe.name), reason)
        return False

    def _lack_of_samples(self) -> str:
        exported, drop = self.exported, self.stages.job.drop
        needed = self._min_samples
        enough = f"drop {max(needed + needed // 4, 5 * MIN_TUNING)} or more"
        if not exported.judge_samples:
            in_folder = "/" in drop.source or drop.kind == "pretrained"
            name = "" if in_folder else drop.model
            where = f"{name}.npz or {name}.samples/" if name else "samples.npz or samples/"
            return f"int8 needs real samples: {enough} as {where}, or give --samples"
        if exported.judge_samples < needed or exported.tune_samples < MIN_TUNING:
            return (
                f"{exported.judge_samples + exported.tune_samples} distinct samples are too few: "
                f"int8 is judged on {needed} (accuracy.min_samples) and tuned on others, "
                f"so {enough}"
            )
        return ""

    def place(self, stage: str, plan: Plan | None = None) -> Place:
        return Place(stage, self.provider, plan.name if plan else None)

    def add(self, plan: Plan) -> Candidate:
        """Start a candidate's record, which replaces any earlier one of the same name."""
        folder = f"{WORK}/candidates/{self.provider}/{plan.name}"
        self.candidates = [c for c in self.candidates if c.plan.name != plan.name]
        self.candidates.append(Candidate(plan, folder))
        return self.candidates[-1]

    def skip(self, plan: Plan, reason: str) -> Candidate:
        return self.add(plan).end("skipped", reason)

    def attempt(self, plan: Plan, always: bool = False) -> Candidate:
        """Build, verify and time a float candidate; a lossy one must meet the gate as well."""
        if self.seconds_left <= 0 and not always:
            return self.skip(plan, f'the time for effort = "{self.options.effort}" was spent')
        candidate = self.add(plan)
        lossy = bool(self._losses(plan)) or self.exported.precision == "quantized"
        try:
            if bundle := self.build(candidate):
                self._trial(candidate, bundle)
                if candidate.passed and lossy and self.exported.judge_samples:
                    if self._worth_judging(candidate):
                        self.judge(candidate)
                    else:
                        candidate.end("rejected", "too slow to win, so it was not judged")
        except StageError as error:
            candidate.end("failed", self.stages.record_failure(error).message)
        if not candidate.passed:
            shutil.rmtree(self.stages.folder / candidate.folder, ignore_errors=True)
        timed = candidate.passed and candidate.timing
        outcome = phrases.times(candidate.speedup) if timed else candidate.reason
        log.info(candidate.status, variant=plan.name, **{"result": outcome} if outcome else {})
        return candidate

    def find(self, plan: Plan) -> Candidate | None:
        return next((c for c in self.candidates if c.plan.name == plan.name), None)

    def once(self, plan: Plan) -> Candidate:
        return self.find(plan) or self.attempt(plan)

    def facts(self, plan: Plan) -> dict[str, Any] | None:
        """Only build it. None, and a row that says why, if its last recipe changed nothing."""
        known, candidate = self.find(plan), Candidate(plan, "")
        try:
            if not (known and known.status == "failed") and self.build(candidate):
                return candidate.facts
        except StageError as error:
            candidate.end("failed", self.stages.record_failure(error).message)
        if not known:
            self.add(plan).end(candidate.status, candidate.reason)
        return None

    def may_win(self, candidate: Candidate) -> bool:
        """Whether its timing leaves room for it to be the fastest."""
        others = [c for c in self.candidates if c.passed and c is not candidate]
        if candidate.timing and candidate.timing.metrics:
            return all(candidate.merit * _PACE_NOISE > other.merit for other in others)
        to_beat = max([NOISE, *(c.timing.speedup_low or 0 for c in others if c.timing)])
        return candidate.timing is None or (candidate.timing.speedup_high or math.inf) > to_beat

    def _worth_judging(self, candidate: Candidate) -> bool:
        milliseconds = candidate.timing.p50_ms if candidate.timing else 0
        cheap = milliseconds * self.exported.judge_samples < 2000
        kept = self.options.keep == "passed" or not candidate.plan.steps
        return cheap or kept or self.may_win(candidate)

    def build(self, candidate: Candidate) -> m.Bundle | None:
        """The candidate's graphs, or None if its last recipe had nothing to do."""
        bundle, plan = self.portable, candidate.plan
        chain = (*self._first_steps, *plan.steps)
        for count, step in enumerate(chain, 1):
            key = digest([asdict(step) for step in chain[:count]])[:16]
            if key not in self._built:
                made = bundle.at(f"{WORK}/graphs/{key}")
                request = m.Build(bundle, made.folder, step.recipe, step.settings)
                files = [*bundle.paths, *made.paths]
                built = self.stages.run(self.place("optimize", plan), request, files)
                self._built[key] = made, built
            bundle, built = self._built[key]
            if built.skipped and step in self._first_steps:
                raise StageError("opset", built.skipped, "Export it with an older opset.")
            if built.skipped:
                candidate.end("skipped", built.skipped)
                return None
            candidate.facts |= built.facts
        return bundle

    def _losses(self, plan: Plan) -> set[str]:
        options = plan.settings(self.session).provider_options.items()
        return plan.losses - {"exact"} | ({"half"} if options & self.traits.half else set())

    def tolerance(self, plan: Plan) -> float:
        tolerance, losses = self.options.tolerance, self._losses(plan)
        if "quantized" in losses:
            return m.QUANTIZED_TOLERANCE
        if losses or self.exported.precision != "float32":
            return tolerance.float16
        # CUDA multiplies float32 as TF32 unless it is told not to.
        tf32 = self.traits.on_gpu and self.session.provider_options.get("use_tf32") != "0"
        return tolerance.approximate if tf32 else tolerance.float32

    def is_unchanged(self, plan: Plan) -> bool:
        """Whether its files are the portable model's, so that a version stores them only once."""
        on_cpu = self.session.provider == m.CPU
        return plan.name == BASELINE and on_cpu and self.exported.precision != "quantized"

    def _trial(self, candidate: Candidate, bundle: m.Bundle) -> None:
        plan, folder = candidate.plan, candidate.folder
        candidate.tolerance, model = self.tolerance(plan), self._compiled(plan, bundle, folder)
        first_look = m.Benchmark((), self.baseline, self.effort.screen, "rough")
        request = m.Trial(model, folder, candidate.tolerance, first_look, self.is_unchanged(plan))
        files = [*bundle.paths, *bundle.at(folder).paths]
        candidate.tried = tried = self.stages.run(self.place("verify", plan), request, files)
        candidate.timing = next(iter(tried.benchmarked.timings), None)
        candidate.end("rejected" if tried.refusal else "passed", tried.refusal or "")

    def evaluate(
        self, plan: Plan, model: m.Runnable, split: m.Split, seconds: float, min_samples: int
    ) -> m.Evaluation:
        reference, gate = m.Runnable(self.plain, self._reference), self.options.accuracy.gate()
        total = self.exported.judge_samples if split != "tune" else None
        request = m.Evaluate(model, reference, gate, split, seconds, min_samples, total=total)
        return self.stages.run(self.place(split, plan), request, model.bundle.paths)

    def judge(self, candidate: Candidate, lossy: bool = True) -> None:
        """Hold it to the gate on the judging samples: a `lossy` one on many, others on a few."""
        seconds = min(self.effort.judge, self.seconds_left) if lossy else self.effort.samples
        # However late, a finalist meets the samples that an earlier one has failed on.
        count = max(self._min_samples, self._failed_at) if lossy else 1
        plan, model, where = candidate.plan, self.runnable(candidate), ""
        found = self.evaluate(plan, model, "judge", seconds, count)
        if found.passed and self.exported.wide_batch and candidate.facts.get("shared_scales"):
            wide = self.evaluate(plan, model, "wide", seconds, max(count, found.samples))
            if not wide.passed or wide.is_worse_than(found):
                found = _with_label_metrics(wide, found)
                where = f" in batches of {self.exported.wide_batch}"
            candidate.fails_wide = not wide.passed
        candidate.evaluation = found
        if not found.passed:
            self._failed_at = max(self._failed_at, found.samples)
            candidate.end("rejected", phrases.refusal(found, where))
        elif found.unproven and "quantized" in self._losses(plan):
            candidate.end("rejected", found.unproven)

    def ranking(self) -> list[Candidate]:
        """Those that passed, best first. The baseline comes before any that shows no gain."""
        passed = sorted((c for c in self.candidates if c.passed), key=lambda c: -c.speedup)
        close = [
            c for c in passed if c.plan.name != BASELINE and c.speedup > NOISE and self.may_win(c)
        ][:3]
        if len(close) > 1:
            self._retime(close)

        def order(candidate: Candidate) -> tuple[int, float]:
            if candidate.plan.name == BASELINE:
                return 2, 0
            group = 3 if candidate.speedup <= NOISE else int(candidate not in close)
            return group, -candidate.merit

        return sorted(passed, key=order)

    def _retime(self, close: list[Candidate]) -> None:
        """Time again, against each other, those that are too close to tell apart."""
        if self.exported.size_bytes * len(close) > 2e9:  # All are in memory at once.
            return
        request = m.Benchmark(tuple(map(self.runnable, close)), self.baseline, self.effort.retime)
        try:
            timings = self.stages.run(self.place("benchmark"), request).timings
        except StageError as error:
            self.stages.record_failure(error)
            return
        for candidate, timing in zip(close, timings, strict=True):
            candidate.timing = timing
