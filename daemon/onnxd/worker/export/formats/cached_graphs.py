"""Graphs with a key-value cache. mobius builds them, and these rewrites suit them to run.py."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from onnxd.messages import DECODER, ENCODER
from onnxd.runtime.cache import IN_PLACE, KEEP, PAST, PRESENT
from onnxd.worker.graph import editing
from onnxd.worker.graph.editing import MICROSOFT, Builder, integers

_STATES = "encoder_hidden_states"


def build(
    folder: Path, is_plain: bool, has_encoder: bool, epsilon: float | None
) -> dict[str, ir.Model]:
    """A plain decoder has only standard attention, whose cache is copied at every step."""
    import mobius

    with warnings.catch_warnings(action="ignore"):
        # Its fusion for the CPU loses T5's position bias.
        provider = "default" if is_plain or has_encoder else "cpu"
        package = mobius.build(str(folder), execution_provider=provider, dtype="f32")
    models = {DECODER: package["decoder" if has_encoder else "model"]}
    decoder = models[DECODER].graph
    decoder.inputs[0].name = "input_ids"
    _keep_only_the_past(decoder)
    if has_encoder:
        models[ENCODER] = package["encoder"]
        _project_once(models[ENCODER].graph, decoder)
    if not is_plain:
        _attend_in_place(decoder)
    _slice_before_the_head(decoder)
    for model in models.values():
        for node in list(model.graph):
            if node.op_type == "Attention" and not any(node.inputs[3:]):
                _as_multi_head(node)
            elif epsilon and node.op_type in ("LayerNormalization", "SkipLayerNormalization"):
                node.attributes.add(ir.AttrFloat32("epsilon", epsilon))  # It guesses BART's.
        passes.ClearMetadataAndDocStringPass()(editing.tidy(model))
        model.graph.name = "main_graph"  # It holds a path.
    readers = {node.op_type for own in _pasts(decoder) for node in own.consumers()}
    if readers == {"GroupQueryAttention"}:
        models[DECODER].metadata_props[IN_PLACE] = "1"
    return models


def _pasts(decoder: ir.Graph) -> list[ir.Value]:
    return [own for own in decoder.inputs if (own.name or "").startswith(PAST)]


def _keep_only_the_past(decoder: ir.Graph) -> None:
    for value in [own for own in decoder.inputs if not own.uses()]:
        decoder.inputs.remove(value)
    if any(not (own.name or "").endswith((".key", ".value")) for own in _pasts(decoder)):
        raise ValueError("its state is not one of keys and values")
    kept = {"logits", *((own.name or "").replace(PAST, PRESENT) for own in _pasts(decoder))}
    for value in [own for own in decoder.outputs if own.name not in kept]:
        decoder.outputs.remove(value)


def _project_once(encoder: ir.Graph, decoder: ir.Graph) -> None:
    """Move the keys and values of cross-attention from every step into the encoder."""
    encoder.inputs[0].name = "prompt"
    states = next(own for own in decoder.inputs if own.name == _STATES)
    moved: dict[Any, Any] = {states: encoder.outputs.pop()}
    encoder.append(end := ir.node("Identity", [moved[states]]))
    add = Builder(end)
    for node in list(decoder):
        if not moved.keys() & {*node.inputs}:
            continue
        if node.op_type != "Attention":
            operands = (moved.get(own) or editing.constant(own) for own in node.inputs)
            moved[node.outputs[0]] = add(node.op_type, *operands, **node.attributes)
            continue
        heads = node.attributes["kv_num_heads"].as_int()
        for index in (1, 2):
            rows = add("Reshape", moved[node.inputs[index]], integers([0, 0, heads, -1]))
            made = add("Transpose", rows, perm=[0, 2, 1, 3])
            shape = ir.Shape(["batch", heads, "prompt", "head_size"])
            given = ir.val(f"cross.{len(encoder.outputs)}", ir.DataType.FLOAT, shape)
            made.name, made.type, made.shape = given.name, given.type, shape
            encoder.outputs.append(made)
            decoder.inputs.append(given)
            node.replace_input_with(index, given)
    decoder.remove([own.producer() for own in moved if own is not states], safe=True)
    decoder.inputs.remove(states)


def _replace(old: ir.Node, kind: str, inputs: list[Any], outputs: int, **attributes: Any) -> None:
    attributes |= {"num_heads": old.attributes["q_num_heads"].as_int()}
    attributes |= {key: old.attributes[key] for key in old.attributes.keys() & {"scale", "softcap"}}
    new = ir.node(kind, inputs, attributes, domain=MICROSOFT, num_outputs=outputs)
    assert old.graph is not None
    old.graph.insert_before(old, new)
    for before, after in zip(old.outputs, new.outputs, strict=False):
        editing.substitute(before, after)
    old.graph.remove(old, safe=True)


def _as_multi_head(node: ir.Node) -> None:
    """That operator takes keys that are already laid out by head, and has a tiled kernel."""
    _replace(node, "MultiHeadAttention", list(node.inputs[:3]), 1)


def _attend_in_place(decoder: ir.Graph) -> None:
    blocks = [node for node in decoder if node.op_type == "Attention" and any(node.inputs[4:6])]
    if not blocks:
        return
    if not (mask := next((own for own in decoder.inputs if own.name == "attention_mask"), None)):
        mask = ir.val("attention_mask", ir.DataType.INT64, ir.Shape(["batch", "total"]))
        decoder.inputs.insert(1, mask)
    add = Builder(decoder[0])
    total, new = (add("Shape", own, start=1) for own in (mask, decoder.inputs[0]))
    last = add("Sub", add("ReduceSum", mask, integers([1]), keepdims=0), np.int64(1))
    lengths = [add("Cast", own, to=ir.DataType.INT32) for own in (last, add("Squeeze", total))]
    for node in blocks:
        query, key, value, bias, *past = node.inputs[:6]
        inputs = [query, key, value, *past, *lengths, *[None, None, None, bias] * bool(bias)]
        heads = node.attributes["kv_num_heads"].as_int()
        _replace(node, "GroupQueryAttention", inputs, 3, kv_num_heads=heads)
    # A buffer's size no longer tells how many tokens it holds.
    for node in [
        own for past in _pasts(decoder) for own in past.consumers() if own.op_type == "Shape"
    ]:
        editing.substitute(node.outputs[0], add("Sub", total, new))
        decoder.remove(node, safe=True)


def _slice_before_the_head(decoder: ir.Graph) -> None:
    """The new input is optional, so a caller that does not know it gets every position."""
    logits, head = decoder.outputs[0], decoder.outputs[0].producer()
    while head and head.op_type != "MatMul":
        head = next(own for own in head.inputs if own and editing.constant(own) is None).producer()
    assert head and logits.shape
    add = Builder(head)
    keep = add.weight(integers([0]))
    keep.name = KEEP
    decoder.inputs.append(keep)
    last = add("Slice", head.inputs[0], keep, integers([2**62]), integers([1]))
    head.replace_input_with(0, last)
    for node in list(decoder)[list(decoder).index(head) :]:
        shape = node.outputs[0].shape
        node.outputs[0].shape = (
            ir.Shape([shape[0], "kept", shape[2]]) if node.outputs[0] is logits and shape else None
        )
