"""Rewrites that keep a GPU from waiting for the host, or allow its fastest attention kernel."""

import onnx_ir as ir

from onnxd.messages import Build
from onnxd.worker.graph import editing
from onnxd.worker.graph.editing import MICROSOFT, Builder, integers
from onnxd.worker.recipes import NothingToDoError, Rewritten, masks, modernize

_ARITHMETIC = {"Add", "Sub", "Mul", "Div", *masks.COMPARISONS}
# These read sizes on the host, and write their output on the device.
_SIZES_TO_DEVICE = {"Range", "ConstantOfShape", "Expand", "Tile"}

# The values that the runtime computes on the host. A value that holds the size of a single axis
# maps to its rank, 0 or 1. Any other value maps to None.
HostValues = dict[ir.Value | None, int | None]


def _rank_if_axis_size(node: ir.Node, on_host: HostValues) -> int | None:
    """The rank of the node's output if that output is the size of a single axis, or else None."""
    source = node.inputs[0]
    if node.op_type == "Gather" and editing.producer(source, "Shape"):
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


def mask_as_lengths(model: ir.Model, _: Build) -> Rewritten:
    """Give fused attention each sequence's length, in place of a mask or bias for padding."""
    graph = modernize(model, 13).graph
    attention_mask, lengths = masks.attention_mask(graph), None
    if attention_mask:
        add = Builder(graph[0])
        token_counts = add("ReduceSum", attention_mask, integers([1]), keepdims=0)
        lengths = add("Cast", token_counts, to=ir.DataType.INT32)
    count = 0
    for node in graph:
        if node.domain != MICROSOFT or node.op_type not in masks.MASK_INPUT:
            continue
        node.resize_inputs(max(len(node.inputs), masks.BIAS_INPUT + 1))
        mask_index = masks.MASK_INPUT[node.op_type]
        given = [*filter(None, (node.inputs[mask_index], node.inputs[masks.BIAS_INPUT]))]
        if given and all(map(masks.hides_only_padding, given)):
            is_padded = any(attention_mask in masks.sources(mask) for mask in given)
            node.replace_input_with(mask_index, lengths if is_padded else None)
            node.replace_input_with(masks.BIAS_INPUT, None)
            count += 1
    if not count:
        raise NothingToDoError("no fused attention has a plain mask")
    return model, {"masks_as_lengths": count}
