"""Build, gate and time candidates on one provider, within a time budget."""

from __future__ import annotations

import contextlib
import functools
import math
import shutil
import time
from dataclasses import asdict, replace
from typing import Any, Literal

import structlog

from onnxd import messages as m
from onnxd.config import Options
from onnxd.config.effort import EFFORTS
from onnxd.executors.stages import Stages
from onnxd.files import digest
from onnxd.messages import PORTABLE, WORK, StageError
from onnxd.search import timing_cache
from onnxd.search.candidate import BASELINE, NOISE, Candidate, Plan, Step
from onnxd.store.queue import Place

log = structlog.get_logger()

# int8 is judged on real samples. On made-up inputs it need only show that every shape works.
_INT8_ON_MADE_UP = 0.75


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
        # Any other provider compiles the nodes that it takes, and such a graph cannot be saved.
        self.compiles = self.session.provider not in (m.CPU, m.CUDA)
        self.candidates: list[Candidate] = []
        self._reference, self._failed_at = reference, 0
        limits = {"opset": facts.opset, "ir_version": facts.ir_version}
        too_new = exported.opset > facts.opset or exported.ir_version > facts.ir_version
        self._first_steps = (Step("lowered", limits),) if too_new else ()
        self._end = self._clock() + self.effort.search
        self._graphs: dict[str, tuple[str, m.Built]] = {}

    @functools.cached_property
    def plain(self) -> str:
        """The portable model, in a form that this provider's runtime loads."""
        graph = self.build(Candidate(Plan(), ""))
        assert graph
        return graph

    @functools.cached_property
    def baseline(self) -> m.Runnable | None:
        if not self.compiles:
            return m.Runnable(self.plain, self.session)
        try:
            return self._compile(Plan(), self.plain, f"{WORK}/baselines/{self.provider}")
        except StageError:  # The candidate of that name meets the same error, and records it.
            return None

    def _compile(self, plan: Plan, graph: str, folder: str) -> m.Runnable:
        request = m.Compile(graph, folder, plan.settings(self.session), self.options.ranges())
        files, began = [graph, f"{folder}/model.onnx"], self._clock()
        builds_engine = request.session.provider == m.TENSORRT
        with timing_cache.mounted(self.stages) if builds_engine else contextlib.nullcontext():
            session = self.stages.run(self.place("build", plan), request, m.Session, files)
        if builds_engine:
            self._end += self._clock() - began  # Builds have a deadline of their own.
        return m.Runnable(files[1], session)

    def _clock(self) -> float:
        """It stands still while something else has the machine."""
        return time.monotonic() - self.stages.waited

    @property
    def seconds_left(self) -> float:
        return self._end - self._clock()

    @property
    def may_slice(self) -> bool:
        operators = self.exported.operators
        return bool(operators.keys() & {"Gather", "Slice"}) and "MatMul" in operators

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
        lossy = self._is_half(plan) or plan.uses("int8") or self.exported.precision == "quantized"
        try:
            if graph := self.build(candidate):
                self.trial(candidate, graph)
                if candidate.passed and lossy and self.exported.judge_samples:
                    if self._worth_judging(candidate):
                        self.judge(candidate)
                    else:
                        candidate.end("rejected", "too slow to win, so it was not judged")
        except StageError as error:
            candidate.end("failed", self.stages.record_failure(error).message)
        if not candidate.passed:
            shutil.rmtree(self.stages.folder / candidate.folder, ignore_errors=True)
        outcome = (
            f"{candidate.speedup:.2f}×"
            if candidate.passed and candidate.timing
            else candidate.reason
        )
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
        others = [c.timing for c in self.candidates if c.passed and c is not candidate]
        to_beat = max([NOISE, *(timing.speedup_low or 0 for timing in others if timing)])
        return candidate.timing is None or (candidate.timing.speedup_high or math.inf) > to_beat

    def _worth_judging(self, candidate: Candidate) -> bool:
        milliseconds = candidate.timing.p50_ms if candidate.timing else 0
        cheap = milliseconds * self.exported.judge_samples < 2000
        kept = self.options.keep == "passed" or not candidate.plan.steps
        return cheap or kept or self.may_win(candidate)

    def build(self, candidate: Candidate) -> str | None:
        """The candidate's graph, or None if its last recipe had nothing to do."""
        graph, plan = PORTABLE, candidate.plan
        chain = (*self._first_steps, *plan.steps)
        for count, step in enumerate(chain, 1):
            key = digest([asdict(step) for step in chain[:count]])[:16]
            if key not in self._graphs:
                folder = f"{WORK}/graphs/{key}"
                request = m.Build(graph, folder, step.recipe, step.settings, self.session.libraries)
                files = [graph, f"{folder}/model.onnx"]
                built = self.stages.run(self.place("optimize", plan), request, m.Built, files)
                self._graphs[key] = f"{folder}/model.onnx", built
            graph, built = self._graphs[key]
            if built.skipped and step in self._first_steps:
                raise StageError("opset", built.skipped, "Export it with an older opset.")
            if built.skipped:
                candidate.end("skipped", built.skipped)
                return None
            candidate.facts |= built.facts
        return graph

    def _is_half(self, plan: Plan) -> bool:
        options = plan.settings(self.session).provider_options
        asked = (
            options.get("trt_fp16_enable") in ("True", "1") or options.get("precision") == "FP16"
        )
        return asked or plan.uses("fp16") or plan.uses("bf16")

    def _tolerance(self, plan: Plan) -> float:
        tolerance = self.options.tolerance
        if plan.uses("int8"):
            return _INT8_ON_MADE_UP
        if self._is_half(plan) or self.exported.precision != "float32":
            return tolerance.float16
        # CUDA multiplies float32 as TF32 unless it is told not to.
        tf32 = self.session.on_gpu and self.session.provider_options.get("use_tf32") != "0"
        return tolerance.approximate if tf32 else tolerance.float32

    def trial(self, candidate: Candidate, graph: str) -> None:
        plan = candidate.plan
        candidate.tolerance = self._tolerance(plan)
        runnable = m.Runnable(graph, plan.settings(self.session))
        if self.compiles:
            runnable = self._compile(plan, graph, candidate.folder)
        request = m.Trial(
            runnable.graph,
            candidate.folder,
            runnable.session,
            self.baseline,
            candidate.tolerance,
            self.effort.screen,
        )
        files = [graph, f"{candidate.folder}/model.onnx"]
        tried = self.stages.run(self.place("verify", plan), request, m.Tried, files)
        candidate.tried = tried
        candidate.timing = tried.timing
        candidate.end("rejected" if tried.refusal else "passed", tried.refusal or "")

    def score(
        self,
        plan: Plan,
        graph: str,
        session: m.Session,
        share: Literal["tune", "judge"],
        seconds: float,
        fewest: int,
    ) -> m.Quality:
        reference, gate = m.Runnable(self.plain, self._reference), self.options.accuracy.message()
        most = self.exported.judge_samples if share == "judge" else None
        request = m.Judge(graph, session, reference, share, gate, seconds, fewest, most)
        return self.stages.run(self.place(share, plan), request, m.Quality, [graph])

    def judge(self, candidate: Candidate, lossy: bool = True) -> None:
        """Hold it to the gate on the judging samples: a `lossy` one on many, others on a few."""
        assert candidate.tried
        seconds = min(self.effort.judge, self.seconds_left) if lossy else self.effort.samples
        # However late, a finalist meets the samples that an earlier one has failed on.
        fewest = max(self.options.accuracy.min_samples, self._failed_at) if lossy else 1
        graph = f"{candidate.folder}/model.onnx"
        candidate.quality = self.score(
            candidate.plan, graph, candidate.tried.session, "judge", seconds, fewest
        )
        if candidate.quality.refusal:
            self._failed_at = max(self._failed_at, candidate.quality.samples)
            candidate.end("rejected", candidate.quality.refusal)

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
            return 3 if candidate.speedup <= NOISE else int(
                candidate not in close
            ), -candidate.speedup

        return sorted(passed, key=order)

    def _retime(self, close: list[Candidate]) -> None:
        # Every runner is in memory at once, beside the baseline.
        if self.exported.size_bytes * len(close) > 2e9:
            return
        runners = [m.Runnable(f"{c.folder}/model.onnx", c.tried.session) for c in close if c.tried]
        request = m.Race(tuple(runners), self.baseline, self.effort.race)
        try:
            raced = self.stages.run(self.place("benchmark"), request, m.Raced)
        except StageError as error:
            self.stages.record_failure(error)
            return
        for candidate, timing in zip(close, raced.timings, strict=True):
            candidate.timing = timing


def plan_from(recipe: dict[str, Any]) -> Plan:
    return Plan(recipe["name"], tuple(Step(**step) for step in recipe["steps"]), recipe["session"])
