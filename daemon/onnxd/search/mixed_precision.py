"""Find the fastest quantized candidate that the gate lets through.

Settings are chosen on the tuning samples, by a smooth measure. Only a few finalists meet the
judging samples, each with more layers in float32 than the last, so that none passes by luck.

The constants named ERROR are multiples of the error that the gate allows.
"""

import math
from dataclasses import replace

from onnxd import messages as m
from onnxd.catalog.recipes import RECIPES, Recipe
from onnxd.messages import StageError
from onnxd.outbox import phrases
from onnxd.search.builds import UnchangedError
from onnxd.search.candidate import Candidate
from onnxd.search.layer_choice import float_layers
from onnxd.search.plan import Plan
from onnxd.search.search import MIN_TUNING_SAMPLES, Search

# Below this, other settings are not worth their time.
_MIN_ERROR_TO_TUNE = 0.7
# The error is estimated from a few close calls, so a candidate a little past 1 is still judged.
_MAX_ERROR_TO_JUDGE = 1.25
# The first mixed finalist aims past the gate too: a miss is cut short, and caution costs speed.
_FIRST_MIX_ERROR = 1.4
# The least share of the error that the first mixed finalist keeps. A few layers cause most of the
# error. The rest is spread over many layers, and removing it costs much speed.
_MIN_FIRST_MIX_SHARE = 0.36
# The share of a rejected finalist's error that the next finalist keeps.
_NEXT_MIX_SHARE = 0.75
# Other settings must cut the error to this share of the best so far. Less is chance.
_MAX_SHARE_TO_LEAD = 0.85
_ON_TUNING = ", on the tuning samples"


def explore(search: Search, base: Plan, recipe: Recipe) -> None:
    """Tune the recipe's settings on top of `base`, and judge the best, mixed if need be."""
    best = _best_tuning(search, base, recipe)
    if not best:
        return
    assert best.evaluation
    error = best.evaluation.budget_used
    refusal = phrases.refusal(best.evaluation, _ON_TUNING)
    if error > recipe.max_error_to_mix:
        best.end("rejected", refusal)
    elif error <= _MAX_ERROR_TO_JUDGE:
        add_float_if_rejected(search, search.attempt(best.plan, even_if_late=True))
    else:
        estimate = f"{error:.1f} times the error that the gate allows{_ON_TUNING}"
        best.end("rejected", refusal or estimate)
        share = min(max(_FIRST_MIX_ERROR / error, _MIN_FIRST_MIX_SHARE), _NEXT_MIX_SHARE)
        mixed = _try_mixes(search, best.plan, share, search.target.effort.finalists)
        # With no mix to try, an estimate alone should not reject the candidate.
        if mixed and mixed.status == "skipped" and best.evaluation.passed:
            search.attempt(best.plan)


def _best_tuning(search: Search, base: Plan, recipe: Recipe) -> Candidate | None:
    """Of the recipe's tunings, the one that does the least harm. The others are rejected."""
    target = search.target
    tunings = recipe.tunings(target.exported, recipe, target.options.effort == "thorough")
    tuned: list[Candidate] = []
    best, least_harm = None, math.inf
    for label, settings in tunings.items():
        if best and not _is_worth_tuning_on(search, best):
            break
        candidate = _tune(search, base.then(recipe, label, **settings))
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
    assert best.evaluation
    is_late = search.target.budget.seconds_left < search.target.effort.search / 2
    return not (is_late or best.evaluation.budget_used < _MIN_ERROR_TO_TUNE)


def _tune(search: Search, plan: Plan) -> Candidate:
    """Build the plan and score it on the tuning samples. It is not saved, verified or timed."""
    if search.target.budget.seconds_left <= 0:
        return search.attempt(plan)  # Which records that the time was spent.
    candidate = search.candidates.add(plan)
    seconds, min_samples = 2 * search.target.effort.samples, MIN_TUNING_SAMPLES
    # Every tuning sees as many samples as the first did, so that their errors compare.
    for earlier in search.candidates:
        if earlier.plan.is_quantized and earlier.evaluation:
            seconds, min_samples = 0, earlier.evaluation.samples
            break
    try:
        built = search.builds.build(plan)
        candidate.facts = built.facts
        model = replace(built.model, session=replace(built.model.session, cache_option=""))
        candidate.evaluation = search.trials.evaluate(plan, model, "tune", seconds, min_samples)
    except UnchangedError as reason:
        candidate.end("skipped", str(reason))
    except StageError as error:
        candidate.end("failed", search.target.record_failure(error))
    return candidate


def add_float_if_rejected(search: Search, judged: Candidate) -> Candidate:
    """If a quantized finalist is too inaccurate, try it with more layers in float32."""
    if judged.fails_wide:
        last = judged.plan.last
        settings = RECIPES[last.recipe].batch_independent
        by_row = judged.plan.with_last_changed(f"{last.label}-by-row", **settings)
        judged = search.attempt(by_row, even_if_late=True)
    if not _needs_more_float(search, judged):
        return judged
    finalists = search.target.effort.finalists - 1
    return _try_mixes(search, judged.plan, _NEXT_MIX_SHARE, finalists) or judged


def _needs_more_float(search: Search, candidate: Candidate) -> bool:
    """Whether it was rejected for its error alone. More float32 cannot make it faster."""
    met_the_gate = candidate.evaluation and candidate.evaluation.passed
    if candidate.status != "rejected" or met_the_gate:
        return False
    return search.candidates.may_win(candidate)


def _try_mixes(search: Search, plan: Plan, share: float, finalists: int) -> Candidate | None:
    """Return the last finalist tried. The first keeps this share of the error that `plan` has."""
    sensitivity = _sensitivity(search, plan)
    if sensitivity is None:
        return None
    recipe = RECIPES[plan.last.recipe]
    kept = plan.last.settings.get("float_layers", [])
    error_left = sum(error for index, error in enumerate(sensitivity.errors) if index not in kept)
    share *= math.sqrt(error_left / (sum(sensitivity.errors) or 1))
    candidate = None
    for _ in range(finalists):
        kept = float_layers(sensitivity, share, at_least=len(kept) + 1)
        plan = plan.with_last_changed(f"{recipe.name}-mixed{len(kept)}", float_layers=kept)
        candidate = search.attempt(plan)
        if not _needs_more_float(search, candidate):
            break
        if candidate.fails_wide:
            plan = plan.with_last_changed(plan.last.label, **recipe.batch_independent)
        share *= _NEXT_MIX_SHARE
    return candidate


def _sensitivity(search: Search, plan: Plan) -> m.Sensitivity | None:
    """If it cannot be measured, a candidate says why."""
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
