"""ONNX for the operators that the tracing exporter gets wrong.

TorchScript is compiled, so the translations in `operators` never see its calls. These do.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from onnx import TensorProto
from torch.onnx._internal.torchscript_exporter import (
    symbolic_helper,
    symbolic_opset9,
    symbolic_opset11,
    symbolic_opset14,
    utils,
)

_Symbolic = Callable[..., Any]
_FIRST_OPSET = 11  # The first that has Round.


def _number(g: Any, number: float | list[int]) -> Any:
    return g.op("Constant", value_t=torch.tensor(number))


def _floored_rest(g: Any, dividend: Any, divisor: Any) -> Any:
    if not (symbolic_helper._is_fp(dividend) or symbolic_helper._is_fp(divisor)):
        return g.op("Mod", dividend, divisor, fmod_i=0)
    rest = g.op("Mod", dividend, divisor, fmod_i=1)
    opposed = g.op("Less", g.op("Mul", g.op("Sign", rest), divisor), _number(g, 0))
    return g.op("Where", opposed, g.op("Add", rest, divisor), rest)


def _floor_divide(g: Any, dividend: Any, divisor: Any) -> Any:
    """The exporter rounds toward zero. That is right for a size, and keeps shapes easy to infer."""
    is_float = symbolic_helper._is_fp(dividend) or symbolic_helper._is_fp(divisor)
    if not is_float and symbolic_helper._get_tensor_rank(dividend) == 0:
        return symbolic_opset9.floor_divide(g, dividend, divisor)
    quotient = g.op("Div", g.op("Sub", dividend, _floored_rest(g, dividend, divisor)), divisor)
    return g.op("Round", quotient) if is_float else quotient


def _atan2(g: Any, y: Any, x: Any) -> Any:
    """The exporter gives -pi on the negative axis, and NaN at the origin."""
    zero = _number(g, 0)

    def is_negative(value: Any) -> Any:
        """The reciprocal shows the sign of a zero."""
        return g.op("Or", g.op("Less", value, zero), g.op("Less", g.op("Reciprocal", value), zero))

    angle = g.op("Atan", g.op("Where", g.op("Equal", y, zero), y, g.op("Div", y, x)))
    turn = g.op("Where", is_negative(y), _number(g, -math.pi), _number(g, math.pi))
    return g.op("Where", is_negative(x), g.op("Add", angle, turn), angle)


def _on_truth_values(symbolic: _Symbolic) -> _Symbolic:
    """The exporter's `any` sums its numbers as integers, so 0.5 is false, and so are 1 and -1."""

    def write(g: Any, values: Any, *arguments: Any) -> Any:
        return symbolic(g, g.op("Cast", values, to_i=TensorProto.BOOL), *arguments)

    return write


def _interpolate(g: Any, images: Any, size: Any, *arguments: Any) -> Any:
    """The exporter takes a computed list of sizes, such as `x.shape[-2:]`, for a single one."""
    resized = symbolic_opset11.__interpolate(g, images, size, *arguments)
    if symbolic_helper._get_tensor_rank(size) != 1 or symbolic_helper._is_constant(size):
        return resized
    resize = resized.node()
    *operands, sizes = resize.inputs()
    sizes = g.op("Concat", sizes.node().inputsAt(0), size, axis_i=0)
    attributes = {
        f"{name}_{resize.kindOf(name)}": symbolic_helper._node_get(resize, name)
        for name in resize.attributeNames()
    }
    return g.op("Resize", *operands, sizes, **attributes)


def _attention(g: Any, query: Any, key: Any, value: Any, mask: Any, *arguments: Any) -> Any:
    """PyTorch gives zeros for a row that is all -inf. The exporter does so for a boolean mask."""
    mixed = symbolic_opset14.scaled_dot_product_attention(g, query, key, value, mask, *arguments)
    if symbolic_helper._is_none(mask) or not symbolic_helper._is_fp(mask):
        return mixed
    weights, values = mixed.node().inputs()
    return g.op("MatMul", g.op("Where", g.op("IsNaN", weights), _number(g, 0), weights), values)


def _roll(g: Any, values: Any, shifts: Any, axes: Any) -> Any:
    """The exporter does not wrap a shift that is longer than its axis."""
    shifts, axes = (symbolic_helper._parse_arg(numbers, "is") for numbers in (shifts, axes))
    for shift, axis in zip(shifts, axes, strict=True):
        size = g.op("Gather", g.op("Shape", values), _number(g, [axis]))
        cut = g.op("Mod", _number(g, [-shift]), size)
        spans = (cut, size), (_number(g, [0]), cut)
        parts = [g.op("Slice", values, *span, _number(g, [axis])) for span in spans]
        values = g.op("Concat", *parts, axis_i=axis)
    return values


def _index_put(g: Any, values: Any, indices: Any, updates: Any, accumulate: Any = False) -> Any:
    """To accumulate, the exporter adds only one of the updates to each place."""
    written = symbolic_opset11.index_put(g, values, indices, updates)
    if not symbolic_helper._parse_arg(accumulate, "b"):
        return written
    if written.node().kind() != "onnx::ScatterND" or g.opset < 16:
        raise ValueError("index_put can accumulate only by integer indices, from opset 16 up")
    return g.op("ScatterND", *written.node().inputs(), reduction_s="add")


def _index_add(g: Any, values: Any, axis: Any, index: Any, updates: Any, alpha: Any) -> Any:
    """As for `index_put`, the exporter keeps one update for a repeated index."""
    if not (rank := symbolic_helper._get_tensor_rank(values)):
        raise ValueError("index_add needs a tensor whose rank is known")
    axis = symbolic_helper._parse_arg(axis, "i") % rank
    column = g.op("Reshape", index, _number(g, [-1] + [1] * (rank - axis - 1)))
    places = g.op("Expand", column, g.op("Shape", updates))
    scaled = g.op("Mul", updates, alpha)
    return g.op("ScatterElements", values, places, scaled, axis_i=axis, reduction_s="add")


def _loss_on_logits(
    g: Any, logits: Any, targets: Any, weight: Any, positive_weight: Any, reduction: Any
) -> Any:
    """The exporter takes the logarithm of 1 less a sigmoid, which is 0 from 17 up."""
    if_true = g.op("Mul", targets, g.op("Softplus", g.op("Neg", logits)))
    if_false = g.op("Mul", g.op("Sub", _number(g, 1), targets), g.op("Softplus", logits))
    if not symbolic_helper._is_none(positive_weight):
        if_true = g.op("Mul", if_true, positive_weight)
    losses = g.op("Add", if_true, if_false)
    if not symbolic_helper._is_none(weight):
        losses = g.op("Mul", losses, weight)
    reducer = (None, "ReduceMean", "ReduceSum")[symbolic_helper._parse_arg(reduction, "i")]
    return g.op(reducer, losses, keepdims_i=0) if reducer else losses


_SYMBOLICS: dict[str, _Symbolic] = {
    "__interpolate": _interpolate,
    "all": _on_truth_values(symbolic_opset9._all),
    "any": _on_truth_values(symbolic_opset9._any),
    "atan2": _atan2,
    "binary_cross_entropy_with_logits": _loss_on_logits,
    "cpu": lambda _, tensor: tensor,
    "floor_divide": _floor_divide,
    "index_add": _index_add,
    "index_put": _index_put,
    "remainder": _floored_rest,
    "roll": _roll,
    "scaled_dot_product_attention": _attention,
}


def register(opset: int) -> None:
    """The exporter takes the newest symbolic that the opset allows, so these must be as new."""
    for name, symbolic in _SYMBOLICS.items():
        utils.register_custom_op_symbolic(f"aten::{name}", symbolic, max(opset, _FIRST_OPSET))
