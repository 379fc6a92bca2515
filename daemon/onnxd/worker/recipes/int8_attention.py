"""Fuse an attention block with its three int8 projections, as ONNX Runtime's QAttention.

That kernel writes the projections head by head, which saves transposing them. A block without a
mask is left alone, since MultiHeadAttention has a tiled kernel for it.
"""

import numpy as np
import onnx_ir as ir

from onnxd.worker.graph import editing
from onnxd.worker.graph.editing import MICROSOFT, Builder
from onnxd.worker.recipes.masks import MASK_INPUT
from onnxd.worker.values import Array

# Indices among the inputs of MultiHeadAttention, and of MatMulIntegerToFloat.
_PACKED_BIAS, _KEY_MASK = 3, MASK_INPUT["MultiHeadAttention"]
_WEIGHT, _WEIGHT_SCALES, _PRODUCT_BIAS = 1, 3, 6


def _projections(attention: ir.Node) -> list[ir.Node]:
    """The products that make its query, key and value, if they share one input and one shape."""
    products = []
    for value in attention.inputs[:3]:
        product = editing.producer(value, "MatMulIntegerToFloat")
        if not (product and editing.sole_reader(product.outputs[0])):
            return []
        products.append(product)
    activations = {product.inputs[0] for product in products}
    widths = {len(_packed([product], _WEIGHT_SCALES)) for product in products}
    return products if len(activations) == len(widths) == 1 else []


def _packed(products: list[ir.Node], index: int) -> Array:
    """The products' constants side by side. One that is left out counts as zeros."""
    zeros = np.zeros_like(editing.constant(products[0].inputs[_WEIGHT_SCALES]))
    parts = (editing.constant(editing.optional_input(product, index)) for product in products)
    return np.hstack([zeros if part is None else part for part in parts])


def _fuse(attention: ir.Node) -> None:
    packed_bias, mask = (editing.optional_input(attention, i) for i in (_PACKED_BIAS, _KEY_MASK))
    has_more = any(attention.inputs[_KEY_MASK + 1 :]) or any(
        map(editing.is_read, attention.outputs[1:])
    )
    if has_more or editing.rank(mask) != 2 or not (products := _projections(attention)):
        return
    bias = _packed(products, _PRODUCT_BIAS)
    if packed_bias:
        if (added := editing.constant(packed_bias)) is None:
            return
        bias = bias + added
    activation, _, scale, _, zero_point = products[0].inputs[:5]
    weight, weight_scales = _packed(products, _WEIGHT), _packed(products, _WEIGHT_SCALES)
    add = Builder(attention)
    # An empty batch would kill the process in the kernel. This raises on it, and copies nothing.
    activation = add("Reshape", activation, editing.integers([0, 0, -1]))
    inputs = activation, weight, bias, scale, weight_scales, mask, zero_point
    attributes = {name: attribute.value for name, attribute in attention.attributes.items()}
    fused = add(f"{MICROSOFT}.QAttention", *inputs, **attributes)
    editing.substitute(attention.outputs[0], fused)


def fuse_projections(graph: ir.Graph) -> None:
    for node in [node for node in graph if node.op_type == "MultiHeadAttention"]:
        _fuse(node)
