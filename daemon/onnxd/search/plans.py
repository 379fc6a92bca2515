"""Which candidates to try on each provider, and in what order."""

from __future__ import annotations

from collections.abc import Callable

from onnxd.messages import CPU, CUDA, OPENVINO, TENSORRT
from onnxd.search import gpu_plans, mixed_precision
from onnxd.search.candidate import BASELINE, Candidate, Plan, Step, is_gain
from onnxd.search.search import Search

_FUSABLE = {"LayerNormalization", "Sqrt", "Erf"}
# The first would fuse again what was unpacked; the second would quantize layers kept in float32.
_KEEP_AS_WRITTEN = {
    "optimization.disable_specified_optimizers": "SkipLayerNormFusion;WeightBiasQuantization"
}


def explore(search: Search, last_winner: Plan | None) -> None:
    """Fill `search.candidates`."""
    searching = search.effort.search and search.exported.evidence != "none"
    if searching and last_winner and _still_wins(search, last_winner):
        return
    baseline = search.attempt(Plan(), always=True)
    if searching:
        _PROVIDERS.get(search.session.provider, _exact)(search)
    elif search.effort.search:
        search.skip(Plan("search"), "the outputs prove nothing, so only the baseline is offered")
    # Each level would cost TensorRT a build, and it optimizes the graph by itself anyway.
    searching = searching and search.session.provider != TENSORRT
    if searching or not baseline.passed:
        for level in ("extended", "basic", "disabled"):
            needed = not any(candidate.passed for candidate in search.candidates)
            plan = Plan(f"level-{level}", session={"optimization": level})
            if (searching or needed) and not search.find(plan):
                search.attempt(plan, needed)


def _still_wins(search: Search, plan: Plan) -> bool:
    """New weights in a known architecture start from its last winner, verified in full."""
    if plan.name == BASELINE or (plan.uses("int8") and mixed_precision.obstacle(search)):
        return False
    candidate = search.attempt(plan)
    if plan.uses("int8"):
        candidate = mixed_precision.add_float(search, candidate)
    if candidate.passed and is_gain(candidate.timing):
        search.skip(Plan("search"), "it started from this architecture's last winner")
        return True
    return False


def _fused(search: Search) -> Plan:
    """The plan whose fusion reaches the most attention blocks, or the plain one."""
    exported = search.exported
    if not exported.attention_blocks and not exported.operators.keys() & _FUSABLE:
        search.skip(Plan("fused"), "it has no attention or layer normalization")
        return Plan()

    def reach(candidate: Candidate) -> int:
        return candidate.tried.attention_fused if candidate.passed and candidate.tried else -1

    tried = [search.once(Plan().then("fused", Step("fused")))]
    if reach(tried[0]) < exported.attention_blocks > 0:
        step = Step("fused-classic", {"model_type": "bert"})
        tried.append(search.attempt(Plan().then("fused-classic", step)))
    best = max(tried, key=lambda candidate: (reach(candidate), candidate.speedup))
    return best.plan if best.passed else Plan()


def _extend(search: Search, plan: Plan, longer: Plan) -> Plan:
    return longer if search.once(longer).passed else plan


def _unpacked(plan: Plan) -> Plan:
    return plan.then("unpacked", Step("unpacked"), config=_KEEP_AS_WRITTEN)


def _usual_chain(search: Search) -> list[Plan]:
    """A transformer's exact rewrites, each on the one before, if every block fuses."""
    chain = [Plan().then("fused", Step("fused"))]
    blocks = search.exported.attention_blocks
    made = ((blocks and search.facts(chain[0])) or {}).get("fused", {})
    if not blocks or sum(n for kind, n in made.items() if kind.endswith("Attention")) < blocks:
        return []
    for longer in (_unpacked, lambda plan: plan.then("sliced", Step("sliced"))):
        if search.facts(longer(chain[-1])) is not None:
            chain.append(longer(chain[-1]))
    return chain


def _cpu(search: Search) -> None:
    operators, chain = search.exported.operators, _usual_chain(search)
    # The whole chain nearly always passes, so its parts wait until int8 has had its time.
    if chain and search.attempt(chain[-1]).passed:
        plan = chain[-1]
    else:
        plan = _fused(search)
        if plan.steps or operators.keys() & {"Attention", "SkipLayerNormalization"}:
            plan = _extend(search, plan, _unpacked(plan))
        plan = _sliced(search, plan)
    if "LayerNormalization" in operators and not plan.uses("unpacked"):
        search.attempt(Plan().then("plain-norm", config=_KEEP_AS_WRITTEN))
    if search.exported.precision == "quantized":
        # Without VNNI, int8 weights from elsewhere may saturate; this makes them unsigned.
        search.attempt(Plan().then("unsigned", config={"session.x64quantprecision": "1"}))
    if search.exported.precision == "half":
        search.skip(Plan("fp16"), "the model is already in half precision")
    mixed_precision.explore_int8(search, plan, _KEEP_AS_WRITTEN)
    for part in chain:
        search.once(part)


def _sliced(search: Search, plan: Plan) -> Plan:
    if search.may_slice:
        return _extend(search, plan, plan.then("sliced", Step("sliced")))
    return plan


def _exact(search: Search) -> None:
    _sliced(search, Plan())


def _openvino(search: Search) -> None:
    # It fuses better than the runtime, whose own fused operators it may not take.
    plan = _extend(search, Plan(), Plan("level-disabled", session={"optimization": "disabled"}))
    plan = _sliced(search, plan)
    if "Conv" in search.exported.operators and not search.exported.attention_blocks:
        mixed_precision.explore_int8(search, plan, _KEEP_AS_WRITTEN)
    else:
        search.skip(Plan("int8"), "OpenVINO takes onnxd's int8 convolutions, but not its products")


_PROVIDERS: dict[str, Callable[[Search], None]] = {
    CPU: _cpu,
    CUDA: lambda search: gpu_plans.explore_cuda(search, _fused(search)),
    TENSORRT: gpu_plans.explore_tensorrt,
    OPENVINO: _openvino,
}
