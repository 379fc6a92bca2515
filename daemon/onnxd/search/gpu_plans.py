"""Which candidates to try on CUDA and on TensorRT."""

import re
from dataclasses import replace

from onnxd.catalog.recipes import RECIPES, Recipe
from onnxd.messages import NOISE
from onnxd.search.candidate import Candidate, Plan
from onnxd.search.search import Search

# A replayed CUDA graph repeats the same kernels, on the same shapes, with the same random numbers.
_NOT_REPLAYABLE = {"If", "Loop", "Scan", "NonZero", "NonMaxSuppression", "Unique", "Compress"}
# Only the rewrite: on CUDA the runtime should fuse the layer norms again.
_UNPACKED = replace(RECIPES["unpacked"], session={})
# At later ones CUDA lacks MaxPool, InstanceNormalization and others, which then run on the CPU.
_NEWEST_OPSET = 21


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


class _Leader:
    """The best candidate so far, and its plan without the way in which arrays travel."""

    def __init__(self, search: Search, exact: Plan) -> None:
        self._search, self.plan = search, exact
        self.candidate: Candidate | None = None

    def challenge(self, plan: Plan) -> Candidate:
        other, own = _with_transfers(self._search, plan), self.candidate
        if not own or (_works(other) and (not _works(own) or other.speedup > own.speedup * NOISE)):
            self.plan, self.candidate = plan, other
        return other

    def in_each_precision(self, exact: Plan) -> None:
        out_of_range = False
        if allowed := self._search.allows(RECIPES["fp16"], exact):
            half = self.challenge(exact.then(RECIPES["fp16"]))
            # bf16 is no faster and is less precise, so it is only for what fp16 cannot hold.
            if out_of_range := not _works(half) or half.facts["out_of_range_nodes"]:
                self.challenge(exact.then(RECIPES["bf16"]))
        if not allowed or out_of_range or self._search.options.keep == "passed":
            self.challenge(exact)


def _if_it_changes(search: Search, plan: Plan, recipe: Recipe) -> Plan:
    applies = search.allows(recipe, plan) and search.facts(plan.then(recipe)) is not None
    return plan.then(recipe) if applies else plan


def on_known_opset(search: Search) -> Plan:
    if search.exported.opset <= _NEWEST_OPSET:
        return Plan()
    return _if_it_changes(
        search, Plan(), replace(RECIPES["lowered"], settings={"opset": _NEWEST_OPSET})
    )


def explore_cuda(search: Search, exact: Plan) -> None:
    leader = _Leader(search, exact := _if_it_changes(search, exact, RECIPES["counted"]))
    leader.in_each_precision(exact)
    if (short := _if_it_changes(search, exact, RECIPES["lengths"])) != exact:
        leader.in_each_precision(short)
        exact = short if "lengths" in leader.plan.applied else exact
    if search.allows(RECIPES["sliced"], exact):
        # Slicing has to reach the projections.
        base = _if_it_changes(search, exact, _UNPACKED) if exact.steps else exact
        if (sliced := _if_it_changes(search, base, RECIPES["sliced"])) != base:
            leader.in_each_precision(sliced)
    # A setting may add copies that rule out a CUDA graph, and still gain without one.
    for recipe in search.traits.recipes:
        if search.allows(recipe, leader.plan):
            leader.challenge(leader.plan.then(recipe))


def explore_tensorrt(search: Search) -> None:
    plan = Plan()
    for recipe in search.traits.recipes:
        if search.allows(recipe, plan) and _works(search.attempt(plan.then(recipe))):
            plan = plan.then(recipe)
    if _can_pin(search):
        search.attempt(plan.then(RECIPES["pinned"]))
