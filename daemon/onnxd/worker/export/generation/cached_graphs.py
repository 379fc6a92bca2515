"""Rewrites that suit a decoder with standard attention, and its encoder, to run.py."""

from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from onnxd.messages import DECODER
from onnxd.runtime.cache import IN_PLACE, KEEP, PAST
from onnxd.worker.graph import editing
from onnxd.worker.graph.editing import MICROSOFT, Builder, integers


def finish(models: dict[str, ir.Model], is_plain: bool) -> None:
    """With `is_plain`, the decoder keeps standard attention, and copies its cache at every step."""
    decoder = models[DECODER].graph
    if not is_plain:
        _update_cache_in_place(decoder)
    _slice_before_the_head(decoder)
    for model in models.values():
        for node in list(model.graph):
            if node.op_type == "Attention" and not any(node.inputs[3:]):
                # MultiHeadAttention takes keys that are laid out by head, and has a tiled kernel.
                _replace_attention(node, "MultiHeadAttention", list(node.inputs[:3]), 1)
        passes.ClearMetadataAndDocStringPass()(editing.tidy(model))
        model.graph.name = "main_graph"  # mobius names the graph after a local path.
    readers = {node.op_type for node in _cache_readers(decoder)}
    if readers - {"TensorScatter"} == {"GroupQueryAttention"}:
        models[DECODER].metadata_props[IN_PLACE] = "1"


def cache_inputs(decoder: ir.Graph) -> list[ir.Value]:
    return [value for value in decoder.inputs if (value.name or "").startswith(PAST)]


def _cache_readers(decoder: ir.Graph) -> list[ir.Node]:
    return [node for value in cache_inputs(decoder) for node in value.consumers()]


def _replace_attention(
    old: ir.Node, op_type: str, inputs: list[Any], num_outputs: int, **attributes: Any
) -> None:
    attributes["num_heads"] = old.attributes["q_num_heads"].as_int()
    for key in ("scale", "softcap"):
        if key in old.attributes:
            attributes[key] = old.attributes[key]
    new = ir.node(op_type, inputs, attributes, domain=MICROSOFT, num_outputs=num_outputs)
    assert old.graph is not None
    old.graph.insert_before(old, new)
    for before, after in zip(old.outputs, new.outputs, strict=False):
        editing.substitute(before, after)
    old.graph.remove(old, safe=True)


def _update_cache_in_place(decoder: ir.Graph) -> None:
    """Use GroupQueryAttention, which can write into a cache of a fixed size."""
    blocks = [node for node in decoder if node.op_type == "Attention" and any(node.inputs[4:6])]
    if not blocks:
        return
    mask = next((value for value in decoder.inputs if value.name == "attention_mask"), None)
    if mask is None:
        mask = ir.val("attention_mask", ir.DataType.INT64, ir.Shape(["batch", "total"]))
        decoder.inputs.insert(1, mask)
    add = Builder(decoder[0])
    total_length = add("Shape", mask, start=1)
    new_length = add("Shape", decoder.inputs[0], start=1)
    last_position = add("Sub", add("ReduceSum", mask, integers([1]), keepdims=0), np.int64(1))
    lengths = [
        add("Cast", length, to=ir.DataType.INT32)
        for length in (last_position, add("Squeeze", total_length))
    ]
    for node in blocks:
        query, key, value, bias, *past = node.inputs[:6]
        inputs = [query, key, value, *past, *lengths]
        if bias is not None:
            inputs += [None, None, None, bias]  # No rotary cosines, sines or positions.
        heads = node.attributes["kv_num_heads"].as_int()
        _replace_attention(node, "GroupQueryAttention", inputs, 3, kv_num_heads=heads)
    past_length = add("Sub", total_length, new_length)
    for node in _cache_readers(decoder):
        if node.op_type == "Shape":  # The cache's shape no longer tells how many tokens it holds.
            editing.substitute(node.outputs[0], past_length)
            decoder.remove(node, safe=True)
        elif node.op_type == "Concat":  # The inputs that a convolution has had.
            decoder.opset_imports[""] = 24  # The first that has TensorScatter.
            written = Builder(node)("TensorScatter", *node.inputs, past_length, axis=2)
            editing.substitute(node.outputs[0], written)
            decoder.remove(node, safe=True)


def _slice_before_the_head(decoder: ir.Graph) -> None:
    """Add an input that gives the first position to compute logits for.

    The input is optional, so a caller that omits it gets every position.
    """
    logits = decoder.outputs[0]
    head = logits.producer()
    while head and head.op_type != "MatMul":
        activations = (value for value in head.inputs if value and editing.constant(value) is None)
        head = next(activations).producer()
    assert head and logits.shape
    add = Builder(head)
    first_position = add.weight(integers([0]))
    first_position.name = KEEP
    decoder.inputs.append(first_position)
    kept = add("Slice", head.inputs[0], first_position, integers([2**62]), integers([1]))
    head.replace_input_with(0, kept)
    # The slice changes every shape from the head on.
    nodes = list(decoder)
    for node in nodes[nodes.index(head) :]:
        if node.outputs[0] is not logits:
            node.outputs[0].shape = None
    logits.shape = ir.Shape([logits.shape[0], "kept", logits.shape[2]])
