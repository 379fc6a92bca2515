"""Compute in 16 bits wherever the range allows, behind inputs and outputs that keep their types."""

from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from onnxd.messages import Build
from onnxd.runtime.cache import PAST
from onnxd.worker.graph import editing
from onnxd.worker.graph.editing import MICROSOFT, Builder
from onnxd.worker.recipes import NothingToDoError, Rewritten, modernize
from onnxd.worker.recipes.peaks import activation_peaks, finite_peak

FLOAT = ir.DataType.FLOAT
# Other inputs will reach further than those that were watched.
LARGEST, SMALLEST = 65504 / 4, 2.0**-14
_MASKED = np.float32(-30_000)
_FUSED = {
    *("Attention", "MultiHeadAttention", "GroupQueryAttention", "RotaryEmbedding"),
    *("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", "FusedMatMul"),
    *("Gelu", "BiasGelu", "FastGelu", "QuickGelu", "BiasSoftmax"),
}
# These count, rank or place things, or have no float16 kernel on CUDA.
_EXACT = {
    *("Cast", "CastLike", "CumSum", "Range", "TopK", "NonMaxSuppression", "RoiAlign"),
    *("Upsample", "GridSample", "Einsum", "DFT", "STFT", "Det", "Floor", "Ceil", "Round", "Mod"),
}
# Their schemas allow bfloat16, but no kernel takes it.
_NOT_BFLOAT16 = {
    *("BatchNormalization", "Resize", "Clip", "PRelu", "LeakyRelu", "ReduceMax", "ReduceL2"),
    *("Log", "Reciprocal", "LogSoftmax"),
}
_BIAS_INPUT = {
    (MICROSOFT, "Attention"): 5,
    (MICROSOFT, "MultiHeadAttention"): 5,
    (MICROSOFT, "GroupQueryAttention"): 10,
    ("", "Attention"): 3,
}
_PASSES_EPSILON = {"Add", "Clip", "Max", "Sqrt", "Pow", "Reciprocal", "Expand"}


def _is_bias(node: ir.Node, index: int) -> bool:
    return _BIAS_INPUT.get((node.domain, node.op_type)) == index


def _takes_half(node: ir.Node, opset: int, kind: ir.DataType) -> bool:
    if node.op_type.endswith("Normalization") and any(map(editing.is_read, node.outputs[1:3])):
        return False  # Its statistics are float32 whatever its input is.
    if kind == ir.DataType.BFLOAT16 and node.op_type in _NOT_BFLOAT16:
        return False
    if node.domain or node.op_type == "SimplifiedLayerNormalization":
        return node.domain in ("", MICROSOFT) and (not node.domain or node.op_type in _FUSED)
    nested = any(a.type == ir.AttributeType.GRAPH for a in node.attributes.values())
    if nested or node.op_type in _EXACT or "dtype" in node.attributes:
        return False
    if not onnx.defs.has(node.op_type, opset) or "Sequence" in node.op_type:
        return False
    schema = onnx.defs.get_schema(node.op_type, opset)
    return bool(schema.inputs) and any(
        f"tensor({kind.name.lower()})" in i.types for i in schema.inputs
    )


def _long_axes(value: ir.Value) -> int:
    """How many axes of a weight are longer than 1."""
    weight = editing.constant(value)
    return 0 if weight is None else sum(size > 1 for size in weight.shape)


def _out_of_range(peaks: dict[ir.Value, float]) -> set[ir.Value]:
    outside = [value for value, peak in peaks.items() if peak > LARGEST or 0 < peak < SMALLEST]
    # An epsilon is there for inputs that were not seen, so it must reach its division.
    guarded = [v for v in outside if peaks[v] < 1 and v.is_initializer() and not _long_axes(v)]
    for value in guarded:
        following = (n.outputs[0] for n in value.consumers() if n.op_type in _PASSES_EPSILON)
        guarded += [output for output in following if output not in guarded]
    return {*outside, *guarded}


def _choose(
    graph: ir.Graph, peaks: dict[ir.Value, float], kind: ir.DataType
) -> tuple[set[ir.Node], int]:
    """The nodes to compute in 16 bits, and how many the range keeps out of them."""
    outside = _out_of_range(peaks) if kind == ir.DataType.FLOAT16 else set()
    # Masks, positions and sizes come from shapes and integers alone, and stay exact.
    data = {value for value in graph.inputs if value in peaks}
    for value in graph.initializers.values():
        if value in peaks and _long_axes(value) > 1:
            data.add(value)
    chosen, kept = set(), 0
    for node in graph:
        if node.op_type not in ("If", "Loop", "Scan") and not data.intersection(node.inputs):
            continue
        data.update(value for value in node.outputs if value in peaks)
        reads_shape = node.op_type in ("Shape", "Size")
        if not reads_shape and _takes_half(node, graph.opset_imports[""], kind):
            read = (v for index, v in enumerate(node.inputs) if not _is_bias(node, index))
            if outside.intersection([*read, *node.outputs]):
                kept += 1
            else:
                chosen.add(node)
    return chosen, kept


def _halve(value: ir.Value, chosen: set[ir.Node], kind: ir.DataType) -> None:
    """Give each reader of a float32 value the precision that it computes in."""
    producer, uses = value.producer(), list(value.uses())
    half = [u for u in uses if u.node in chosen and not (u.node.op_type == "Resize" and u.idx)]
    if producer in chosen:
        assert producer
        others = [u for u in uses if u not in half and u.node.op_type not in ("Shape", "Size")]
        if others or value.is_graph_output():
            restored = Builder(producer)("Cast", value, to=FLOAT)
            value.type = ir.TensorType(FLOAT)
            editing.substitute(value, restored)
            for use in uses:
                use.node.replace_input_with(use.idx, restored if use in others else value)
            restored.producer().replace_input_with(0, value)  # type: ignore[union-attr]
        value.type = ir.TensorType(kind)
    elif half:
        add, weight = Builder(half[0].node), editing.constant(value)
        if any(_is_bias(*use) for use in half):
            # As minus infinity, a mask would turn a row with nothing left in it into NaN.
            converted = add("Cast", add("Max", value, _MASKED), to=kind)
        elif weight is not None:
            converted = add.weight(weight.astype(kind.numpy()))
        else:
            converted = add("Cast", value, to=kind)
        for use in half:
            use.node.replace_input_with(use.idx, converted)


def _halve_cache(node: ir.Node, kind: ir.DataType) -> None:
    """A cache that is written in place must have the type of its attention."""
    for cast, present in zip(node.inputs[3:5], node.outputs[1:], strict=False):
        past = cast.producer().inputs[0] if cast and cast.producer() else None  # type: ignore[union-attr]
        if (
            node.op_type == "GroupQueryAttention"
            and cast
            and past
            and (past.name or "").startswith(PAST)
        ):
            cast.replace_all_uses_with(past)
            editing.substitute(present.consumers()[0].outputs[0], present)
            past.type = present.type = ir.TensorType(kind)


def to_float16(model: ir.Model, request: Build) -> Rewritten:
    return _convert(model, request, ir.DataType.FLOAT16)


def to_bfloat16(model: ir.Model, request: Build) -> Rewritten:
    return _convert(model, request, ir.DataType.BFLOAT16)


def _convert(model: ir.Model, request: Build, kind: ir.DataType) -> Rewritten:
    model = modernize(model, opset=11)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    graph = model.graph
    watched = Path(request.folder, "float32.onnx")
    editing.save(passes.NameFixPass()(model).model, watched)
    named = activation_peaks(watched, request.libraries, Path(request.bundle.folder))
    for path in watched.parent.glob(f"{watched.name}*"):
        path.unlink()
    computed = [*graph.inputs, *(value for node in graph for value in node.outputs)]
    peaks = {v: named[v.name] for v in computed if v.name in named and editing.is_read(v)}
    for value in graph.initializers.values():
        if (weight := editing.constant(value)) is not None and weight.dtype == np.float32:
            peaks[value] = finite_peak(weight)
    chosen, kept = _choose(graph, peaks, kind)
    if not chosen:
        raise NothingToDoError(
            "its values leave the range of float16" if kept else "nothing in it can use 16 bits"
        )
    for value in (value for node in chosen for value in node.outputs if not editing.is_read(value)):
        value.type = value.shape = None
    for value in peaks:
        _halve(value, chosen, kind)
    for node in chosen:
        _halve_cache(node, kind)
    return model, {"half_nodes": len(chosen), "out_of_range_nodes": kept}
