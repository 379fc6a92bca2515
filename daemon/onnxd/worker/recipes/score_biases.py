"""Sum what attention adds to its scores, such as a position bias and a mask, before it is added.

An engine fuses attention only if the scores get a single bias.
"""

import onnx_ir as ir

from onnxd.worker.graph import editing
from onnxd.worker.graph.editing import Builder


def _are_scores(value: ir.Value | None) -> bool:
    """Whether a product of two activations computes it, with or without a scale."""
    scaling = editing.producer(value, "Div", "Mul")
    product = editing.producer(scaling.inputs[0] if scaling else value, "MatMul")
    return product is not None and all(editing.constant(side) is None for side in product.inputs)


def sum_biases(graph: ir.Graph) -> int:
    """Turn `(scores + a) + b` into `scores + (a + b)`. Return in how many blocks."""
    sums: dict[tuple[ir.Value | None, ...], ir.Value] = {}
    count = 0
    for softmax in [node for node in graph if node.op_type == "Softmax"]:
        outer = editing.producer(softmax.inputs[0], "Add")
        inner = editing.producer(outer.inputs[0], "Add") if outer else None
        if not (outer and inner and _are_scores(inner.inputs[0])):
            continue
        if (biases := (inner.inputs[1], outer.inputs[1])) not in sums:
            sums[biases] = Builder(outer)("Add", *biases)
        outer.replace_input_with(0, inner.inputs[0])
        outer.replace_input_with(1, sums[biases])
        count += 1
    return count
