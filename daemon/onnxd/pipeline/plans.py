"""Which candidates to try on each provider, and in what order."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace

from onnxd.messages import CPU, CUDA, OPENVINO, TENSORRT
from onnxd.pipeline import mixed_precision
from onnxd.pipeline.candidate import BASELINE, NOISE, Candidate, Plan, Step, is_gain
from onnxd.pipeline.search import Search

# Seen twice, a gain of this size needs less timing to stand clear of the noise.
_CLEAR_GAIN = 1.25
_FUSABLE = {"LayerNormalization", "Sqrt", "Erf"}
# A replayed CUDA graph repeats the same kernels, on the same shapes, with the same random numbers.
_NOT_REPLAYABLE = {"If", "Loop", "Scan", "NonZero", "NonMaxSuppression", "Unique", "Compress"}
# The first would fuse again what was unpacked; the second would quantize layers kept in float32.
_KEEP_AS_WRITTEN = {
    "optimization.disable_specified_optimizers": "SkipLayerNormFusion;WeightBiasQuantization"
}
_CONVOLUTION_SETTINGS = {
    "nhwc": {"prefer_nhwc": "1"},
    "conv-bias": {"fuse_conv_bias": "1"},
    "conv-heuristic": {"cudnn_conv_algo_search": "HEURISTIC"},
}
_ATTENTION_SETTINGS = {"cudnn-attention": {"sdpa_kernel": "8"}}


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
            known = any(c.plan.name == f"level-{level}" for c in search.candidates)
            if (searching or needed) and not known:
                search.attempt(Plan(f"level-{level}", session={"optimization": level}), needed)


def _still_wins(search: Search, plan: Plan) -> bool:
    """New weights in a known architecture start from its last winner, verified in full."""
    if plan.name == BASELINE or (plan.uses("int8") and mixed_precision.obstacle(search)):
        return False
    candidate = search.attempt(plan)
    if plan.uses("int8"):
        candidate = mixed_precision.add_float(search, candidate)
    if candidate.passed and is_gain(candidate.timing):
        if candidate.speedup > _CLEAR_GAIN:
            search.effort = replace(search.effort, prove=search.effort.prove / 3)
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
    plan = _sliced(search, plan)
    if "LayerNormalization" in operators and not plan.uses("unpacked"):
        search.attempt(Plan().then("plain-norm", config=_KEEP_AS_WRITTEN))
    if search.exported.precision == "quantized":
        # Without VNNI, int8 weights from elsewhere may saturate; this makes them unsigned.
        search.attempt(Plan().then("unsigned", config={"session.x64quantprecision": "1"}))
    if search.exported.precision == "half":
        search.skip(Plan("fp16"), "the model is already in half precision")
    mixed_precision.explore_int8(search, plan, _KEEP_AS_WRITTEN)


def _travels(search: Search) -> bool:
    """Whether every input and output is a plain array, which pinned memory can hold."""
    ports = (*search.exported.inputs, *search.exported.outputs)
    return all(re.fullmatch(r"bool|u?int(8|16|32|64)|float(16|32|64)", p.type) for p in ports)


def _works(candidate: Candidate) -> bool:
    """It gives the answers, although it may have been too slow to be worth judging."""
    refused = candidate.quality and candidate.quality.refusal
    return bool(candidate.tried and not candidate.tried.refusal and not refused)


def _with_transfers(search: Search, plan: Plan) -> Candidate:
    """The plan in the quickest way that works: launches and copies hide every other gain."""
    exported = search.exported
    if _travels(search):
        if exported.random_outputs or exported.operators.keys() & _NOT_REPLAYABLE:
            search.skip(Plan("cuda-graph"), "its work depends on chance or on its inputs' values")
        else:
            options = {"enable_cuda_graph": "1"}
            found = search.attempt(plan.then("cuda-graph", provider_options=options, pinned=True))
            if _works(found):
                return found
        if _works(found := search.attempt(plan.then("pinned", pinned=True))):
            return found
    tried = (candidate for candidate in search.candidates if candidate.plan == plan)
    return next(tried, None) or search.attempt(plan)


def _cuda(search: Search) -> None:
    exported, exact = search.exported, _fused(search)
    best = None
    if exported.precision == "float32":
        best = _with_transfers(search, exact.then("fp16", Step("fp16")))
    else:
        search.skip(Plan("fp16"), f"the model is already {exported.precision}")
    if best is None or not _works(best) or search.options.keep == "passed":
        full = _with_transfers(search, exact)
        best = best if best and _works(best) else full
    changes = _CONVOLUTION_SETTINGS if "Conv" in exported.operators else {}
    changes = changes | (_ATTENTION_SETTINGS if exported.attention_blocks else {})
    for name, options in changes.items():
        found = search.attempt(best.plan.then(name, provider_options=options))
        if _works(found) and found.speedup > best.speedup * NOISE:
            best = found


def _tensorrt(search: Search) -> None:
    plan = Plan()
    if search.exported.precision == "float32":
        options = {"trt_fp16_enable": "True", "trt_layer_norm_fp32_fallback": "True"}
        if _works(half := search.attempt(plan.then("fp16", provider_options=options))):
            plan = half.plan
    if _travels(search):
        search.attempt(plan.then("pinned", pinned=True))


def _sliced(search: Search, plan: Plan) -> Plan:
    operators = search.exported.operators
    if operators.keys() & {"Gather", "Slice"} and "MatMul" in operators:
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
    CUDA: _cuda,
    TENSORRT: _tensorrt,
    OPENVINO: _openvino,
}
