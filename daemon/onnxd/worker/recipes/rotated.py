"""Quantize a generator's products without calibration, after a rotation that spreads outliers.

A product's input is cut into blocks, and each is multiplied by an orthogonal matrix. The weights
take the inverse, so the result is the same. docs/generation.md compares the three forms.
"""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxd.messages import Build
from onnxd.worker.graph import editing
from onnxd.worker.graph.editing import MICROSOFT, Builder, integers
from onnxd.worker.recipes import NothingToDoError, Rewritten
from onnxd.worker.recipes.int8_matmul import Products, find_products
from onnxd.worker.recipes.int8_weights import round_weights
from onnxd.worker.values import Array

# Each form with the next finer one, which takes the layers that are kept out of it.
_FINER = {"int4-blocks": "int8-rotated", "int8-rotated": "int8-blocks", "int8-blocks": ""}
_BLOCKS = {"int4-blocks": (4, 32), "int8-blocks": (8, 64)}


@functools.cache
def _hadamard(size: int) -> Array:
    """With random signs, so that an offset of all channels does not gather in one."""
    matrix = functools.reduce(np.kron, [np.array([[1, 1], [1, -1]])] * (size.bit_length() - 1))
    signs = np.random.default_rng(0).choice([-1, 1], (size, 1))
    return np.asarray(matrix * signs / np.sqrt(size), np.float32)


def _rotate(add: Builder, value: ir.Value, weight: Array) -> tuple[ir.Value, Array]:
    size = next((own for own in (64, 32, 16) if len(weight) % own == 0), 0)
    if not size or editing.rank(value) not in (3, None):
        return value, weight
    blocks = add("MatMul", add("Reshape", value, integers([0, 0, -1, size])), _hadamard(size))
    turned = _hadamard(size).T @ weight.reshape(-1, size, weight.shape[1])
    return add("Reshape", blocks, integers([0, 0, -1])), turned.reshape(weight.shape)


def _in_blocks(add: Builder, value: ir.Value, weight: Array, bits: int, size: int) -> ir.Value:
    (inputs, outputs), middle = weight.shape, 2 ** (bits - 1)
    blocks = np.pad(weight.T, ((0, 0), (0, -inputs % size))).reshape(outputs, -1, size)
    # The range reaches further below zero than above, so each block's extreme goes there.
    scales = np.take_along_axis(blocks, np.abs(blocks).argmax(-1)[..., None], -1) / -middle
    scales[scales == 0] = 1
    whole = (np.rint(blocks / scales) + middle).clip(0, 2 * middle - 1).astype(np.uint8)
    packed = whole if bits == 8 else whole[..., ::2] | whole[..., 1::2] << 4
    sizes = {"K": inputs, "N": outputs, "bits": bits, "block_size": size}
    return add(f"{MICROSOFT}.MatMulNBits", value, packed, scales[..., 0], **sizes, accuracy_level=4)


def _by_row(add: Builder, value: ir.Value, weight: Array) -> ir.Value:
    peak = add("Max", add("ReduceMax", add("Abs", value), integers([-1])), np.float32(1e-30))
    (whole, scales), step, zero = round_weights(weight), np.float32(1 / 127), np.uint8(128)
    rounded = add("QuantizeLinear", add("Div", value, peak), step, zero)
    return add(
        "Mul", add(f"{MICROSOFT}.MatMulIntegerToFloat", rounded, whole, step, scales, zero), peak
    )


def _maker(value: ir.Value) -> str:
    node = value.producer()
    if node and node.op_type == "Slice" and node.inputs[0]:
        return _maker(node.inputs[0])
    return node.op_type if node else ""


def _with_bias(node: ir.Node, width: int) -> tuple[ir.Value, Array]:
    """The product's result once its bias is added, and that bias."""
    reader = editing.sole_reader(node.outputs[0])
    bias = editing.constant(reader.inputs[1]) if reader and reader.op_type == "Add" else None
    if reader and bias is not None and bias.shape == (width,):
        return reader.outputs[0], bias
    return node.outputs[0], np.zeros(width, np.float32)


def _quantize(layer: Products, form: str) -> None:
    """Products that read the same input become one."""
    add, value, parts = Builder(layer.nodes[0]), layer.activation, layer.weights()
    widths, maker, weight = [own.shape[1] for own in parts], _maker(value), np.hstack(parts)
    results, biases = zip(*map(_with_bias, layer.nodes, widths), strict=True)
    bias: Any = np.concatenate(biases) if any(map(np.any, biases)) else None
    if results[0].name == "logits":  # What all logits share changes no probability.
        weight = weight - weight.mean(1, keepdims=True)
    if not maker.endswith("Attention"):  # A mixture of values has few outliers.
        value, weight = _rotate(add, value, weight)
    # Elsewhere one token's row can be a thousand times another's, so each needs its own scale.
    if form not in _BLOCKS and maker.endswith(("Attention", "Normalization")):
        made = add(f"{MICROSOFT}.DynamicQuantizeMatMul", value, *round_weights(weight), None, bias)
    else:
        made = (
            _in_blocks(add, value, weight, *_BLOCKS[form])
            if form in _BLOCKS
            else _by_row(add, value, weight)
        )
        made = made if bias is None else add("Add", made, bias)
    pieces = [made]
    if len(parts) > 1:
        operands = [made, add.weight(integers(widths))]
        split = ir.node("Split", operands, {"axis": -1}, num_outputs=len(parts))
        add.graph.insert_before(add.anchor, split)
        pieces = list(split.outputs)
    for old, new in zip(results, pieces, strict=True):
        editing.substitute(old, new)


def layers_of(model: ir.Model) -> list[Products]:
    return [
        own for own in find_products(model.graph) if all(n.op_type == "MatMul" for n in own.nodes)
    ]


def quantize_layers(layers: Iterable[tuple[Products, str]]) -> None:
    # Last to first, since a layer's result may be the input of the next.
    for layer, form in reversed(list(layers)):
        if form:
            _quantize(layer, form)


def quantize(model: ir.Model, request: Build) -> Rewritten:
    if not (layers := layers_of(model)):
        raise NothingToDoError("it has no large product")
    first, kept = request.settings.get("first_layer", 0), request.settings.get("float_layers", ())
    forms = (request.recipe, _FINER[request.recipe])
    quantize_layers((layer, forms[index in kept]) for index, layer in enumerate(layers, first))
    return model, {"layers": len(layers)}
