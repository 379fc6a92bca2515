"""Recognize an attention mask that only hides padding, which has faster forms than a bias.

A mask that is made only from `attention_mask` and small constants is taken for one, unless it may
depend on the distance between tokens. Whatever else it may do shows on short inputs too, so
verification rejects the candidate.
"""

from collections.abc import Iterator, Mapping

import numpy as np
import onnx_ir as ir

from onnxd.worker.graph import editing

COMPARISONS = {"Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal"}
# Indices among the inputs of the fused attention operators.
MASK_INPUT = {"Attention": 3, "MultiHeadAttention": 4}
BIAS_INPUT = 5
# A constant with this many elements or more is taken for a learned weight.
_MIN_WEIGHT_ELEMENTS = 8
# A float of this magnitude or more is taken for the value that hides a token.
MIN_FILL_MAGNITUDE = 1e4
# By operator, the first of its inputs that only give a shape or an axis.
_FIRST_SHAPE_INPUT = {
    **dict.fromkeys(("Shape", "ConstantOfShape"), 0),
    **dict.fromkeys(("Reshape", "Expand", "Tile", "Squeeze", "Unsqueeze", "Slice", "CumSum"), 1),
}


def attention_mask(graph: ir.Graph) -> ir.Value | None:
    named = (value for value in graph.inputs if value.name == "attention_mask")
    return next((value for value in named if value.dtype == ir.DataType.INT64), None)


def _walk(
    result: ir.Value, first_ignored: Mapping[str, int]
) -> Iterator[tuple[ir.Node, list[ir.Value | None]]]:
    """Each node that computes `result`, with its inputs up to its operator's first ignored one."""
    pending, visited = [result], {result}
    while pending:
        if node := pending.pop().producer():
            operands = list(node.inputs[: first_ignored.get(node.op_type)])
            unvisited = {value for value in operands if value} - visited
            pending.extend(unvisited)
            visited |= unvisited
            yield node, operands


def sources(result: ir.Value) -> set[ir.Value]:
    """The graph inputs and weights whose contents, not just their shapes, affect `result`."""
    read = (value for _, operands in _walk(result, {"Shape": 0}) for value in operands)
    return {value for value in (result, *read) if value and not value.producer()}


def _is_small_constant(value: ir.Value) -> bool:
    constant = editing.constant(value)
    return constant is not None and constant.size < _MIN_WEIGHT_ELEMENTS


def _may_be_width(constant: np.ndarray, reader: ir.Node) -> bool:
    """Whether the constant could be an attention window's width.

    A padding mask needs only 0, 1 and a fill value. Any other number may count tokens.
    """
    magnitudes = np.abs(constant.astype(np.float64))
    if constant.dtype.kind not in "iu" and reader.op_type not in COMPARISONS:
        magnitudes = magnitudes[magnitudes < MIN_FILL_MAGNITUDE]
    return bool((magnitudes > 1).any())


def _may_depend_on_distance(node: ir.Node, operands: list[ir.Value | None]) -> bool:
    """As a causal mask does, or a sliding window, which probes shorter than it would not reveal."""
    constants = [editing.constant(value) for value in operands]
    compares_positions = node.op_type in COMPARISONS and all(c is None for c in constants)
    if compares_positions or node.op_type == "Trilu":
        return True
    if node.op_type == "Gather":
        del constants[1]  # An index.
    return any(constant is not None and _may_be_width(constant, node) for constant in constants)


def hides_only_padding(mask: ir.Value) -> bool:
    assert mask.graph
    given = attention_mask(mask.graph)
    if not all(source is given or _is_small_constant(source) for source in sources(mask)):
        return False
    return not any(_may_depend_on_distance(*step) for step in _walk(mask, _FIRST_SHAPE_INPUT))
