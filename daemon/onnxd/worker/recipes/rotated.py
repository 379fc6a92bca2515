"""Quantize a generator's products without calibration, after a rotation that spreads outliers.

A product's input is cut into blocks of channels, and each block is multiplied by an orthogonal
matrix. The weights are multiplied by the inverse, so the result is the same.
docs/generation.md compares the two recipes, int8-rotated and int8-blocks.
"""

import functools
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import onnx_ir as ir

from onnxd.messages import Build
from onnxd.worker import tasks
from onnxd.worker.graph import editing
from onnxd.worker.graph.editing import MICROSOFT, Builder, integers
from onnxd.worker.recipes import NothingToDoError, Rewritten
from onnxd.worker.recipes.int8_matmul import Products, find_products
from onnxd.worker.recipes.int8_weights import round_weights
from onnxd.worker.recipes.quantizer import TARGET_GROUP_COUNT, Layer, Quantizer
from onnxd.worker.reference.probes import load_rules
from onnxd.worker.samples.batches import Batch, read_batches
from onnxd.worker.values import Array

# How finely a product is scaled.
Form = Literal["per-token", "blockwise"]

_WEIGHTS_PER_SCALE = 64
_ROTATION_SIZES = (64, 32, 16)


@functools.cache
def _hadamard(size: int) -> Array:
    """A Hadamard matrix with random signs, which spread an offset common to all channels."""
    matrix = functools.reduce(np.kron, [np.array([[1, 1], [1, -1]])] * (size.bit_length() - 1))
    signs = np.random.default_rng(0).choice([-1, 1], (size, 1))
    return np.asarray(matrix * signs / np.sqrt(size), np.float32)


def _rotate(add: Builder, activation: ir.Value, weight: Array) -> tuple[ir.Value, Array]:
    size = next((size for size in _ROTATION_SIZES if len(weight) % size == 0), None)
    if size is None or editing.rank(activation) not in (3, None):
        return activation, weight
    blocks = add("Reshape", activation, integers([0, 0, -1, size]))
    rotated_blocks = add("MatMul", blocks, _hadamard(size))
    rotated = add("Reshape", rotated_blocks, integers([0, 0, -1]))
    rotated_weight = _hadamard(size).T @ weight.reshape(-1, size, weight.shape[1])
    return rotated, rotated_weight.reshape(weight.shape)


def _blockwise_product(add: Builder, activation: ir.Value, weight: Array) -> ir.Value:
    """An int8 product with a scale for each block of weights and of activations."""
    inputs, outputs = weight.shape
    padded = np.pad(weight.T, ((0, 0), (0, -inputs % _WEIGHTS_PER_SCALE)))
    blocks = padded.reshape(outputs, -1, _WEIGHTS_PER_SCALE)
    # int8 reaches -128 but only +127, so each block's largest magnitude is mapped to -128.
    extremes = np.take_along_axis(blocks, np.abs(blocks).argmax(-1)[..., None], -1)
    scales = extremes / -128
    scales[scales == 0] = 1
    quantized = (np.rint(blocks / scales) + 128).clip(0, 255).astype(np.uint8)
    layout = {"K": inputs, "N": outputs, "bits": 8, "block_size": _WEIGHTS_PER_SCALE}
    operands = (activation, quantized, scales[..., 0])
    return add(f"{MICROSOFT}.MatMulNBits", *operands, **layout, accuracy_level=4)


def _per_token_product(add: Builder, activation: ir.Value, weight: Array) -> ir.Value:
    """An int8 product with a scale for each column of weights and for each token."""
    token_peak = add("ReduceMax", add("Abs", activation), integers([-1]))
    token_peak = add("Max", token_peak, np.float32(1e-30))
    int8_weight, weight_scales = round_weights(weight)
    scale, zero_point = np.float32(1 / 127), np.uint8(128)
    quantized = add("QuantizeLinear", add("Div", activation, token_peak), scale, zero_point)
    operands = (quantized, int8_weight, scale, weight_scales, zero_point)
    return add("Mul", add(f"{MICROSOFT}.MatMulIntegerToFloat", *operands), token_peak)


def _producer_type(value: ir.Value) -> str:
    """The operator that computes the value, looking through slices."""
    node = value.producer()
    if node and node.op_type == "Slice" and node.inputs[0]:
        return _producer_type(node.inputs[0])
    return node.op_type if node else ""


def _result_and_bias(node: ir.Node, width: int) -> tuple[ir.Value, Array]:
    """The product's result after its bias is added, and that bias. No bias counts as zeros."""
    reader = editing.sole_reader(node.outputs[0])
    if reader and reader.op_type == "Add":
        bias = editing.constant(reader.inputs[1])
        if bias is not None and bias.shape == (width,):
            return reader.outputs[0], bias
    return node.outputs[0], np.zeros(width, np.float32)


def _split(add: Builder, joined: ir.Value, widths: list[int]) -> Sequence[ir.Value]:
    if len(widths) == 1:
        return [joined]
    operands = [joined, add.weight(integers(widths))]
    split = ir.node("Split", operands, {"axis": -1}, num_outputs=len(widths))
    add.graph.insert_before(add.anchor, split)
    return split.outputs


def _quantize_layer(layer: Products, form: Form) -> None:
    """Replace the layer's products, which read the same input, with a single quantized product."""
    add, activation = Builder(layer.nodes[0]), layer.activation
    producer_type = _producer_type(activation)
    weights = layer.weights()
    widths = [weight.shape[1] for weight in weights]
    weight = np.hstack(weights)
    results, biases = zip(*map(_result_and_bias, layer.nodes, widths), strict=True)
    bias = np.concatenate(biases) if any(map(np.any, biases)) else None
    if results[0].name == "logits":  # An offset common to all logits changes no probability.
        weight = weight - weight.mean(1, keepdims=True)
    if not producer_type.endswith("Attention"):  # Attention averages values, so has few outliers.
        activation, weight = _rotate(add, activation, weight)

    # Tokens can share a scale only after attention or a norm. Elsewhere, one token's activations
    # can be a thousand times another's.
    if form == "per-token" and producer_type.endswith(("Attention", "Normalization")):
        operands = (activation, *round_weights(weight), None, bias)
        joined = add(f"{MICROSOFT}.DynamicQuantizeMatMul", *operands)
    else:
        product = _blockwise_product if form == "blockwise" else _per_token_product
        joined = product(add, activation, weight)
        if bias is not None:
            joined = add("Add", joined, bias)
    for old, new in zip(results, _split(add, joined, widths), strict=True):
        editing.substitute(old, new)


def _find_layers(model: ir.Model) -> list[Products]:
    layers = find_products(model.graph)
    return [layer for layer in layers if all(node.op_type == "MatMul" for node in layer.nodes)]


def _quantize_layers(forms: list[tuple[Products, Form]]) -> None:
    # Last to first, since a layer's result may be the input of the next.
    for layer, form in reversed(forms):
        _quantize_layer(layer, form)


def _quantize(model: ir.Model, request: Build, form: Form, finer_form: Form | None) -> Rewritten:
    """The layers that mixed precision keeps out take `finer_form`, or else stay in float32."""
    layers = _find_layers(model)
    if not layers:
        raise NothingToDoError("it has no large product")
    kept_out = request.settings.get("float_layers", ())
    forms = []
    for number, layer in enumerate(layers, request.settings["first_layer"]):
        layer_form = finer_form if number in kept_out else form
        if layer_form:
            forms.append((layer, layer_form))
    _quantize_layers(forms)
    return model, {"layers": len(layers)}


def quantize_per_token(model: ir.Model, request: Build) -> Rewritten:
    return _quantize(model, request, "per-token", finer_form="blockwise")


def quantize_blockwise(model: ir.Model, request: Build) -> Rewritten:
    return _quantize(model, request, "blockwise", finer_form=None)


class _RotatedQuantizer(Quantizer):
    form: Form

    def prepare(self, model: ir.Model, path: Path) -> list[Layer]:
        """Layers whose weights have the same shapes are of one kind."""
        layers = []
        for products in _find_layers(model):
            weights = products.weights()
            shapes = tuple(weight.shape for weight in weights)
            layers.append(Layer(work=sum(weight.size for weight in weights), kind=shapes))
        return layers

    def quantize(self, model: ir.Model, graph: str, indices: Collection[int]) -> None:
        layers = _find_layers(model)
        _quantize_layers([(layers[index], self.form) for index in indices])

    def batches(self) -> list[Batch]:
        return tasks.load(load_rules().task).for_sensitivity(read_batches("tune"))

    def has_enough_batches(self, run_seconds: Sequence[float], group_count: int) -> bool:
        """Half of a group's time is left for quantizing it and opening its session."""
        return sum(run_seconds) > self.request.seconds / TARGET_GROUP_COUNT / 2


class PerTokenQuantizer(_RotatedQuantizer):
    form = "per-token"


class BlockwiseQuantizer(_RotatedQuantizer):
    form = "blockwise"
