"""Climb from the fused model: each rewrite, precision and setting challenges the fastest so far."""

from dataclasses import replace

from onnxd.catalog.recipes import RECIPES
from onnxd.messages import NOISE, SessionChanges
from onnxd.search.candidate import Candidate
from onnxd.search.plan import Plan
from onnxd.search.search import Search
from onnxd.search.strategies.fusion import with_best_fusion

# At later opsets CUDA lacks MaxPool, InstanceNormalization and others, which then run on the CPU.
_NEWEST_OPSET = 21
_LOWERED = replace(RECIPES["lowered"], settings={"opset": _NEWEST_OPSET})
# Only the rewrite: on CUDA the runtime should fuse the layer norms again.
_UNPACKED = replace(RECIPES["unpacked"], session=SessionChanges())
# The ways to move arrays to and from the GPU, quickest first.
_TRANSFERS = (RECIPES["cuda-graph"], RECIPES["pinned"])


def explore(search: Search) -> None:
    exact = Plan()
    if search.target.exported.opset > _NEWEST_OPSET:
        exact = search.extended_if_changed(exact, _LOWERED)
    exact = with_best_fusion(search, exact, RECIPES["fused"])
    exact = search.extended_if_changed(exact, RECIPES["counted"])
    leader = _Leader(search, exact)
    leader.challenge_in_each_precision(exact)

    with_lengths = search.extended_if_changed(exact, RECIPES["lengths"])
    if with_lengths != exact:
        leader.challenge_in_each_precision(with_lengths)
        if leader.plan.starts_with(with_lengths):
            exact = with_lengths

    if search.allows(RECIPES["sliced"], exact):
        # Slicing has to reach the projections, which fusion has packed.
        unpacked = search.extended_if_changed(exact, _UNPACKED) if exact.steps else exact
        sliced = search.extended_if_changed(unpacked, RECIPES["sliced"])
        if sliced != unpacked:
            leader.challenge_in_each_precision(sliced)

    # A setting may add copies that rule out a CUDA graph, and still gain without one.
    for recipe in search.target.provider.recipes:
        if search.allows(recipe, leader.plan):
            leader.challenge(leader.plan.then(recipe))


def _attempt_with_transfers(search: Search, plan: Plan) -> Candidate:
    """Attempt the plan with the quickest transfers that work.

    With slower ones, kernel launches and copies would hide every other gain.
    """
    if not plan.steps or search.build_only(plan) is not None:
        for transfer in _TRANSFERS:
            if search.allows(transfer, plan):
                candidate = search.attempt(plan.then(transfer))
                if candidate.works:
                    return candidate
    return search.attempt_once(plan)


class _Leader:
    """The best candidate so far, and its plan without the recipe for transfers."""

    def __init__(self, search: Search, plan: Plan) -> None:
        self._search, self.plan = search, plan
        self._candidate: Candidate | None = None

    def _loses_to(self, challenger: Candidate) -> bool:
        if not self._candidate:
            return True
        if not challenger.works:
            return False
        return not self._candidate.works or challenger.speedup > self._candidate.speedup * NOISE

    def challenge(self, plan: Plan) -> Candidate:
        challenger = _attempt_with_transfers(self._search, plan)
        if self._loses_to(challenger):
            self.plan, self._candidate = plan, challenger
        return challenger

    def challenge_in_each_precision(self, exact: Plan) -> None:
        search, fp16_suffices = self._search, False
        if search.allows(RECIPES["fp16"], exact):
            half = self.challenge(exact.then(RECIPES["fp16"]))
            fp16_suffices = half.works and not half.facts["out_of_range_nodes"]
            # bf16 is no faster and is less precise, so it is only for what fp16 cannot hold.
            if not fp16_suffices and search.allows(RECIPES["bf16"], exact):
                self.challenge(exact.then(RECIPES["bf16"]))
        if not fp16_suffices or search.target.options.keep == "passed":
            self.challenge(exact)
