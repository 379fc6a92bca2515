"""Find the fastest quantized candidate that the gate lets through.

The tuning samples alone choose the settings, and put a few finalists in order, safest first. The
finalists are judged in that order, and the first failure ends the judging. So trying several gives
a bad candidate no better chance than trying one.

An "error" here is a multiple of the error at which a candidate has an even chance to pass.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from onnxd import messages as m
from onnxd.catalog.recipes import RECIPES, Recipe
from onnxd.messages import StageError
from onnxd.outbox import phrases
from onnxd.search import rechecked
from onnxd.search.builds import UnchangedError
from onnxd.search.candidate import Candidate
from onnxd.search.layer_choice import float_layers
from onnxd.search.plan import Plan
from onnxd.search.search import TOO_SLOW, Search, after_failure
from onnxd.search.trials import uncompiled

# Up to this error, a candidate is likely to pass, and needs no safer one before it.
_MAX_SAFE_ERROR = 0.8
# The error is estimated from a few close calls, so a candidate a little past 1 is still judged.
_MAX_ERROR_TO_JUDGE = 1.25
# Another tuning wins only if it cuts the error to this share of the best so far. A smaller
# improvement may be chance.
_MAX_SHARE_TO_LEAD = 0.85
# A mix that is still unsafe is followed by one that keeps at most this share of its error.
_NEXT_MIX_SHARE = 0.8
_MAX_MIXES = 3
_VNNI = {"avx512_vnni", "avx_vnni"}
_ON_TUNING = ", on the tuning samples"
_RECHECKED = "it is tried with a recheck"


@dataclass(frozen=True)
class _Finalist:
    tuned: Candidate
    error: float


def explore(search: Search, base: Plan, recipes: Sequence[Recipe]) -> None:
    """`recipes` are the quantized ones, fastest first. A slower one is tuned only if need be."""
    if any(candidate.plan.is_quantized for candidate in search.candidates):
        return  # The quantized recipes were already tried, on the last winner's exact rewrites.
    finalists: list[_Finalist] = []
    for recipe in recipes:
        if any(finalist.error <= _MAX_SAFE_ERROR for finalist in finalists):
            break
        if search.allows(recipe, base) and (best := _best_tuning(search, base, recipe)):
            choose = _with_margin if search.target.task.margin else _mixed
            finalists += choose(search, best)
    _judge_in_order(search, sorted(finalists, key=lambda finalist: finalist.error))


def _judge_in_order(search: Search, finalists: list[_Finalist]) -> None:
    has_passed = False
    for finalist in finalists:
        tuned = finalist.tuned
        plan = rechecked.named(search, tuned) if _has_recheck(search, tuned) else tuned.plan
        if failed := search.trials.failed_gate:
            search.skip(plan, after_failure(failed))
        elif has_passed and search.target.budget.seconds_left <= 0:
            search.attempt(plan)  # Which records that the time was spent.
        else:
            candidate = _attempt(search, tuned)
            has_passed |= candidate.passed
            if candidate.fails_only_in_large_batches and not search.target.task.margin:
                _attempt_by_row(search, tuned)


def _has_recheck(search: Search, tuned: Candidate) -> bool:
    return bool(search.target.task.margin or tuned.facts.get("needs_guard"))


def _attempt(search: Search, tuned: Candidate) -> Candidate:
    if _has_recheck(search, tuned):
        return rechecked.attempt(search, tuned, _may_pass_alone(tuned))
    return search.attempt(tuned.plan, even_if_late=True)


def _attempt_by_row(search: Search, shared: Candidate) -> None:
    """Attempt the same layers with no shared scale.

    They err about as they did in the small batches that passed, so luck gets no second chance.
    """
    label = f"{shared.plan.last.label}-by-row"
    tuned = _tune(search, shared.plan.with_last_changed(label, sharing=0))
    if tuned.evaluation and _as_finalist(tuned):
        failed, search.trials.failed_gate = search.trials.failed_gate, None
        _attempt(search, tuned)
        search.trials.failed_gate = failed


def _error(candidate: Candidate) -> float:
    assert candidate.evaluation
    return candidate.evaluation.budget_used


def _may_pass_alone(tuned: Candidate) -> bool:
    return _error(tuned) <= _MAX_ERROR_TO_JUDGE


def _reject(tuned: Candidate) -> None:
    assert tuned.evaluation
    estimate = f"{_error(tuned):.1f} times the error that the gate can pass{_ON_TUNING}"
    tuned.end("rejected", phrases.refusal(tuned.evaluation, _ON_TUNING) or estimate)


def _as_finalist(tuned: Candidate) -> list[_Finalist]:
    """The tuned candidate as a finalist, if it may pass. It may still need a range recheck."""
    if not _may_pass_alone(tuned):
        _reject(tuned)
        return []
    if tuned.facts.get("needs_guard"):
        tuned.end("skipped", f"rows unlike the samples could go wrong in silence, so {_RECHECKED}")
    return [_Finalist(tuned, _error(tuned))]


def _with_margin(search: Search, tuned: Candidate) -> list[_Finalist]:
    """The one finalist for a task with a margin. Its recheck makes it safe."""
    search.time_roughly(tuned, uncompiled(search.builds.build(tuned.plan).model))
    if tuned.status == "failed":
        return []
    if not search.is_worth_judging(tuned):  # A recheck could only slow it down.
        tuned.end("rejected", TOO_SLOW)
        return []
    if _may_pass_alone(tuned):
        tuned.end("skipped", _RECHECKED)
    else:
        _reject(tuned)
    return [_Finalist(tuned, error=0)]


def _mixed(search: Search, tuned: Candidate) -> list[_Finalist]:
    """The finalists for a task without a margin: ever more float32 layers, until a mix is safe."""
    finalists, error = _as_finalist(tuned), _error(tuned)
    recipe = RECIPES[tuned.plan.last.recipe]
    if not _MAX_SAFE_ERROR < error <= recipe.max_error_to_mix:
        return finalists
    if (sensitivity := _sensitivity(search, tuned.plan)) is None:
        return finalists
    share, kept = 1.0, list[int]()
    for _ in range(_MAX_MIXES):
        share *= min(_MAX_SAFE_ERROR / error, _NEXT_MIX_SHARE)
        kept = float_layers(sensitivity, share, at_least=len(kept) + 1)
        label = f"{recipe.name}-mixed{len(kept)}"
        mix = _tune(search, tuned.plan.with_last_changed(label, float_layers=kept))
        if not mix.evaluation:
            break
        finalists += _as_finalist(mix)
        if (error := _error(mix)) <= _MAX_SAFE_ERROR:
            break
    return finalists


def _best_tuning(search: Search, base: Plan, recipe: Recipe) -> Candidate | None:
    """Of the recipe's tunings, the one that does the least harm. The others are rejected."""
    target = search.target
    tunings = recipe.tunings(target.exported, recipe, target.options.effort == "thorough")
    has_vnni = not _VNNI.isdisjoint(target.facts.hardware.get("features", ()))
    tuned: list[Candidate] = []
    best, least_harm = None, math.inf
    for label, settings in tunings.items():
        if best and not _is_worth_tuning_on(search, best):
            break
        candidate = _tune(search, base.then(recipe, label, **settings, has_vnni=has_vnni))
        if candidate.evaluation is None:
            break
        tuned.append(candidate)
        if not best or candidate.evaluation.harm < _MAX_SHARE_TO_LEAD**2 * least_harm:
            best, least_harm = candidate, candidate.evaluation.harm
    for candidate in tuned:
        if best and candidate is not best:
            reason = f"not clearly better on the tuning samples than {best.plan.name}"
            candidate.end("rejected", reason)
    return best


def _is_worth_tuning_on(search: Search, best: Candidate) -> bool:
    target = search.target
    if target.budget.seconds_left < target.effort.search / 2:
        return False
    if target.task.margin:  # A little less error would spare only a few rows their recheck.
        return target.options.effort == "thorough"
    return _error(best) > _MAX_SAFE_ERROR


def _tune(search: Search, plan: Plan) -> Candidate:
    """Build the plan and score it on the tuning samples. It is not saved, verified or timed."""
    if search.target.budget.seconds_left <= 0:
        return search.attempt(plan)  # Which records that the time was spent.
    candidate = search.candidates.add(plan)
    try:
        built = search.builds.build(plan)
        candidate.facts = built.facts
        candidate.evaluation = search.trials.tune(candidate, built.model)
    except UnchangedError as reason:
        candidate.end("skipped", str(reason))
    except StageError as error:
        candidate.end("failed", search.target.record_failure(error))
    return candidate


def _sensitivity(search: Search, plan: Plan) -> m.Sensitivity | None:
    """Each layer's error, or None. On None, a skipped or failed candidate records the reason."""
    target = search.target
    mixed = plan.without_last().then_label(f"{plan.last.recipe}-mixed")
    if target.budget.seconds_left < 1.5 * target.effort.sensitivity:
        search.skip(mixed, 'too little time was left; effort = "thorough" has more')
        return None
    try:
        return search.trials.sensitivity(plan)
    except StageError as error:
        search.candidates.add(mixed).end("failed", target.record_failure(error))
        return None
