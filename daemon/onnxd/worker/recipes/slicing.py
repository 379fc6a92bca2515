"""Do not compute rows that nobody reads.

Where a Gather or Slice takes only some rows of a value, such as a classifier's first token, the
slice moves up through every operator that treats rows separately, and through an attention's
query. The outputs do not change.
"""

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from onnxd.messages import Build
from onnxd.worker.graph import editing
from onnxd.worker.graph.editing import MICROSOFT, Builder, integers
from onnxd.worker.recipes import NothingToDoError, Rewritten, masks, modernize

_END_OF_AXIS = 2**63 - 1
_ELEMENTWISE = {
    *("Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Where", "Identity", "Cast", "Neg", "Abs"),
    *("Relu", "LeakyRelu", "Gelu", "Sigmoid", "Tanh", "Erf", "Sqrt", "Reciprocal", "Exp", "Clip"),
    *("HardSigmoid", "HardSwish", "Softplus", "Mish", "Elu", "BiasGelu", "FastGelu", "QuickGelu"),
}
_NORMS = ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
# Indices among the inputs of MultiHeadAttention.
_QUERY, _KEY, _MASK, _BIAS = 0, 1, masks.MASK_INPUT["MultiHeadAttention"], masks.BIAS_INPUT


@dataclass(frozen=True)
class Rows:
    """A range along one axis. The axis is negative, so that it survives broadcasting."""

    axis: int
    start: int
    end: int

    @property
    def is_first_or_last(self) -> bool:
        """Whether this is the first or last row, which is also a valid slice of a size-1 axis."""
        return (self.start, self.end) in ((0, 1), (-1, _END_OF_AXIS))


def _from_end(axis: int, rank: int) -> int:
    return axis % rank - rank


def _rows_taken(node: ir.Node) -> Rows | None:
    """The rows that the node selects, if it is a Gather or Slice of one constant range."""
    if node.domain or node.op_type not in ("Gather", "Slice"):
        return None
    rank = editing.rank(node.inputs[0])
    if not rank:
        return None
    operands = []
    for constant in map(editing.constant, node.inputs[1:]):
        if constant is None or constant.size != 1:
            return None
        operands.append(int(constant.item()))
    if node.op_type == "Gather":
        axis, start = node.attributes.get_int("axis", 0), operands[0]
        end = _END_OF_AXIS if start == -1 else start + 1
    elif len(operands) >= 3 and operands[3:] in ([], [1]):  # The step is absent or 1.
        start, end, axis = operands[:3]
    else:
        return None
    return Rows(_from_end(axis, rank), start, end)


def _attention_row_inputs(node: ir.Node, given: list[int]) -> list[int] | None:
    """The query and the bias, if each query's result is independent of the query's position."""
    is_causal = node.attributes.get_int("unidirectional", 0)
    has_mask_per_query = _MASK in given and editing.rank(node.inputs[_MASK]) not in (1, 2)
    if is_causal or has_mask_per_query:
        return None
    has_past = max(given) > _BIAS
    if has_past or _KEY not in given:
        return None
    return [index for index in (_QUERY, _BIAS) if index in given]


def _row_inputs(node: ir.Node, rows: Rows) -> list[int] | None:
    """The inputs whose row i gives the node's output row i, or None if the node mixes rows."""
    operator, rank = node.op_type, editing.rank(node.outputs[0])
    other_outputs_are_read = any(map(editing.is_read, node.outputs[1:]))
    if node.domain not in ("", MICROSOFT) or rank is None or other_outputs_are_read:
        return None

    def node_axis(default: int) -> int:
        return _from_end(node.attributes.get_int("axis", default), rank)

    given = [index for index, value in enumerate(node.inputs) if value is not None]
    if operator in _ELEMENTWISE or (operator in _NORMS and rows.axis < node_axis(-1)):
        return given
    if operator in ("Softmax", "LogSoftmax"):
        assert node.graph is not None
        if node.graph.opset_imports[""] < 13:  # Softmax then spans its axis and all later axes.
            mixes_rows = rows.axis >= node_axis(1)
        else:
            mixes_rows = rows.axis == node_axis(-1)
        return None if mixes_rows else [0]
    if operator == "MatMul" and rows.axis < -1:
        if any((editing.rank(value) or 0) < 2 for value in node.inputs):
            return None
        return [0] if rows.axis == -2 else [0, 1]
    if operator == "MultiHeadAttention" and rows.axis == -2 and editing.rank(node.inputs[0]) == 3:
        return _attention_row_inputs(node, given)
    return None


def _shape_of(value: ir.Value | None) -> ir.Shape | None:
    weight = editing.constant(value)
    if weight is not None:
        return ir.Shape(weight.shape)
    return value.shape if value else None


def _axis_before_moving(node: ir.Node, axis: int) -> int | None:
    """The axis of a Transpose's or Reshape's input that becomes `axis`, if one does unchanged."""
    before, after = _shape_of(node.inputs[0]), node.outputs[0].shape
    if before is None or after is None or len(after) < -axis:
        return None
    if node.op_type == "Transpose":
        order = node.attributes.get_ints("perm") or range(len(after))[::-1]
        return _from_end(order[axis], len(before))
    kept = len(after) + axis + 1
    keeps_axes = len(before) >= kept and all(map(editing.is_same_size, before[:kept], after[:kept]))
    has_fixed_rest = all(isinstance(size, int) and size for size in after[kept:])
    return _from_end(kept - 1, len(before)) if keeps_axes and has_fixed_rest else None


def _rows_needed(node: ir.Node, rows: Rows) -> dict[int, Rows]:
    """By input, the rows from which the node computes just `rows`. Empty if it cannot."""
    if node.op_type not in ("Transpose", "Reshape"):
        return dict.fromkeys(_inputs_to_slice(node, rows), rows)
    axis = _axis_before_moving(node, rows.axis)
    return {} if axis is None else {0: replace(rows, axis=axis)}


def _inputs_to_slice(node: ir.Node, rows: Rows) -> list[int]:
    """The inputs to slice so that the node computes only `rows`. Empty if that cannot be done."""
    row_inputs, output_shape = _row_inputs(node, rows), node.outputs[0].shape
    if row_inputs is None or output_shape is None:
        return []
    # An input not known to be as long as the output may be broadcast at run time.
    needs_same_size = (
        not rows.is_first_or_last and node.op_type in _ELEMENTWISE and len(row_inputs) > 1
    )
    to_slice = []
    for index in row_inputs:
        shape = _shape_of(node.inputs[index])
        if shape is None:
            has_four_axes = node.op_type == "MultiHeadAttention" and index == _BIAS
            if not has_four_axes:
                return []
        elif len(shape) < -rows.axis or (shape[rows.axis] == 1 and output_shape[rows.axis] != 1):
            continue  # The input is broadcast along the axis, so it stays as it is.
        elif needs_same_size and not editing.is_same_size(
            shape[rows.axis], output_shape[rows.axis]
        ):
            return []
        to_slice.append(index)
    return to_slice


def _nodes_to_narrow(graph: ir.Graph, rows: Rows, takers: set[ir.Node]) -> dict[ir.Node, Rows]:
    """The nodes of whose result only some rows are read, each with those rows."""
    narrowed = {}
    rows_read = {(taker, 0): rows for taker in takers}
    for node in reversed(graph):
        result = node.outputs[0]
        read = {rows_read.get(use) for use in result.uses()}
        if node in takers or result.is_graph_output() or len(read) != 1:
            continue
        if (result_rows := read.pop()) and (needed := _rows_needed(node, result_rows)):
            narrowed[node] = result_rows
            rows_read |= {(node, index): input_rows for index, input_rows in needed.items()}
    return narrowed


def _reshape_any_rows(node: ir.Node, rows: Rows) -> None:
    """Let a Reshape copy the sizes of its leading axes from its input."""
    shape = node.outputs[0].shape
    assert shape is not None
    kept = len(shape) + rows.axis + 1
    rest = [size for size in shape[kept:] if isinstance(size, int)]
    node.replace_input_with(1, Builder(node).weight(integers([0] * kept + rest)))
    node.attributes.pop("allowzero", None)


def _take_from_narrowed(taker: ir.Node) -> None:
    """Update a Gather or Slice whose input now holds only the rows that it took."""
    add = Builder(taker)
    if taker.op_type == "Slice":
        editing.substitute(taker.outputs[0], add("Identity", taker.inputs[0]))
    else:
        first_row = np.zeros_like(editing.constant(taker.inputs[1]))
        taker.replace_input_with(1, add.weight(first_row))


def _push_slice(graph: ir.Graph, rows: Rows, takers: set[ir.Node]) -> int:
    """Narrow the nodes before `takers` to compute only `rows`. Return how many are products."""
    narrowed = _nodes_to_narrow(graph, rows, takers)
    product_count = sum(node.op_type == "MatMul" for node in narrowed)
    if not product_count:
        return 0
    needed = {node: _rows_needed(node, node_rows) for node, node_rows in narrowed.items()}
    slices: dict[tuple[ir.Value, Rows], ir.Value] = {}
    for node in list(graph):
        if node in takers:
            assert node.inputs[0] is not None
            if node.inputs[0].producer() in narrowed:
                _take_from_narrowed(node)
        for index, part in needed.get(node, {}).items():
            value = node.inputs[index]
            assert value is not None
            if value.producer() in narrowed:
                continue
            if (value, part) not in slices:
                bounds = [integers([number]) for number in (part.start, part.end, part.axis)]
                slices[value, part] = Builder(node)("Slice", value, *bounds)
            node.replace_input_with(index, slices[value, part])
    for node, node_rows in narrowed.items():
        if node.op_type == "Reshape":
            _reshape_any_rows(node, node_rows)
        result = node.outputs[0]
        assert result.shape is not None
        dims: list[int | ir.SymbolicDim | None] = list(result.shape)
        dims[node_rows.axis % len(dims)] = None
        result.shape = ir.Shape(dims)
    return product_count


def push_slices(model: ir.Model, _: Build) -> Rewritten:
    model = passes.ShapeInferencePass(strict_mode=False)(modernize(model, opset=10)).model
    takers_by_rows: dict[Rows, set[ir.Node]] = {}
    for node in model.graph:
        if rows := _rows_taken(node):
            takers_by_rows.setdefault(rows, set()).add(node)
    product_count = 0
    for rows, takers in takers_by_rows.items():
        product_count += _push_slice(model.graph, rows, takers)
    if not product_count:
        raise NothingToDoError("every row of every product is read")
    return model, {"narrowed_products": product_count}
