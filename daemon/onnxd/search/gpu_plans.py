"""Which candidates to try on CUDA and on TensorRT."""

import re
from dataclasses import replace

from onnxd.catalog.recipes import RECIPES
from onnxd.messages import NOISE
from onnxd.search.candidate import Candidate, Plan
from onnxd.search.search import Search

# A replayed CUDA graph repeats the same kernels, on the same shapes, with the same random numbers.
_NOT_REPLAYABLE = {"If", "Loop", "Scan", "NonZero", "NonMaxSuppression", "Unique", "Compress"}
# Only the rewrite: on CUDA the runtime should fuse the layer norms again.
_UNPACKED = replace(RECIPES["unpacked"], session={})


def _can_pin(search: Search) -> bool:
    """Whether every input and output is a plain array, which pinned memory can hold."""
    ports = (*search.exported.inputs, *search.exported.outputs)
    return all(re.fullmatch(r"bool|u?int(8|16|32|64)|float(16|32|64)", p.type) for p in ports)


def _works(candidate: Candidate) -> bool:
    """It gives the answers, although it may have been too slow to be worth judging."""
    refused = candidate.evaluation and not candidate.evaluation.passed
    return bool(candidate.tried and not candidate.tried.refusal and not refused)


def _with_transfers(search: Search, plan: Plan) -> Candidate:
    """The plan in the quickest way that works: launches and copies hide every other gain."""
    exported = search.exported
    if plan.steps and search.facts(plan) is None:
        return search.once(plan)
    if _can_pin(search):
        if exported.random_outputs or exported.operators.keys() & _NOT_REPLAYABLE:
            search.skip(Plan("cuda-graph"), "its work depends on chance or on its inputs' values")
        elif _works(found := search.attempt(plan.then(RECIPES["cuda-graph"]))):
            return found
        if _works(found := search.attempt(plan.then(RECIPES["pinned"]))):
            return found
    return search.once(plan)


def _better(one: Candidate, other: Candidate) -> Candidate:
    gains = not _works(one) or other.speedup > one.speedup * NOISE
    return other if _works(other) and gains else one


def _in_best_precision(search: Search, exact: Plan) -> Candidate:
    if not search.allows(RECIPES["fp16"], exact):
        return _with_transfers(search, exact)
    best = _with_transfers(search, exact.then(RECIPES["fp16"]))
    # bf16 is no faster and is less precise, so it is only for what fp16 cannot hold.
    if out_of_range := not _works(best) or best.facts["out_of_range_nodes"]:
        best = _better(best, _with_transfers(search, exact.then(RECIPES["bf16"])))
    if out_of_range or search.options.keep == "passed":
        best = _better(best, _with_transfers(search, exact))
    return best


def explore_cuda(search: Search, exact: Plan) -> None:
    best = _in_best_precision(search, exact)
    if search.allows(RECIPES["sliced"], exact):
        unpacked = exact.then(_UNPACKED)  # Slicing has to reach the projections.
        base = unpacked if exact.steps and search.facts(unpacked) is not None else exact
        if search.facts(sliced := base.then(RECIPES["sliced"])) is not None:
            best = _better(best, _in_best_precision(search, sliced))
    for recipe in search.traits.recipes:
        if search.allows(recipe, best.plan):
            best = _better(best, search.attempt(best.plan.then(recipe)))


def explore_tensorrt(search: Search) -> None:
    plan = Plan()
    for recipe in search.traits.recipes:
        if search.allows(recipe, plan) and _works(search.attempt(plan.then(recipe))):
            plan = plan.then(recipe)
    if _can_pin(search):
        search.attempt(plan.then(RECIPES["pinned"]))
