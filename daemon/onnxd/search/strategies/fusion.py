"""Choose between the ways to fuse attention."""

from onnxd.catalog.recipes import Recipe
from onnxd.search.candidate import Candidate
from onnxd.search.plan import Plan
from onnxd.search.search import Search


def _blocks_fused(candidate: Candidate) -> int:
    """How many attention blocks it has fused, or -1 if it did not pass."""
    return candidate.tried.attention_fused if candidate.passed and candidate.tried else -1


def with_best_fusion(search: Search, plan: Plan, recipe: Recipe) -> Plan:
    """The plan with the recipe or its fallback, whichever fuses more blocks, if either passes."""
    if not search.allows(recipe, plan):
        return plan
    blocks = search.target.exported.attention_blocks
    candidates = [search.attempt_once(plan.then(recipe))]
    if recipe.fallback_fusion and blocks and _blocks_fused(candidates[0]) < blocks:
        candidates.append(search.attempt(plan.then(recipe.fallback_fusion)))
    best = max(candidates, key=lambda candidate: (_blocks_fused(candidate), candidate.speedup))
    return best.plan if best.passed else plan
