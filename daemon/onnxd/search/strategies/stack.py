"""Stack each exact recipe that passes, and try each lossy recipe on top of that stack."""

from onnxd.catalog.recipes import Recipe
from onnxd.search import quantized
from onnxd.search.plan import Plan
from onnxd.search.search import Search
from onnxd.search.strategies.fusion import with_best_fusion


def explore(search: Search) -> None:
    recipes = [recipe for recipe in search.target.provider.recipes if search.suits(recipe)]
    exact = [recipe for recipe in recipes if recipe.loss == "exact"]
    chain = _transformer_chain(search, exact)
    # The whole chain nearly always passes, so its shorter plans are tried only after int8.
    if chain and search.attempt(chain[-1]).passed:
        stack = chain[-1]
    else:
        stack = _stack_one_by_one(search, exact)
    quantized.explore(search, stack, [recipe for recipe in recipes if recipe.loss == "quantized"])
    # After int8, which is usually faster: a failure at the gate ends the judging.
    for recipe in recipes:
        if recipe.loss == "half" and search.allows(recipe, stack):
            search.attempt(stack.then(recipe))
    for plan in chain:
        search.attempt_unless_far_behind(plan)


def _transformer_chain(search: Search, exact: list[Recipe]) -> list[Plan]:
    """Ever longer plans of the exact recipes, unless a fusion leaves attention blocks unfused."""
    blocks = search.target.exported.attention_blocks
    if not blocks:
        return []
    chain: list[Plan] = []
    for recipe in exact:
        if recipe.fallback_fusion:
            fused = (search.build_only(Plan().then(recipe)) or {}).get("fused", {})
            if sum(count for name, count in fused.items() if name.endswith("Attention")) < blocks:
                return []
        last = chain[-1] if chain else Plan()
        if (extended := search.extended_if_changed(last, recipe)) != last:
            chain.append(extended)
    return chain


def _stack_one_by_one(search: Search, exact: list[Recipe]) -> Plan:
    plan = Plan()
    for recipe in exact:
        if recipe.fallback_fusion:
            plan = with_best_fusion(search, plan, recipe)
        elif search.allows(recipe, plan) and search.attempt_once(plan.then(recipe)).passed:
            plan = plan.then(recipe)
    return plan
