"""Graphs with a key-value cache. mobius builds them, and these rewrites suit them to run.py."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from onnxd.messages import DECODER, ENCODER
from onnxd.runtime.cache import IN_PLACE, KEEP, PAST, PRESENT
from onnxd.worker.graph import editing
from onnxd.worker.graph.editing import MICROSOFT, Builder, integers

_ENCODER_STATES = "encoder_hidden_states"


@dataclass(frozen=True)
class SourceFacts:
    """Facts about the source that mobius guesses or rounds."""

    # That of the layer norms, if they all have the same.
    epsilon: float | None
    # What multiplies each token's embedding, as in Gemma.
    embedding_scale: float | None
    # For each layer, "sliding_attention" or another kind. Empty if the source names none.
    layer_types: tuple[str, ...]


def build(
    folder: Path, is_plain: bool, has_encoder: bool, facts: SourceFacts
) -> dict[str, ir.Model]:
    """With `is_plain`, the decoder has standard attention, which copies the cache at every step."""
    import mobius
    from mobius.models.gemma import Gemma2TextModel

    def has_window(_: Any, layer: int) -> bool:
        return facts.layer_types[layer] == "sliding_attention"

    # mobius gives Gemma 2's window to the odd layers, where the source has it on the even layers.
    right_windows = mock.patch.object(Gemma2TextModel, "_is_local", has_window, create=True)
    with warnings.catch_warnings(action="ignore"), right_windows:
        # mobius's fusion for the CPU loses T5's position bias.
        provider = "default" if is_plain or has_encoder else "cpu"
        package = mobius.build(str(folder), execution_provider=provider, dtype="f32")
    models = {DECODER: package["decoder" if has_encoder else "model"]}
    decoder = models[DECODER].graph
    for name, weight in decoder.initializers.items():
        if weight.const_value is None:
            raise ValueError(f"mobius builds it with a weight that the source lacks, {name}")
    decoder.inputs[0].name = "input_ids"
    _remove_unneeded_ports(decoder)
    if facts.embedding_scale:
        _set_embedding_scale(decoder, facts.embedding_scale)
    if has_encoder:
        models[ENCODER] = package["encoder"]
        _move_cross_projections(models[ENCODER].graph, decoder)
    if not is_plain:
        _update_cache_in_place(decoder)
    _slice_before_the_head(decoder)
    epsilon = facts.epsilon
    for model in models.values():
        for node in list(model.graph):
            if node.op_type == "Attention" and not any(node.inputs[3:]):
                # MultiHeadAttention takes keys that are laid out by head, and has a tiled kernel.
                _replace_attention(node, "MultiHeadAttention", list(node.inputs[:3]), 1)
            elif epsilon and node.op_type in ("LayerNormalization", "SkipLayerNormalization"):
                # For BART, mobius guesses the epsilon.
                node.attributes.add(ir.AttrFloat32("epsilon", epsilon))
        passes.ClearMetadataAndDocStringPass()(editing.tidy(model))
        model.graph.name = "main_graph"  # mobius names the graph after a local path.
    if {node.op_type for node in _cache_readers(decoder)} == {"GroupQueryAttention"}:
        models[DECODER].metadata_props[IN_PLACE] = "1"
    return models


def _set_embedding_scale(decoder: ir.Graph, scale: float) -> None:
    for lookup in decoder.inputs[0].consumers():
        if lookup.op_type != "Gather":
            continue
        for node in lookup.outputs[0].consumers():
            if node.op_type == "Mul" and node.inputs[0] is lookup.outputs[0]:
                node.replace_input_with(1, Builder(node).weight(np.array(scale, np.float32)))


def _cache_inputs(decoder: ir.Graph) -> list[ir.Value]:
    return [value for value in decoder.inputs if (value.name or "").startswith(PAST)]


def _cache_readers(decoder: ir.Graph) -> list[ir.Node]:
    return [node for value in _cache_inputs(decoder) for node in value.consumers()]


def _remove_unneeded_ports(decoder: ir.Graph) -> None:
    """Remove unused inputs, and every output but the logits and the updated cache."""
    for value in list(decoder.inputs):
        if not value.uses():
            decoder.inputs.remove(value)
    cache_names = [value.name or "" for value in _cache_inputs(decoder)]
    if not all(name.endswith((".key", ".value")) for name in cache_names):
        raise ValueError("its state is not one of keys and values")
    needed = {"logits", *(name.replace(PAST, PRESENT) for name in cache_names)}
    for value in list(decoder.outputs):
        if value.name not in needed:
            decoder.outputs.remove(value)


def _move_cross_projections(encoder: ir.Graph, decoder: ir.Graph) -> None:
    """Compute the keys and values of cross-attention once, in the encoder, not at every step."""
    encoder.inputs[0].name = "prompt"
    states = next(value for value in decoder.inputs if value.name == _ENCODER_STATES)
    # For each of the decoder's values that has moved, its counterpart in the encoder.
    moved: dict[Any, Any] = {states: encoder.outputs.pop()}
    last_node = ir.node("Identity", [moved[states]])
    encoder.append(last_node)
    add = Builder(last_node)
    for node in list(decoder):
        if not any(value in moved for value in node.inputs):
            continue
        if node.op_type != "Attention":
            operands = (moved.get(value) or editing.constant(value) for value in node.inputs)
            moved[node.outputs[0]] = add(node.op_type, *operands, **node.attributes)
            continue
        heads = node.attributes["kv_num_heads"].as_int()
        for index in (1, 2):  # The keys, then the values.
            split = add("Reshape", moved[node.inputs[index]], integers([0, 0, heads, -1]))
            output = add("Transpose", split, perm=[0, 2, 1, 3])
            shape = ir.Shape(["batch", heads, "prompt", "head_size"])
            new_input = ir.val(f"cross.{len(encoder.outputs)}", ir.DataType.FLOAT, shape)
            output.name, output.type, output.shape = new_input.name, new_input.type, shape
            encoder.outputs.append(output)
            decoder.inputs.append(new_input)
            node.replace_input_with(index, new_input)
    decoder.remove([value.producer() for value in moved if value is not states], safe=True)
    decoder.inputs.remove(states)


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
    # The cache's shape no longer tells how many tokens it holds.
    for node in _cache_readers(decoder):
        if node.op_type == "Shape":
            editing.substitute(node.outputs[0], add("Sub", total_length, new_length))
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
