"""Rewrites that keep a GPU from waiting for the host, and give it its fastest attention."""

import numpy as np
import onnx_ir as ir

from onnxd.messages import Build
from onnxd.worker.graph import editing
from onnxd.worker.graph.editing import MICROSOFT, Builder, integers
from onnxd.worker.recipes import NothingToDoError, Rewritten, modernize

_ARITHMETIC = {
    "Add",
    "Sub",
    "Mul",
    "Div",
    "Less",
    "LessOrEqual",
    "Greater",
    "GreaterOrEqual",
    "Equal",
}
# These read sizes on the host, and write on the device.
_FROM_SIZES = {"Range", "ConstantOfShape", "Expand", "Tile"}
_MASK_INPUT, _BIAS_INPUT = {"Attention": 3, "MultiHeadAttention": 4}, 5


def _rank_as_size(node: ir.Node, on_host: dict[ir.Value | None, int | None]) -> int | None:
    """0 or 1 if the node gives the size of one axis."""
    maker = node.inputs[0].producer() if node.inputs[0] else None
    if node.op_type == "Gather" and maker and maker.op_type == "Shape":
        index = editing.constant(node.inputs[1])
        return index.ndim if index is not None and index.size == 1 else None
    if node.op_type == "Shape":
        return 1 if node.outputs[0].shape == [1] else None
    steps: dict[object, int] = {("Squeeze", 1): 0, ("Unsqueeze", 0): 1}
    return steps.get((node.op_type, on_host.get(node.inputs[0])))


def count_on_device(model: ir.Model, _: Build) -> Rewritten:
    """A size that meets a tensor is copied to the GPU, and one copy rules out a CUDA graph."""
    graph, count = modernize(model, 13).graph, 0
    on_host: dict[ir.Value | None, int | None] = {}
    for node in list(graph):
        varying = {own for own in node.inputs if own and editing.constant(own) is None}
        if node.op_type == "Shape" or (varying and on_host.keys() >= varying):
            if node.op_type not in _FROM_SIZES:
                on_host[node.outputs[0]] = _rank_as_size(node, on_host)
            continue
        for index, value in enumerate(node.inputs if node.op_type in _ARITHMETIC else ()):
            if (rank := on_host.get(value)) is not None:
                add, one = Builder(node), ir.tensor(integers([1]))
                ones = add("ConstantOfShape", add("Reshape", value, integers([1])), value=one)
                node.replace_input_with(index, add("ReduceSum", ones, keepdims=rank))
                count += 1
    if not count:
        raise NothingToDoError("no size meets a tensor")
    return model, {"counted_on_device": count}


def _sources(value: ir.Value) -> list[ir.Value]:
    """The inputs and weights whose values, and not only whose shapes, make it."""
    found, seen = [value], {value}
    for own in found:
        node = own.producer()
        new = {v for v in node.inputs if v} - seen if node and node.op_type != "Shape" else set()
        found += new
        seen |= new
    return [own for own in found if not own.producer()]


def mask_as_lengths(model: ir.Model, _: Build) -> Rewritten:
    """A bias without weights is taken for padding. Verification refuses it if that is wrong."""
    graph, count = modernize(model, 13).graph, 0
    add = Builder(graph[0])
    masks = {
        own: add("Cast", add("ReduceSum", own, integers([1]), keepdims=0), to=ir.DataType.INT32)
        for own in graph.inputs
        if own.name == "attention_mask" and own.dtype == ir.DataType.INT64
    }
    for node in [own for own in graph if own.domain == MICROSOFT and own.op_type in _MASK_INPUT]:
        node.resize_inputs(max(len(node.inputs), _BIAS_INPUT + 1))
        place = _MASK_INPUT[node.op_type]
        given = [own for own in (node.inputs[place], node.inputs[_BIAS_INPUT]) if own]
        sources = {source for own in given for source in _sources(own)}
        others = (editing.constant(own) for own in sources - masks.keys())
        if given and all(own is not None and np.size(own) < 8 for own in others):
            node.replace_input_with(
                place, next((masks[own] for own in sources & masks.keys()), None)
            )
            node.replace_input_with(_BIAS_INPUT, None)
            count += 1
    if not count:
        raise NothingToDoError("no fused attention has a plain mask")
    return model, {"masks_as_lengths": count}
