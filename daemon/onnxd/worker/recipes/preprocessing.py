"""Follow an input through the graph's own preparation of it, such as `(x - mean) / std`.

int8 rounds the prepared values, so they show a spike or a NaN that the input itself hides.
"""

import onnx_ir as ir

from onnxd.worker.graph import editing
from onnxd.worker.graph.facts import LAYERS

# With constants for their other operands, these keep each row to itself, and keep a NaN.
_ELEMENTWISE = {
    *("Add", "Sub", "Mul", "Div", "Pow", "Abs", "Neg", "Log", "Exp", "Sqrt", "Reciprocal"),
    *("Clip", "BatchNormalization"),
}


def before_layers(graph_input: ir.Value) -> set[ir.Value]:
    """The values that are made from the input's own, without a layer between."""
    found, pending = {graph_input}, [graph_input]
    while pending:
        for node in pending.pop().consumers():
            if node.op_type not in LAYERS and node.op_type != "Shape":
                pending += {*node.outputs} - found
                found.update(node.outputs)
    return found


def _is_elementwise(node: ir.Node, value: ir.Value, rank: int) -> bool:
    others = [editing.constant(other) for other in node.inputs if other and other is not value]
    return node.op_type in _ELEMENTWISE and all(c is not None and c.ndim <= rank for c in others)


def layer_input(graph_input: ir.Value) -> ir.Value:
    """What the first layers read, if elementwise steps alone make it; or else the input itself.

    A value part of the way will not do, since a later step may clamp its infinities.
    """
    value, rank = graph_input, editing.rank(graph_input) or 0
    while (node := editing.sole_reader(value)) and _is_elementwise(node, value, rank):
        value = node.outputs[0]
    readers = {reader.op_type for reader in value.consumers()}
    is_read_by_layers = readers and readers <= LAYERS and value.graph is graph_input.graph
    return value if is_read_by_layers else graph_input
