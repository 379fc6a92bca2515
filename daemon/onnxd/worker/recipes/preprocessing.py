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
_KEEPS_QUANTITIES = {
    *("Cast", "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice"),
    *("Add", "Sub"),
}


def holds_quantities(graph_input: ir.Value) -> bool:
    """False for ids and masks. Counts in wide integers are told by their cast to floats."""
    dtype = graph_input.dtype
    if not dtype or dtype.is_floating_point() or dtype.itemsize < 4:
        return bool(dtype)
    return "mask" not in (graph_input.name or "").lower() and _is_cast_to_floats(graph_input)


def _is_cast_to_floats(value: ir.Value) -> bool:
    return any(
        (
            node.op_type == "Cast"
            and ir.DataType(node.attributes.get_int("to", 0)).is_floating_point()
        )
        or (
            node.op_type in _KEEPS_QUANTITIES and index == 0 and _is_cast_to_floats(node.outputs[0])
        )
        for node, index in value.uses()
    )


def unmixed_values(graph: ir.Graph) -> set[ir.Value]:
    """The values that hold a float input's own features, and nothing that a layer has computed."""
    unmixed = {value for value in graph.inputs if value.dtype and value.dtype.is_floating_point()}
    mixed: set[ir.Value | None] = set()
    for node in graph:
        if node.op_type in LAYERS or not mixed.isdisjoint(node.inputs):
            mixed.update(node.outputs)
        elif node.op_type != "Shape" and not unmixed.isdisjoint(node.inputs):
            unmixed.update(node.outputs)
    return unmixed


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
