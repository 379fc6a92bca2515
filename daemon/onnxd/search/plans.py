"""In which order to try a provider's recipes, and which to keep."""

import math
from collections.abc import Callable

from onnxd.catalog.recipes import RECIPES, Recipe
from onnxd.messages import CPU
from onnxd.search import gpu_plans, mixed_precision
from onnxd.search.candidate import BASELINE, Candidate, Plan
from onnxd.search.search import Search

_FUSED = RECIPES["fused"]
_CHEAP_BYTES, _FAR = 20 << 20, 1.2


def explore(search: Search, last_winner: Plan | None) -> None:
    """Fill `search.candidates`."""
    searching = search.effort.search and search.exported.evidence != "none"
    if searching and search.traits.name == CPU and not search.portable.generates:
        search.try_streams()
    if searching and last_winner and _still_wins(search, last_winner):
        return
    baseline = search.attempt(Plan(), always=True)
    if searching:
        (_for_generator if search.portable.generates else _SEARCHES[search.traits.search])(search)
    elif search.effort.search:
        search.skip(Plan("search"), "the outputs prove nothing, so only the baseline is offered")
    searching = searching and search.traits.tries_levels and not search.portable.generates
    for level in ("extended", "basic", "disabled") if searching or not baseline.passed else ():
        needed = not any(candidate.passed for candidate in search.candidates)
        plan = Plan().then(RECIPES[f"level-{level}"])
        if (searching or needed) and not search.find(plan):
            search.attempt(plan, needed) if needed else _if_worth_a_look(search, plan)


def _if_worth_a_look(search: Search, plan: Plan) -> None:
    """A plan that does less than an exact one that was timed cannot catch a leader far ahead."""
    if search.find(plan):
        return
    passed = [own for own in search.candidates if own.passed]
    exact = max((own.speedup for own in passed if own.plan.losses <= {"exact"}), default=math.inf)
    is_dear = search.exported.size_bytes > _CHEAP_BYTES and search.options.keep == "winner"
    if (
        is_dear
        and search.options.effort != "thorough"
        and any(c.speedup > _FAR * exact for c in passed)
    ):
        search.skip(plan, 'it could not catch the leader; effort = "thorough" times it')
    else:
        search.attempt(plan)


def _still_wins(search: Search, plan: Plan) -> bool:
    """New weights in a known architecture start from its last winner, verified in full."""
    if any(step.recipe not in RECIPES for step in plan.steps):  # An older release's recipe.
        return False
    quantized = [RECIPES[s.recipe] for s in plan.steps if RECIPES[s.recipe].loss == "quantized"]
    if plan.name == BASELINE or not all(search.allows(recipe, plan) for recipe in quantized):
        return False
    candidate = search.attempt(plan)
    if quantized:
        candidate = mixed_precision.add_float(search, candidate)
    if wins := candidate.passed and candidate.gains:
        search.skip(Plan("search"), "it started from this architecture's last winner")
    return wins


def _fused(search: Search, plan: Plan) -> Plan:
    """With the fusion that reaches the most attention blocks, if any passes."""

    def reach(candidate: Candidate) -> int:
        return candidate.tried.attention_fused if candidate.passed and candidate.tried else -1

    if not search.allows(_FUSED, plan):
        return plan
    tried = [search.once(plan.then(_FUSED))]
    if reach(tried[0]) < search.exported.attention_blocks > 0:
        tried.append(search.attempt(plan.then(RECIPES["fused-classic"])))
    best = max(tried, key=lambda candidate: (reach(candidate), candidate.speedup))
    return best.plan if best.passed else plan


def _usual_chain(search: Search, exact: list[Recipe]) -> list[Plan]:
    """A transformer's exact rewrites, each on the one before, if every block fuses."""
    chain, blocks = [Plan().then(_FUSED)], search.exported.attention_blocks
    if not blocks or exact[:1] != [_FUSED]:
        return []
    made = (search.facts(chain[0]) or {}).get("fused", {})
    if sum(count for kind, count in made.items() if kind.endswith("Attention")) < blocks:
        return []
    for recipe in exact[1:]:
        if search.allows(recipe, chain[-1]) and search.facts(chain[-1].then(recipe)) is not None:
            chain.append(chain[-1].then(recipe))
    return chain


def _stack(search: Search) -> None:
    """Keep each exact recipe that passes, and try each of the others on top of those."""
    exact = [r for r in search.traits.recipes if r.loss == "exact"]
    chain, plan = _usual_chain(search, exact), Plan()
    # The whole chain nearly always passes, so its parts wait until int8 has had its time.
    if chain and search.attempt(chain[-1]).passed:
        plan = chain[-1]
    else:
        for recipe in exact:
            if recipe is _FUSED:
                plan = _fused(search, plan)
            elif search.allows(recipe, plan) and search.once(plan.then(recipe)).passed:
                plan = plan.then(recipe)
    for recipe in search.traits.recipes:
        if recipe in exact or not search.allows(recipe, plan):
            continue
        if recipe.name == "int8":
            mixed_precision.explore_int8(search, plan, recipe)
        else:
            search.attempt(plan.then(recipe))
    for part in chain:
        _if_worth_a_look(search, part)


def _for_generator(search: Search) -> None:
    plan = Plan()
    for recipe in search.traits.generator_recipes:
        if not search.allows(recipe, plan):
            continue
        if recipe.loss == "quantized":
            mixed_precision.explore_form(search, plan.then(recipe))
        elif search.attempt(plan.then(recipe)).passed:
            plan = plan.then(recipe)


_SEARCHES: dict[str, Callable[[Search], None]] = {
    "stack": _stack,
    "cuda": lambda search: gpu_plans.explore_cuda(
        search, _fused(search, gpu_plans.on_known_opset(search))
    ),
    "tensorrt": gpu_plans.explore_tensorrt,
}
