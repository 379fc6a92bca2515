"""The order of every search: last winner, baseline, the provider's strategy, and the levels."""

from onnxd.catalog.recipes import LEVELS
from onnxd.messages import StageError
from onnxd.search import quantized, streams
from onnxd.search.candidate import Candidate
from onnxd.search.plan import Plan
from onnxd.search.search import Search
from onnxd.search.strategies import cuda, stack, tensorrt

_STRATEGIES = {"stack": stack.explore, "cuda": cuda.explore, "tensorrt": tensorrt.explore}
# A skipped result of this name says why there was no search.
_NO_SEARCH = Plan().then_label("search")
# The most speedup that exact recipes are expected to give a provider that is behind.
_MAX_EXACT_GAIN = 1.25


def explore(search: Search, last_winner: Plan | None) -> None:
    """Fill `search.candidates`."""
    target = search.target
    if obstacle := target.provider.obstacle(target.exported):
        search.skip(Plan(), obstacle)
        return
    if not target.effort.search or target.exported.evidence == "none":
        search.attempt(Plan(), even_if_late=True)
        if target.effort.search:
            search.skip(_NO_SEARCH, "the outputs prove nothing, so only the baseline is offered")
        _try_levels(search, compares_levels=False)
        return

    if streams.may_pay(target, search.builds.plain):
        target.use_streams(target.exported.row_size)
    if last_winner and _still_wins(search, last_winner):
        search.skip(_NO_SEARCH, "it started from this architecture's last winner")
        return
    baseline = search.attempt(Plan(), even_if_late=True)
    if not baseline.passed and not target.provider.on_onnxruntime:
        return
    if lag := search.hopeless_lag(_MAX_EXACT_GAIN * search.max_lossy_gain()):
        search.skip(_NO_SEARCH, lag)
        return
    _STRATEGIES[target.provider.strategy](search)
    _try_levels(search, compares_levels=target.provider.tries_levels)


def _still_wins(search: Search, plan: Plan) -> bool:
    """Try the architecture's last winner on the new weights. Return whether it still gains."""
    if plan.is_baseline:
        return False
    if plan.is_quantized:  # Which finalist is safe depends on the weights.
        recipes = [
            recipe for recipe in search.target.provider.recipes if recipe.loss == "quantized"
        ]
        quantized.explore(search, plan.before_loss(), recipes)
    else:
        search.attempt(plan)
    return any(candidate.gains for candidate in search.candidates.passed())


def _try_levels(search: Search, compares_levels: bool) -> None:
    """Try the lower optimization levels, as a last resort and for the report's comparison."""
    if not search.target.provider.on_onnxruntime:
        return
    for recipe in LEVELS.values():
        plan = Plan().then(recipe)
        if search.candidates.find(plan):
            continue
        if not search.candidates.passed():
            search.attempt(plan, even_if_late=True)
        elif compares_levels and search.suits(recipe):
            search.attempt_unless_far_behind(plan)
        elif compares_levels:
            search.skip(plan, "it is no candidate for this task")
    if not compares_levels:
        return
    for recipe in LEVELS.values():
        candidate = search.candidates.find(Plan().then(recipe))
        if candidate and candidate.status == "skipped":
            _time_skipped_level(search, candidate)


def _time_skipped_level(search: Search, candidate: Candidate) -> None:
    """Time a skipped level for the report, regardless of the time budget.

    It stays skipped, since it is neither verified nor saved.
    """
    try:
        candidate.timing = search.trials.time_settings(candidate.plan)
    except StageError as error:
        candidate.end("failed", search.target.record_failure(error))
    if candidate.timing:
        candidate.reason = f"timed only for comparison: {candidate.reason}"
