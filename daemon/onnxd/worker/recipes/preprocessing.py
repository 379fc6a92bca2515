"""Find where a graph's own preparation of an input ends, such as `log(x)` or `(x - mean) / std`.

int8 rounds the prepared values, so they show a spike or a NaN that the input itself hides.
"""

import onnx_ir as ir

from onnxd.worker.graph import editing

# With constants for their other operands, these keep each row to itself, and keep a NaN.
_ELEMENTWISE = {
    *("Add", "Sub", "Mul", "Div", "Pow", "Abs", "Neg", "Log", "Exp", "Sqrt", "Reciprocal"),
    *("Clip", "BatchNormalization"),
}


def _keeps_rows(node: ir.Node, value: ir.Value, rank: int) -> bool:
    if node.op_type == "Cast":
        return node.attributes.get_int("to") == ir.DataType.FLOAT
    if node.op_type == "Transpose":
        return list(node.attributes.get_ints("perm", ()))[:1] == [0]
    others = [editing.constant(other) for other in node.inputs if other and other is not value]
    return node.op_type in _ELEMENTWISE and all(c is not None and c.ndim <= rank for c in others)


def prepared(graph_input: ir.Value) -> ir.Value:
    """The last value that alone carries the input on. It has the input's rows, and a type."""
    value, rank = graph_input, editing.rank(graph_input) or 0
    while (node := editing.sole_reader(value)) and _keeps_rows(node, value, rank):
        result = node.outputs[0]
        if result.is_graph_output() or node.graph is not graph_input.graph:
            break
        result.dtype = ir.DataType.FLOAT if node.op_type == "Cast" else value.dtype  # type: ignore[assignment]
        value = result
    return value
