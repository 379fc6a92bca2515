"""Rewrites that keep a GPU from waiting for the host, or allow its fastest attention kernel."""

import numpy as np
import onnx_ir as ir

from onnxd.messages import Build
from onnxd.worker.graph import editing
from onnxd.worker.graph.editing import MICROSOFT, Builder, integers
from onnxd.worker.recipes import NothingToDoError, Rewritten, modernize

_COMPARISONS = {"Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal"}
_ARITHMETIC = {"Add", "Sub", "Mul", "Div", *_COMPARISONS}
# These read sizes on the host, and write their output on the device.
_SIZES_TO_DEVICE = {"Range", "ConstantOfShape", "Expand", "Tile"}
# Indices among the inputs of the fused attention operators.
_MASK_INPUT = {"Attention": 3, "MultiHeadAttention": 4}
_BIAS_INPUT = 5
# A constant with this many elements or more is taken for a learned weight.
_MIN_WEIGHT_ELEMENTS = 8
# A float of this magnitude or more is taken for the value that hides a token.
_MIN_FILL_MAGNITUDE = 1e4
# By operator, the first of its inputs that only give a shape or an axis.
_FIRST_SHAPE_INPUT = {
    **dict.fromkeys(("Shape", "ConstantOfShape"), 0),
    **dict.fromkeys(("Reshape", "Expand", "Tile", "Squeeze", "Unsqueeze", "Slice", "CumSum"), 1),
}

# The values that the runtime computes on the host. A value that holds the size of a single axis
# maps to its rank, 0 or 1. Any other value maps to None.
HostValues = dict[ir.Value | None, int | None]


def _rank_if_axis_size(node: ir.Node, on_host: HostValues) -> int | None:
    """The rank of the node's output if that output is the size of a single axis, or else None."""
    source = node.inputs[0]
    producer = source.producer() if source else None
    if node.op_type == "Gather" and producer and producer.op_type == "Shape":
        index = editing.constant(node.inputs[1])
        return index.ndim if index is not None and index.size == 1 else None
    if node.op_type == "Shape" and node.outputs[0].shape == [1]:
        return 1
    if node.op_type == "Squeeze" and on_host.get(source) == 1:
        return 0
    if node.op_type == "Unsqueeze" and on_host.get(source) == 0:
        return 1
    return None


def _runs_on_host(node: ir.Node, on_host: HostValues) -> bool:
    if node.op_type == "Shape":
        return True
    computed = [value for value in node.inputs if value and editing.constant(value) is None]
    return bool(computed) and all(value in on_host for value in computed)


def count_on_device(model: ir.Model, _: Build) -> Rewritten:
    """Where arithmetic on a tensor reads an axis's size, compute that size on the GPU.

    Otherwise the size is copied from the host, and a single copy rules out a CUDA graph. The GPU
    computes a size n as the sum of n ones.
    """
    graph = modernize(model, 13).graph
    on_host: HostValues = {}
    count = 0
    for node in list(graph):
        if _runs_on_host(node, on_host):
            if node.op_type not in _SIZES_TO_DEVICE:
                on_host[node.outputs[0]] = _rank_if_axis_size(node, on_host)
        elif node.op_type in _ARITHMETIC:
            for index, value in enumerate(node.inputs):
                rank = on_host.get(value)
                if rank is None:
                    continue
                add = Builder(node)
                shape = add("Reshape", value, integers([1]))
                ones = add("ConstantOfShape", shape, value=ir.tensor(integers([1])))
                node.replace_input_with(index, add("ReduceSum", ones, keepdims=rank))
                count += 1
    if not count:
        raise NothingToDoError("no arithmetic on a tensor reads the size of an axis")
    return model, {"counted_on_device": count}


def _sources(result: ir.Value) -> set[ir.Value]:
    """The graph inputs and weights whose contents, not just their shapes, affect `result`."""
    pending, visited = [result], {result}
    while pending:
        node = pending.pop().producer()
        if node and node.op_type != "Shape":
            unvisited = {value for value in node.inputs if value} - visited
            pending.extend(unvisited)
            visited |= unvisited
    return {value for value in visited if not value.producer()}


def _is_small_constant(value: ir.Value) -> bool:
    constant = editing.constant(value)
    return constant is not None and constant.size < _MIN_WEIGHT_ELEMENTS


def _may_be_width(constant: np.ndarray, reader: ir.Node) -> bool:
    """Whether the constant could be an attention window's width.

    A padding mask needs only 0, 1 and a fill value. Any other number may count tokens.
    """
    magnitudes = np.abs(constant.astype(np.float64))
    if constant.dtype.kind not in "iu" and reader.op_type not in _COMPARISONS:
        magnitudes = magnitudes[magnitudes < _MIN_FILL_MAGNITUDE]
    return bool((magnitudes > 1).any())


def _may_have_window(mask: ir.Value) -> bool:
    """Whether the mask may be a sliding window, which probes shorter than it would not reveal."""
    pending, visited = [mask], {mask}
    while pending:
        node = pending.pop().producer()
        if not node:
            continue
        for index, value in enumerate(node.inputs[: _FIRST_SHAPE_INPUT.get(node.op_type)]):
            constant = editing.constant(value)
            if constant is not None:
                is_index = node.op_type == "Gather" and index == 1
                if not is_index and _may_be_width(constant, node):
                    return True
            elif value and value not in visited:
                visited.add(value)
                pending.append(value)
    return False


def mask_as_lengths(model: ir.Model, _: Build) -> Rewritten:
    """Give fused attention each sequence's length, in place of its mask and bias.

    A mask or bias that is made only from `attention_mask` and small constants is assumed to mark
    padding, unless a constant could be the width of a window. Whatever else the mask may do shows
    on short inputs too, so verification rejects the candidate.
    """
    graph = modernize(model, 13).graph
    attention_mask, lengths = None, None
    for value in graph.inputs:
        if value.name == "attention_mask" and value.dtype == ir.DataType.INT64:
            add = Builder(graph[0])
            token_counts = add("ReduceSum", value, integers([1]), keepdims=0)
            attention_mask, lengths = value, add("Cast", token_counts, to=ir.DataType.INT32)
    count = 0
    for node in graph:
        if node.domain != MICROSOFT or node.op_type not in _MASK_INPUT:
            continue
        node.resize_inputs(max(len(node.inputs), _BIAS_INPUT + 1))
        mask_index = _MASK_INPUT[node.op_type]
        masks = [value for value in (node.inputs[mask_index], node.inputs[_BIAS_INPUT]) if value]
        sources = {source for mask in masks for source in _sources(mask)}
        is_plain = all(source is attention_mask or _is_small_constant(source) for source in sources)
        if masks and is_plain and not any(map(_may_have_window, masks)):
            node.replace_input_with(mask_index, lengths if attention_mask in sources else None)
            node.replace_input_with(_BIAS_INPUT, None)
            count += 1
    if not count:
        raise NothingToDoError("no fused attention has a plain mask")
    return model, {"masks_as_lengths": count}
