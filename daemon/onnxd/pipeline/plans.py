"""Which candidates to try on each provider, and in what order."""

from __future__ import annotations

from collections.abc import Callable

from onnxd.pipeline import mixed_precision
from onnxd.pipeline.candidate import BASELINE, Candidate, Plan, Step, is_gain
from onnxd.pipeline.search import Search

_FUSABLE = {"LayerNormalization", "Sqrt", "Erf"}
# A replayed CUDA graph repeats the same kernels, on the same shapes, with the same random numbers.
_NOT_REPLAYABLE = {"If", "Loop", "Scan", "NonZero", "NonMaxSuppression", "Unique", "Compress"}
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
        _PROVIDERS[search.provider](search)
    elif search.effort.search:
        search.skip(Plan("search"), "the outputs prove nothing, so only the baseline is offered")
    if searching or not baseline.passed:
        for level in ("extended", "basic", "disabled"):
            needed = not any(candidate.passed for candidate in search.candidates)
            if searching or needed:
                search.attempt(Plan(f"level-{level}", session={"optimization": level}), needed)


def _still_wins(search: Search, plan: Plan) -> bool:
    """New weights in a known architecture start from its last winner, verified in full."""
    if plan.name == BASELINE or (plan.uses("int8") and mixed_precision.obstacle(search)):
        return False
    candidate = search.attempt(plan)
    if candidate.passed and is_gain(candidate.timing):
        search.skip(Plan("search"), "the last winner for this architecture still passes and gains")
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

    tried = [search.attempt(Plan().then("fused", Step("fused")))]
    if reach(tried[0]) < exported.attention_blocks > 0:
        step = Step("fused-classic", {"model_type": "bert"})
        tried.append(search.attempt(Plan().then("fused-classic", step)))
    best = max(tried, key=lambda candidate: (reach(candidate), candidate.speedup))
    return best.plan if best.passed else Plan()


def _extend(search: Search, plan: Plan, longer: Plan) -> Plan:
    return longer if search.attempt(longer).passed else plan


def _cpu(search: Search) -> None:
    operators = search.exported.operators
    plan = _fused(search)
    if plan.steps or operators.keys() & {"Attention", "SkipLayerNormalization"}:
        plan = _extend(
            search, plan, plan.then("unpacked", Step("unpacked"), config=_KEEP_AS_WRITTEN)
        )
    if operators.keys() & {"Gather", "Slice"} and "MatMul" in operators:
        plan = _extend(search, plan, plan.then("sliced", Step("sliced")))
    if "LayerNormalization" in operators and not plan.uses("unpacked"):
        search.attempt(Plan().then("plain-norm", config=_KEEP_AS_WRITTEN))
    if search.exported.precision == "quantized":
        # Without VNNI, int8 weights from elsewhere may saturate; this makes them unsigned.
        search.attempt(Plan().then("unsigned", config={"session.x64quantprecision": "1"}))
    if search.exported.precision == "half":
        search.skip(Plan("fp16"), "the model is already in half precision")
    mixed_precision.explore_int8(search, plan, _KEEP_AS_WRITTEN)


def _cuda(search: Search) -> None:
    exported = search.exported
    plans = [_fused(search)]
    if exported.precision != "float32":
        search.skip(Plan("fp16"), f"the model is already {exported.precision}")
    elif (
        half := search.attempt(plans[0].then("fp16", Step("fp16")))
    ).tried and not half.tried.refusal:
        # Launching kernels hides the gain of fp16 until a CUDA graph removes that cost.
        plans.insert(0, half.plan)
    if "Conv" in exported.operators:
        nhwc = search.attempt(plans[0].then("nhwc", provider_options={"prefer_nhwc": "1"}))
        plans = [nhwc.plan] * bool(nhwc.tried and not nhwc.tried.refusal) + plans
    tensors = all(
        "(" not in port.type and port.type != "string"
        for port in (*exported.inputs, *exported.outputs)
    )
    if not tensors or exported.random_outputs or exported.operators.keys() & _NOT_REPLAYABLE:
        search.skip(
            Plan("cuda-graph"), "its work or its outputs' shapes depend on the input's values"
        )
        return
    for plan in plans:
        search.attempt(
            plan.then("cuda-graph", provider_options={"enable_cuda_graph": "1"}, pinned=True)
        )


_PROVIDERS: dict[str, Callable[[Search], None]] = {"cpu": _cpu, "cuda": _cuda}
