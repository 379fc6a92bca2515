"""Fuse attention and layer normalization. Two libraries do so, for different exporters."""

from collections import Counter

import numpy as np
import onnx_ir as ir

from onnxd.messages import Build
from onnxd.worker.graph.editing import (
    MICROSOFT,
    Builder,
    integers,
    optional_input,
    producer,
    substitute,
)
from onnxd.worker.graph.masks import may_hold_minus_infinity
from onnxd.worker.graph.protos import MAX_SINGLE_FILE_BYTES
from onnxd.worker.recipes import NothingToDoError, Rewritten, modernize
from onnxd.worker.recipes.score_biases import sum_biases

_FUSED_SUFFIXES = ("Attention", "Normalization", "Gelu", "Embedding")
# The input of either fused operator that is added to the scores.
_ATTENTION_BIAS = 5


def _operator_counts(model: ir.Model) -> Counter[str]:
    return Counter(node.op_type for node in model.graph.all_nodes())


def _fusion_facts(counts_before: Counter[str], model: ir.Model) -> dict[str, object]:
    added = _operator_counts(model) - counts_before
    fused = {
        operator: count for operator, count in added.items() if operator.endswith(_FUSED_SUFFIXES)
    }
    if not fused:
        raise NothingToDoError("it found nothing to fuse")
    return {"fused": fused}


def _restore_flattening(attention: ir.Node) -> None:
    """Put back the Reshape to two axes that fusion drops after attention. A Gemm needs it."""
    result = attention.outputs[0]
    if result.shape is None or len(result.shape) != 2 or not isinstance(result.shape[1], int):
        return
    width, readers = result.shape[1], result.uses()
    result.shape = None
    flat = Builder(attention)("Reshape", result, integers([-1, width]))
    for reader, index in readers:
        reader.replace_input_with(index, flat)


def _zero_masked_rows(attention: ir.Node) -> None:
    """PyTorch gives zeros for a row that may attend to nothing, and the fused kernel gives NaN."""
    if not may_hold_minus_infinity(optional_input(attention, _ATTENTION_BIAS)):
        return
    result = attention.outputs[0]
    guard = ir.node("Where", [None, None, None])
    attention.append(guard)
    substitute(result, guard.outputs[0])
    add, dtype = Builder(guard), result.dtype or ir.DataType.FLOAT
    operands = add("IsNaN", result), add.weight(np.zeros((), dtype.numpy())), result
    for index, operand in enumerate(operands):
        guard.replace_input_with(index, operand)


def _rotate_by_any_position(graph: ir.Graph) -> None:
    """Give each token its own row in the tables of a fused rotary embedding.

    Fusion makes a row for each position from 0 to the largest. The kernel then refuses a negative
    position, and a table with fewer rows than the sequence has tokens, as under padding.
    """
    tables: dict[tuple[ir.Value | None, ...], tuple[ir.Value, ...]] = {}
    for node in list(graph):
        if (node.domain, node.op_type) != (MICROSOFT, "RotaryEmbedding"):
            continue
        cosine = producer(node.inputs[2], "Cos")
        if not (product := cosine and producer(cosine.inputs[0], "MatMul")):
            continue
        positions, frequencies = key = node.inputs[1], product.inputs[1]
        if key not in tables:
            add = Builder(node)
            column = add("Reshape", positions, integers([-1, 1]))
            angles = add("MatMul", add("Cast", column, to=ir.DataType.FLOAT), frequencies)
            rows = add("Range", np.int64(0), add("Size", positions), np.int64(1))
            rows = add("Reshape", rows, add("Shape", positions))
            tables[key] = rows, add("Cos", angles), add("Sin", angles)
        for index, operand in enumerate(tables[key], 1):
            node.replace_input_with(index, operand)


def fuse(model: ir.Model, _: Build) -> Rewritten:
    """Apply onnxscript's fusions, which match the graphs of PyTorch's default exporter."""
    from onnxscript.rewriter.ort_fusions import optimize_for_ort

    from onnxd.worker.graph.epsilons import keeping_epsilons

    model = modernize(model)
    sum_biases(model.graph)
    counts_before = _operator_counts(model)
    with keeping_epsilons():
        model, _counts = optimize_for_ort(model, clear_metadata=True)
    _rotate_by_any_position(model.graph)
    for node in list(model.graph):
        if node.op_type == "MultiHeadAttention":
            _restore_flattening(node)
        if node.op_type in ("MultiHeadAttention", "Attention") and node.domain == MICROSOFT:
            _zero_masked_rows(node)
    return model, _fusion_facts(counts_before, model)


def fuse_classic(model: ir.Model, request: Build) -> Rewritten:
    """Apply ONNX Runtime's fusions, which match traced exports such as Optimum's."""
    from onnxruntime.transformers.fusion_options import FusionOptions
    from onnxruntime.transformers.optimizer import optimize_by_fusion

    weights = (value.const_value for value in model.graph.initializers.values())
    if sum(tensor.nbytes for tensor in weights if tensor is not None) > MAX_SINGLE_FILE_BYTES:
        raise NothingToDoError("this fusion cannot take a model past 2 GB")
    counts_before = _operator_counts(model)
    model_type = request.settings["model_type"]
    options = FusionOptions(model_type)
    # The fused embedding turns the mask into a length, which is wrong for padding on the left.
    options.enable_embed_layer_norm = False
    options.use_raw_attention_mask(True)
    proto = ir.to_proto(ir.external_data.load_to_model(model))
    input_types = {value.name: value.dtype for value in model.graph.inputs}
    fused = optimize_by_fusion(proto, model_type, optimization_options=options)
    fused.topological_sort()
    model = ir.from_proto(fused.model)
    if input_types != {value.name: value.dtype for value in model.graph.inputs}:
        raise NothingToDoError("this fusion would change the model's inputs")
    return model, _fusion_facts(counts_before, model)
