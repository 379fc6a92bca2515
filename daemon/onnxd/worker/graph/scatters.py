"""The CPU provider's ScatterND loses updates to one place, if it spreads them over threads."""

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from onnxd.worker.graph import editing, protos
from onnxd.worker.graph.editing import Builder, integers


def _reduces(node: ir.Node) -> bool:
    return node.op_type == "ScatterND" and node.attributes.get_string("reduction", "none") != "none"


def has_racing_scatter(model: onnx.ModelProto) -> bool:
    nodes = (
        *protos.all_nodes(model.graph),
        *(node for function in model.functions for node in function.node),
    )
    return any(
        _reduces(ir.serde.deserialize_node(node)) for node in nodes if node.op_type == "ScatterND"
    )


def on_flat_values(node: ir.Node) -> ir.Value | None:
    """The same ScatterND as a ScatterElements on one axis, which one thread does."""
    if not _reduces(node):
        return None
    add, (values, indices, updates) = Builder(node), node.inputs
    shape = add("Shape", values)
    numbers = add("Range", np.int64(0), add("Size", values), np.int64(1))
    places = add("GatherND", add("Reshape", numbers, shape, allowzero=1), indices)
    flat = [add("Reshape", operand, integers([-1])) for operand in (values, places, updates)]
    reduced = add("ScatterElements", *flat, reduction=node.attributes.get_string("reduction"))
    return add("Reshape", reduced, shape, allowzero=1)


def replace_racing_scatters(model: ir.Model) -> ir.Model:
    passes.InlinePass()(model)
    for node in list(model.graph.all_nodes()):
        if replacement := on_flat_values(node):
            editing.substitute(node.outputs[0], replacement)
    return editing.tidy(model)
