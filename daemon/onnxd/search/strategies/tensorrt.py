"""Each candidate costs an engine build, so stack the few recipes that work, and then pin."""

from onnxd.catalog.recipes import RECIPES
from onnxd.search.plan import Plan
from onnxd.search.search import Search


def explore(search: Search) -> None:
    plan = Plan()
    for recipe in (*search.target.provider.recipes, RECIPES["pinned"]):
        if search.allows(recipe, plan) and search.attempt(plan.then(recipe)).works:
            plan = plan.then(recipe)
