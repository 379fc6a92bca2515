"""Which candidates to try on CUDA and on TensorRT."""

from __future__ import annotations

import re

from onnxd.search.candidate import NOISE, Candidate, Plan, Step
from onnxd.search.search import Search

# A replayed CUDA graph repeats the same kernels, on the same shapes, with the same random numbers.
_NOT_REPLAYABLE = {"If", "Loop", "Scan", "NonZero", "NonMaxSuppression", "Unique", "Compress"}
_CONVOLUTION_SETTINGS = {
    "nhwc": {"prefer_nhwc": "1"},
    "conv-bias": {"fuse_conv_bias": "1"},
    "conv-heuristic": {"cudnn_conv_algo_search": "HEURISTIC"},
}
# The kernels that may run: flash, memory-efficient, cuDNN's, and the unfused one.
_ATTENTION_SETTINGS = {"cudnn-attention": {"sdpa_kernel": str(1 + 2 + 8 + 16)}}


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
    if plan.steps and search.facts(plan) is None:
        return search.once(plan)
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
    return search.once(plan)


def _better(one: Candidate, other: Candidate) -> Candidate:
    gains = not _works(one) or other.speedup > one.speedup * NOISE
    return other if _works(other) and gains else one


def _in_best_precision(search: Search, exact: Plan) -> Candidate:
    if (precision := search.exported.precision) != "float32":
        search.skip(Plan("fp16"), f"the model is already {precision}")
        return _with_transfers(search, exact)
    best = _with_transfers(search, exact.then("fp16", Step("fp16")))
    # bf16 is no faster and is less precise, so it is only for what fp16 cannot hold.
    if out_of_range := not _works(best) or best.facts["out_of_range_nodes"]:
        best = _better(best, _with_transfers(search, exact.then("bf16", Step("bf16"))))
    if out_of_range or search.options.keep == "passed":
        best = _better(best, _with_transfers(search, exact))
    return best


def explore_cuda(search: Search, exact: Plan) -> None:
    exported, best = search.exported, _in_best_precision(search, exact)
    if search.may_slice:
        # Slicing has to reach the projections. The runtime fuses the layer norms again.
        unpacked = exact.then("unpacked", Step("unpacked"))
        base = unpacked if exact.steps and search.facts(unpacked) is not None else exact
        if search.facts(sliced := base.then("sliced", Step("sliced"))) is not None:
            best = _better(best, _in_best_precision(search, sliced))
    changes = _CONVOLUTION_SETTINGS if "Conv" in exported.operators else {}
    changes = changes | (_ATTENTION_SETTINGS if exported.attention_blocks else {})
    for name, options in changes.items():
        # Channels first, the fused kernel may add what an earlier run left in its output.
        if name == "conv-bias" and "prefer_nhwc" not in best.plan.session.get(
            "provider_options", {}
        ):
            continue
        best = _better(best, search.attempt(best.plan.then(name, provider_options=options)))


def explore_tensorrt(search: Search) -> None:
    plan = Plan()
    if search.exported.precision == "float32":
        options = {"trt_fp16_enable": "True", "trt_layer_norm_fp32_fallback": "True"}
        if _works(half := search.attempt(plan.then("fp16", provider_options=options))):
            plan = half.plan
    if _travels(search):
        search.attempt(plan.then("pinned", pinned=True))
