"""Graphs with a key-value cache from mobius, corrected where it departs from the source."""

import copy
import tempfile
import warnings
from collections.abc import Iterable
from typing import Any
from unittest import mock

import numpy as np
import onnx_ir as ir
import torch
import transformers

from onnxd.messages import DECODER, ENCODER, WORK
from onnxd.runtime.cache import PAST, PRESENT
from onnxd.worker.export.generation.cached_graphs import cache_inputs
from onnxd.worker.export.generation.language_model import LanguageModel
from onnxd.worker.graph import editing
from onnxd.worker.graph.editing import Builder, integers

_ENCODER_STATES = "encoder_hidden_states"


def build(source: LanguageModel, is_plain: bool) -> dict[str, ir.Model]:
    """With `is_plain`, mobius fuses no attention."""
    package = _package(source, is_plain)
    for model in package.values():
        for name, weight in model.graph.initializers.items():
            if weight.const_value is None:
                raise ValueError(f"mobius builds it with a weight that the source lacks, {name}")
    models = {DECODER: package["decoder" if source.has_encoder else "model"]}
    decoder = models[DECODER].graph
    decoder.inputs[0].name = "input_ids"
    _remove_unneeded_ports(decoder)
    # mobius rounds what multiplies each token's embedding, as in Gemma.
    if scale := getattr(source.model.get_input_embeddings(), "embed_scale", None):
        _set_embedding_scale(decoder, float(scale))
    if source.has_encoder:
        models[ENCODER] = package["encoder"]
        _move_cross_projections(models[ENCODER].graph, decoder)
    _set_epsilon(models.values(), source.model)
    return models


def _package(source: LanguageModel, is_plain: bool) -> Any:
    import mobius
    from mobius.models.gemma import Gemma2TextModel

    def has_window(_: Any, layer: int) -> bool:
        return bool(source.config.layer_types[layer] == "sliding_attention")

    with (
        tempfile.TemporaryDirectory(dir=WORK) as folder,
        warnings.catch_warnings(action="ignore"),
        # mobius gives Gemma 2's window to the odd layers, where the source has it on the even ones.
        mock.patch.object(Gemma2TextModel, "_is_local", has_window, create=True),
    ):
        _save(source.model, folder)
        # mobius's fusion for the CPU loses T5's position bias.
        provider = "default" if is_plain or source.has_encoder else "cpu"
        return mobius.build(folder, execution_provider=provider, dtype="f32")


def _save(model: Any, folder: str) -> None:
    """An adapter may have been merged into the model, and mobius reads only safetensors."""
    # transformers loads some generation settings that it refuses to save.
    generation, model.generation_config = model.generation_config, transformers.GenerationConfig()
    try:
        model.save_pretrained(folder)
    finally:
        model.generation_config = generation
    rope = getattr(model.config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "dynamic" and not rope.get("alpha"):
        # mobius would scale from the first token, and transformers does only past the context.
        config = copy.deepcopy(model.config)
        del config.rope_parameters["factor"]
        config.rope_parameters["rope_type"] = "default"
        config.save_pretrained(folder)


def _set_epsilon(models: Iterable[ir.Model], source: torch.nn.Module) -> None:
    """For BART, mobius guesses that of the layer norms."""
    epsilons = {layer.eps for layer in source.modules() if isinstance(layer, torch.nn.LayerNorm)}
    if len(epsilons) != 1:
        return
    (epsilon,) = epsilons
    for model in models:
        for node in model.graph:
            if node.op_type in ("LayerNormalization", "SkipLayerNormalization"):
                node.attributes.add(ir.AttrFloat32("epsilon", epsilon))


def _set_embedding_scale(decoder: ir.Graph, scale: float) -> None:
    for lookup in decoder.inputs[0].consumers():
        if lookup.op_type != "Gather":
            continue
        for node in lookup.outputs[0].consumers():
            if node.op_type == "Mul" and node.inputs[0] is lookup.outputs[0]:
                node.replace_input_with(1, Builder(node).weight(np.array(scale, np.float32)))


def _remove_unneeded_ports(decoder: ir.Graph) -> None:
    """Remove unused inputs, and every output but the logits and the updated cache."""
    for value in list(decoder.inputs):
        if not value.uses():
            decoder.inputs.remove(value)
    cache_names = [value.name or "" for value in cache_inputs(decoder)]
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
