"""Find the fastest int8 candidate that the gate lets through.

Settings are chosen on the tuning samples, by a smooth measure. Only a few finalists meet the
judging samples, each with more layers in float32 than the last, so that none passes by luck.
"""

import math
from dataclasses import replace
from typing import Any

from onnxd import messages as m
from onnxd.catalog.recipes import RECIPES, Recipe
from onnxd.messages import StageError
from onnxd.outbox import phrases
from onnxd.search.candidate import Candidate, Plan
from onnxd.search.layer_choice import float_layers
from onnxd.search.search import MIN_TUNING, Search

_INT8 = RECIPES["int8"]
_USUAL = {"smoothing": 0.5, "calibration": "mse", "sharing": 3}
# How much of its error a rejected finalist's successor keeps.
_NEXT_ERROR = 0.75
# The budget used is estimated from a few close calls, so a candidate a little past 1 is judged.
_HOPEFUL = 1.25
# The first mixed finalist aims past the gate too: a miss is cut short, and caution costs speed.
_AIM = 1.4
# A few layers cause most of the error. The rest is spread thin, and dear to remove.
_MIN_FIRST_ERROR = 0.36
# Errors on a few samples differ by this much by chance, so a smaller lead changes no setting.
_LEAD = 0.85
# Below this, other settings are not worth their time.
_SAFE = 0.7
# Past this, so few of a generator's layers could keep a form that it would gain nothing.
_HOPELESS = 4
_ON_TUNING = ", on the tuning samples"


def _settings(search: Search, recipe: Recipe) -> dict[str, dict[str, Any]]:
    """By name, what differs from the usual settings."""
    options: dict[str, dict[str, Any]] = {"int8": {}}
    if "Conv" in search.exported.operators and not search.exported.attention_blocks:
        options = {"int8": {"smoothing": 0.35}, "int8-minmax": {"calibration": "minmax"}}
    elif search.exported.operators.keys() & {"LayerNormalization", "Sqrt"} and not recipe.settings:
        options["int8-by-row"] = {"sharing": 0}
    if "int8-minmax" not in options or search.options.effort == "thorough":
        options["int8-smooth25"] = {"smoothing": 0.25}
    if search.options.effort == "thorough":
        options |= {"int8-unsmoothed": {"smoothing": 0}, "int8-smooth75": {"smoothing": 0.75}}
    return {name: _USUAL | own for name, own in options.items()}


def explore_int8(search: Search, base: Plan, recipe: Recipe = _INT8) -> None:
    tuned: list[Candidate] = []
    for name, settings in _settings(search, recipe).items():
        is_late = search.seconds_left < search.effort.search / 2
        if tuned and (is_late or _budget_used(tuned[0]) < _SAFE):
            break
        candidate = _tune(search, base.then(recipe, name, **settings))
        if candidate.evaluation is None:
            break
        so_far = tuned[0].evaluation if tuned else None
        leads = so_far and candidate.evaluation.harm < _LEAD**2 * so_far.harm
        tuned.insert(0 if leads else len(tuned), candidate)
    if not tuned:
        return
    best, *worse = tuned
    for candidate in worse:
        candidate.end("rejected", f"not clearly better on the tuning samples than {best.plan.name}")
    _settle(search, best)


def explore_form(search: Search, plan: Plan) -> None:
    """A recipe with no settings to choose. Its layers may fall back on a finer form."""
    tuned = _tune(search, plan)
    if tuned.status == "skipped" and tuned.evaluation:
        if _budget_used(tuned) > _HOPELESS:
            assert tuned.evaluation
            tuned.end("rejected", phrases.refusal(tuned.evaluation, _ON_TUNING))
        else:
            _settle(search, tuned)


def _settle(search: Search, best: Candidate) -> None:
    """Judge it as it is if it has a chance, and else with some layers kept out."""
    if (budget_used := _budget_used(best)) <= _HOPEFUL:
        add_float(search, search.attempt(best.plan, always=True))
    else:
        assert best.evaluation
        estimate = f"{budget_used:.1f} times the error that the gate allows{_ON_TUNING}"
        best.end("rejected", phrases.refusal(best.evaluation, _ON_TUNING) or estimate)
        share = min(max(_AIM / budget_used, _MIN_FIRST_ERROR), _NEXT_ERROR)
        mixed = _mix(search, best.plan, share, search.effort.finalists)
        # With no mixture to try, an estimate alone should not have the last word.
        if mixed and mixed.status == "skipped" and best.evaluation.passed:
            search.attempt(best.plan)


def add_float(search: Search, judged: Candidate) -> Candidate:
    """If accuracy is what an int8 finalist lacks, give more of its layers back to float32."""
    if judged.fails_wide:  # With a scale for each row, no answer depends on its batch.
        plan, settings = judged.plan, judged.plan.steps[-1].settings | {"sharing": 0}
        name = f"{plan.applied[-1]}-by-row"
        judged = search.attempt(plan.before_last_step().then(_INT8, name, **settings), always=True)
    if not _worth_more_float(search, judged):
        return judged
    return _mix(search, judged.plan, _NEXT_ERROR, search.effort.finalists - 1) or judged


def _mix(search: Search, plan: Plan, share: float, finalists: int) -> Candidate | None:
    """Try finalists, of which the first keeps this share of the error that `plan` has."""
    base, last = plan.before_last_step(), plan.steps[-1]
    if (sensitivity := _sensitivity(search, base, plan)) is None:
        return None
    kept, candidate = last.settings.get("float_layers", []), None
    left = sum(error for index, error in enumerate(sensitivity.errors) if index not in kept)
    share *= math.sqrt(left / (sum(sensitivity.errors) or 1))
    for _ in range(finalists):
        kept = float_layers(sensitivity, share, at_least=len(kept) + 1)
        settings = last.settings | {"float_layers": kept}
        name = f"{last.recipe}-mixed{len(kept)}"
        candidate = search.attempt(base.then(RECIPES[last.recipe], name, **settings))
        if not _worth_more_float(search, candidate):
            break
        last = (
            replace(last, settings=last.settings | {"sharing": 0}) if candidate.fails_wide else last
        )
        share *= _NEXT_ERROR
    return candidate


def _budget_used(candidate: Candidate) -> float:
    assert candidate.evaluation
    return max(candidate.evaluation.budget_used, 1e-9)


def _worth_more_float(search: Search, candidate: Candidate) -> bool:
    """Whether accuracy is what it lacks. More float32 cannot make it faster."""
    unproven = candidate.evaluation and candidate.evaluation.passed
    return candidate.status == "rejected" and not unproven and search.may_win(candidate)


def _tune(search: Search, plan: Plan) -> Candidate:
    if search.seconds_left <= 0:
        return search.attempt(plan)
    candidate = search.add(plan)
    try:
        if bundle := search.build(candidate):
            model = m.Runnable(bundle, replace(plan.settings(search.session), cache_option=""))
            # Every setting sees the same samples, so that their errors compare.
            others = (c.evaluation for c in search.candidates if "quantized" in c.plan.losses)
            seen = [own.samples for own in others if own]
            seconds, count = (0, seen[0]) if seen else (2 * search.effort.samples, MIN_TUNING)
            candidate.evaluation = search.evaluate(plan, model, "tune", seconds, count)
    except StageError as error:
        candidate.end("failed", search.stages.record_failure(error).message)
    return candidate


def _sensitivity(search: Search, base: Plan, plan: Plan) -> m.Sensitivity | None:
    last = plan.steps[-1]
    mixed, seconds = (
        Plan("+".join([*base.applied, f"{last.recipe}-mixed"])),
        search.effort.sensitivity,
    )
    if search.seconds_left < 1.5 * seconds:
        search.skip(mixed, 'too little time was left; effort = "thorough" has more')
        return None
    try:
        bundle = search.build(Candidate(base, ""))
        assert bundle
        bounds = search.options.accuracy.gate().bounds
        request = m.MeasureSensitivity(bundle, last.recipe, last.settings, seconds, bounds)
        return search.stages.run(search.place("sensitivity", plan), request, bundle.paths)
    except StageError as error:
        search.add(mixed).end("failed", search.stages.record_failure(error).message)
        return None
