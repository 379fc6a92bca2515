"""Do not compute rows that nobody reads.

Where only some rows of a value are taken (a classifier's first token), the slice moves up through
every operator that treats rows separately, and through an attention's query. This is exact.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from onnxd.messages import Build
from onnxd.worker.graph import editing
from onnxd.worker.graph.editing import MICROSOFT, Builder, integers
from onnxd.worker.recipes import NothingToDoError, Rewritten, modernize

_END = 2**63 - 1
_ELEMENTWISE = {
    *("Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Where", "Identity", "Cast", "Neg", "Abs"),
    *("Relu", "LeakyRelu", "Gelu", "Sigmoid", "Tanh", "Erf", "Sqrt", "Reciprocal", "Exp", "Clip"),
    *("HardSigmoid", "HardSwish", "Softplus", "Mish", "Elu", "BiasGelu", "FastGelu", "QuickGelu"),
}
_NORMS = ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")


@dataclass(frozen=True)
class Rows:
    """A range along one axis, which is counted from the end so that it survives broadcasting."""

    axis: int
    start: int
    end: int

    @property
    def at_edge(self) -> bool:
        """The first or last row: the right slice even of an axis that is only broadcast."""
        return (self.start, self.end) in ((0, 1), (-1, _END))


def _taken(node: ir.Node) -> Rows | None:
    if node.domain or node.op_type not in ("Gather", "Slice"):
        return None
    rank, operands = editing.rank(node.inputs[0]), [editing.constant(v) for v in node.inputs[1:]]
    numbers = [int(a.item()) for a in operands if a is not None and a.size == 1]
    if not rank or len(numbers) != len(operands):
        return None
    if node.op_type == "Gather":
        axis, start, end = node.attributes.get_int("axis", 0), numbers[0], numbers[0] + 1 or _END
    elif len(numbers) >= 3 and numbers[3:] in ([], [1]):
        start, end, axis = numbers[:3]
    else:
        return None
    return Rows(axis % rank - rank, start, end)


def _row_inputs(node: ir.Node, rows: Rows) -> list[int] | None:
    """The inputs from which the node's rows come one for one, or None if it mixes rows."""
    kind, rank = node.op_type, editing.rank(node.outputs[0])
    others_read = any(v.uses() or v.is_graph_output() for v in node.outputs[1:])
    if node.domain not in ("", MICROSOFT) or rank is None or others_read:
        return None

    def axis(default: int) -> int:
        return node.attributes.get_int("axis", default) % rank - rank

    everything = [index for index, value in enumerate(node.inputs) if value is not None]
    if kind in _ELEMENTWISE or (kind in _NORMS and rows.axis < axis(-1)):
        return everything
    if kind in ("Softmax", "LogSoftmax"):
        assert node.graph is not None
        # Before opset 13 it takes every axis from its own on as one.
        old = node.graph.opset_imports[""] < 13
        return [0] if (rows.axis < axis(1) if old else rows.axis != axis(-1)) else None
    if kind == "MatMul" and rows.axis < -1 and all((editing.rank(v) or 0) > 1 for v in node.inputs):
        return [0] if rows.axis == -2 else [0, 1]
    if kind == "MultiHeadAttention" and rows.axis == -2 and editing.rank(node.inputs[0]) == 3:
        causal = node.attributes.get_int("unidirectional", 0)
        per_query_mask = 4 in everything and editing.rank(node.inputs[4]) not in (1, 2)
        if not causal and not per_query_mask and 1 in everything and max(everything) <= 5:
            return [index for index in (0, 5) if index in everything]
    return None


def _to_slice(node: ir.Node, rows: Rows) -> list[int] | None:
    """Of those, the ones to cut: an input that is broadcast along the axis stays as it is."""
    chosen, result = [], node.outputs[0].shape
    if (indices := _row_inputs(node, rows)) is None or result is None:
        return None
    for index in indices:
        value = node.inputs[index]
        weight = editing.constant(value)
        shape = weight.shape if weight is not None else value.shape if value else None
        if shape is None:
            if not (node.op_type == "MultiHeadAttention" and index == 5):  # Always four axes.
                return None
        elif len(shape) < -rows.axis or (shape[rows.axis] == 1 and result[rows.axis] != 1):
            continue
        elif not rows.at_edge and node.op_type in _ELEMENTWISE and len(indices) > 1:
            size = shape[rows.axis]
            if size != result[rows.axis] or getattr(size, "value", size) is None:
                return None
        chosen.append(index)
    return chosen or None


def _push(graph: ir.Graph, rows: Rows, takers: set[ir.Node]) -> int:
    """Narrow everything above `takers` that is read for these rows alone. Count the products."""
    cuts: dict[ir.Node, list[int]] = {taker: [0] for taker in takers}
    for node in reversed(graph):
        result = node.outputs[0]
        readers = result.uses()
        only_rows = readers and all(index in cuts.get(reader, ()) for reader, index in readers)
        free = node not in cuts and only_rows and not result.is_graph_output()
        if free and (indices := _to_slice(node, rows)):
            cuts[node] = indices
    narrowed = cuts.keys() - takers
    if not (products := sum(node.op_type == "MatMul" for node in narrowed)):
        return 0
    slices: dict[ir.Value, ir.Value] = {}
    for node in [node for node in graph if node in cuts]:
        add = Builder(node)
        for index in cuts[node]:
            value = node.inputs[index]
            assert value is not None
            if node in takers and value.producer() in narrowed:
                if node.op_type == "Slice":
                    editing.substitute(node.outputs[0], add("Identity", value))
                else:
                    first = np.zeros_like(editing.constant(node.inputs[1]))
                    node.replace_input_with(1, add.weight(first))
            elif node not in takers and value.producer() not in narrowed:
                if value not in slices:
                    bounds = (integers([number]) for number in (rows.start, rows.end, rows.axis))
                    slices[value] = add("Slice", value, *bounds)
                node.replace_input_with(index, slices[value])
    for node in narrowed:
        shape = node.outputs[0].shape
        assert shape is not None
        kept = rows.axis % len(shape)
        node.outputs[0].shape = ir.Shape(None if i == kept else dim for i, dim in enumerate(shape))
    return products


def push_slices(model: ir.Model, _: Build) -> Rewritten:
    model = passes.ShapeInferencePass(strict_mode=False)(modernize(model, opset=10)).model
    takers: dict[Rows, set[ir.Node]] = {}
    for node in model.graph:
        if rows := _taken(node):
            takers.setdefault(rows, set()).add(node)
    if not (products := sum(_push(model.graph, rows, nodes) for rows, nodes in takers.items())):
        raise NothingToDoError("every row of every product is read")
    return model, {"narrowed_products": products}
