"""Find the fastest int8 candidate that the gate lets through.

Settings are chosen on the tuning samples, by a smooth measure. Only a few finalists meet the
judging samples, each with more layers in float32 than the last, so that none passes by luck.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from onnxd import messages as m
from onnxd.messages import StageError
from onnxd.search.candidate import BASELINE, Candidate, Plan, Step
from onnxd.search.layer_choice import float_layers
from onnxd.search.search import Search

_USUAL = {"smoothing": 0.5, "calibration": "mse", "sharing": 3}
_MIN_TUNING = 4
# How much of its error a rejected finalist's successor keeps.
_NEXT_ERROR = 0.75
# The estimate of strain rests on a few close calls, so a candidate a little past 1 gets its chance.
_HOPEFUL = 1.25
# The first mixed finalist aims past the gate too: a miss is cut short, and caution costs speed.
_AIM = 1.4
# A few layers cause most of the error. The rest is spread thin, and dear to remove.
_MIN_FIRST_ERROR = 0.36
# Errors on a few samples differ by this much by chance, so a smaller lead changes no setting.
_LEAD = 0.85
# Below this, other settings are not worth their time.
_SAFE = 0.7


def obstacle(search: Search) -> str | None:
    exported, needed = search.exported, search.options.accuracy.min_samples
    drop = search.stages.job.drop
    if not search.options.int8:
        return "int8 = false in the options"
    if exported.precision != "float32":
        state = "in half precision" if exported.precision == "half" else "quantized"
        return f"the model is already {state}"
    if not exported.judge_samples:
        folder = "/" in drop.source or drop.kind == "pretrained"
        where = (
            "samples.npz or samples/" if folder else f"{drop.model}.npz or {drop.model}.samples/"
        )
        return f"int8 needs real samples: drop {needed + needed // 4} or more as {where}"
    if exported.judge_samples < needed or exported.tune_samples < _MIN_TUNING:
        total = exported.judge_samples + exported.tune_samples
        return (
            f"{total} distinct samples are too few: int8 is judged on {needed} "
            f"(accuracy.min_samples) and tuned on others, so drop {needed + needed // 4} or more"
        )
    return None


def _settings(search: Search) -> dict[str, dict[str, Any]]:
    """By name, what differs from the usual settings."""
    options: dict[str, dict[str, Any]] = {"int8": {}}
    if "Conv" in search.exported.operators and not search.exported.attention_blocks:
        options["int8-minmax"] = {"calibration": "minmax"}
    elif search.exported.operators.keys() & {"LayerNormalization", "Sqrt"}:
        options["int8-by-row"] = {"sharing": 0}
    if "int8-minmax" not in options or search.options.effort == "thorough":
        options["int8-smooth25"] = {"smoothing": 0.25}
    if search.options.effort == "thorough":
        options |= {"int8-unsmoothed": {"smoothing": 0}, "int8-smooth75": {"smoothing": 0.75}}
    return {name: _USUAL | own for name, own in options.items()}


def explore_int8(search: Search, base: Plan, config: dict[str, str]) -> None:
    def plan(name: str, settings: dict[str, Any]) -> Plan:
        return base.then(name, Step("int8", settings), config=config)

    if reason := obstacle(search):
        search.skip(Plan("int8"), reason)
        return
    tuned: list[Candidate] = []
    for name, settings in _settings(search).items():
        if tuned and (
            _budget_used(tuned[0]) < _SAFE or search.seconds_left < search.effort.search / 2
        ):
            break
        candidate = _tune(search, plan(name, settings))
        if candidate.quality is None:
            break
        leads = (
            tuned and tuned[0].quality and candidate.quality.error < _LEAD * tuned[0].quality.error
        )
        tuned.insert(0 if leads else len(tuned), candidate)
    if not tuned:
        return
    best, *worse = tuned
    for candidate in worse:
        candidate.end("rejected", f"not clearly better on the tuning samples than {best.plan.name}")

    if (budget_used := _budget_used(best)) <= _HOPEFUL:
        add_float(search, search.attempt(best.plan, always=True))
    else:
        assert best.quality
        why = best.quality.refusal or f"{budget_used:.1f} times the error that the gate allows"
        best.end("rejected", f"{why}, on the tuning samples")
        share = min(max(_AIM / budget_used, _MIN_FIRST_ERROR), _NEXT_ERROR)
        mixed = _mix(search, best.plan, share, search.effort.finalists)
        # With no mixture to try, an estimate alone should not have the last word.
        if mixed and mixed.status == "skipped" and not best.quality.refusal:
            search.attempt(best.plan)


def add_float(search: Search, judged: Candidate) -> Candidate:
    """If accuracy is what an int8 finalist lacks, give more of its layers back to float32."""
    if not _worth_more_float(search, judged):
        return judged
    return _mix(search, judged.plan, _NEXT_ERROR, search.effort.finalists - 1) or judged


def _mix(search: Search, plan: Plan, share: float, finalists: int) -> Candidate | None:
    """Try finalists, of which the first keeps this share of the error that `plan` has."""
    *steps, last = plan.steps
    base = Plan(plan.name.rpartition("+")[0] or BASELINE, tuple(steps), plan.session)
    if (sensitivity := _sensitivity(search, base, plan)) is None:
        return None
    kept, candidate = last.settings.get("float_layers", []), None
    left = sum(error for index, error in enumerate(sensitivity.errors) if index not in kept)
    share *= math.sqrt(left / (sum(sensitivity.errors) or 1))
    for _ in range(finalists):
        kept = float_layers(sensitivity, share, at_least=len(kept) + 1)
        step = Step("int8", last.settings | {"float_layers": kept})
        candidate = search.attempt(base.then(f"int8-mixed{len(kept)}", step))
        if not _worth_more_float(search, candidate):
            break
        share *= _NEXT_ERROR
    return candidate


def _budget_used(candidate: Candidate) -> float:
    assert candidate.quality
    return max(candidate.quality.budget_used, 1e-9)


def _worth_more_float(search: Search, candidate: Candidate) -> bool:
    """Whether accuracy is what it lacks. More float32 cannot make it faster."""
    return candidate.status == "rejected" and search.may_win(candidate)


def _tune(search: Search, plan: Plan) -> Candidate:
    if search.seconds_left <= 0:
        return search.attempt(plan)
    candidate = search.add(plan)
    try:
        if graph := search.build(candidate):
            session = replace(plan.settings(search.session), cache_option="")
            # Every setting sees the same samples, so that their errors compare.
            seen = [
                c.quality.samples for c in search.candidates if c.quality and c.plan.uses("int8")
            ]
            seconds, fewest = (0, seen[0]) if seen else (2 * search.effort.samples, _MIN_TUNING)
            candidate.quality = search.score(plan, graph, session, "tune", seconds, fewest)
    except StageError as error:
        candidate.end("failed", search.stages.record_failure(error).message)
    return candidate


def _sensitivity(search: Search, base: Plan, plan: Plan) -> m.Sensitivity | None:
    if search.seconds_left < 1.5 * search.effort.sensitivity:
        search.skip(
            base.then("int8-mixed"), 'too little time was left; effort = "thorough" has more'
        )
        return None
    try:
        graph = search.build(Candidate(base, ""))
        assert graph
        request = m.MeasureSensitivity(
            graph, plan.steps[-1].settings, search.session.libraries, search.effort.sensitivity
        )
        return search.stages.run(search.place("weigh", plan), request, m.Sensitivity, [graph])
    except StageError as error:
        search.add(base.then("int8-mixed")).end(
            "failed", search.stages.record_failure(error).message
        )
        return None
