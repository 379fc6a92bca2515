"""Replace what an exporter wrote where it differs from PyTorch on inputs that probes seldom have.

These work on the ONNX graph, so most serve both exporters, and TorchScript too. Those for masked
rows and for scaled sizes know their nodes by the names that torch.export gives them.
"""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from onnxd.worker.export.torch import resizes
from onnxd.worker.graph import editing, scatters
from onnxd.worker.graph.editing import Builder, integers
from onnxd.worker.graph.masks import may_hold_minus_infinity

# Returns what should replace the node's output, or None.
_Correction = Callable[[ir.Node], ir.Value | None]
# What models put between a probability and its logarithm.
_OFFSETS = {"Add", "Sub", "Clip", "Max", "Min"}
_FIRST_OPSET_WITH_ALLOWZERO = 14


def _log_sigmoid(node: ir.Node) -> ir.Value | None:
    """The runtime's sigmoid is 0 from -18 down, and its logarithm is then infinite."""
    if not (sigmoid := editing.producer(node.inputs[0], "Sigmoid")):
        return None
    add = Builder(node)
    return add("Neg", add("Softplus", add("Neg", sigmoid.inputs[0])))


def _reaches_log(value: ir.Value) -> bool:
    return any(
        node.op_type == "Log" or (node.op_type in _OFFSETS and _reaches_log(node.outputs[0]))
        for node in value.consumers()
        if sum(bool(v) and editing.constant(v) is None for v in node.inputs) == 1
    )


def _sigmoid_under_log(node: ir.Node) -> ir.Value | None:
    """The runtime's sigmoid is off by 1e-7, which `log(p + 1e-8)` turns into whole units."""
    (output,) = node.outputs
    is_direct = all(reader.op_type == "Log" for reader in output.consumers())
    if is_direct or not (output.dtype and _reaches_log(output)):
        return None
    add = Builder(node)
    odds = add("Exp", add("Neg", node.inputs[0]))
    return add("Reciprocal", add("Add", odds, np.ones((), output.dtype.numpy())))


def _attention_on_masked_rows(node: ir.Node) -> ir.Value | None:
    """PyTorch's attention gives zeros for a row that is all -inf, as under left padding.

    The exporter guards against NaN only where the mask is boolean.
    """
    softmax = editing.producer(node.inputs[0], "Softmax")
    masked = softmax and editing.producer(softmax.inputs[0], "Add")
    if not masked or not (node.outputs[0].name or "").startswith("scaled_dot_product_attention"):
        return None
    if not may_hold_minus_infinity(masked.inputs[1]):
        return None
    add, weights = Builder(node), node.inputs[0]
    assert weights and weights.dtype
    guarded = add("Where", add("IsNaN", weights), np.zeros((), weights.dtype.numpy()), weights)
    guarded.type, guarded.shape = weights.type, weights.shape
    return add("MatMul", guarded, node.inputs[1])


def _last_marked_token(node: ir.Node) -> ir.Value | None:
    """`states[is_end].view(batch, -1, width)[:, -1]`, as in BART's and T5's classifiers.

    Their check that all rows have as many end tokens is not exported, and without it a row could
    get another row's answer. So each row's own last one is taken.
    """
    view = editing.producer(node.inputs[0], "Reshape")
    selection = view and editing.producer(view.inputs[0], "GatherND")
    places = selection and editing.producer(selection.inputs[1], "Transpose")
    search = places and editing.producer(places.inputs[0], "NonZero")
    if not (view and selection and search) or node.attributes.get_int("axis") != 1:
        return None
    states, is_end, index = selection.inputs[0], search.inputs[0], editing.constant(node.inputs[1])
    ranks = [editing.rank(value) for value in (states, is_end, view.outputs[0])]
    if ranks != [3, 2, 3] or index is None or index.tolist() != -1:
        return None
    add = Builder(node)
    marks = add("Cast", is_end, to=ir.DataType.INT32)
    last = add("ArgMax", marks, axis=1, select_last_index=1)
    # A row without one is an error in the library, so its index is put out of range.
    last = add("Where", add("GatherElements", is_end, last, axis=1), last, integers([1 << 30]))
    return add("GatherND", states, last, batch_dims=1)


def _range_of_fractions(node: ir.Node) -> ir.Value | None:
    """The runtimes add up the steps, so a long axis of time drifts. PyTorch multiplies."""
    (start, _, step), dtype = node.inputs, node.outputs[0].dtype
    known_step = editing.constant(step)
    if (
        not dtype
        or not dtype.is_floating_point()
        or (known_step is not None and known_step % 1 == 0)
    ):
        return None
    add = Builder(node)
    count = add("Size", add("Range", *node.inputs))
    numbers = add("Cast", add("Range", np.int64(0), count, np.int64(1)), to=dtype)
    return add("Add", start, add("Mul", numbers, step))


def _extreme(add: Builder, comparison: str, first: ir.Value, *others: ir.Value | None) -> ir.Value:
    for other in filter(None, others):
        first = add("Where", add(comparison, other, first), other, first)
    return first


def _max_or_min(node: ir.Node) -> ir.Value:
    first, *others = node.inputs
    assert first
    return _extreme(Builder(node), "Greater" if node.op_type == "Max" else "Less", first, *others)


def _clip(node: ir.Node) -> ir.Value:
    add, (value, low, high) = Builder(node), (editing.optional_input(node, n) for n in range(3))
    assert value
    return add("Identity", _extreme(add, "Less", _extreme(add, "Greater", value, low), high))


def _sign(node: ir.Node) -> ir.Value:
    add = Builder(node)
    sign = add("Sign", add("Cast", node.inputs[0], to=ir.DataType.FLOAT))
    return add("Cast", sign, to=ir.DataType.INT64)


def _reduce(node: ir.Node) -> ir.Value | None:
    add, value = Builder(node), node.inputs[0]
    given = editing.optional_input(node, 1)
    axes = editing.constant(given) if given else node.attributes.get_ints("axes", ())
    keeps_axes = node.attributes.get_int("keepdims", 1)
    if axes is None or (keeps_axes and not len(axes)):
        return None
    if not len(axes):
        value, axes = add("Reshape", value, integers([-1])), [0]
    for axis in map(int, axes):
        index = add(node.op_type.replace("Reduce", "Arg"), value, axis=axis)
        value = add("GatherElements", value, index, axis=axis)
    return value if keeps_axes else add("Squeeze", value, np.array(axes, np.int64))


_OF_ANY_TYPE: dict[str, _Correction] = {
    "Cast": resizes.scaled_size,
    "Gather": _last_marked_token,
    "Log": _log_sigmoid,
    "MatMul": _attention_on_masked_rows,
    "Range": _range_of_fractions,
    "Resize": resizes.resize,
    "ScatterND": scatters.on_flat_values,
    "Sigmoid": _sigmoid_under_log,
}
# ONNX Runtime's kernels for these misorder two int64 values that differ first in bit 31, such as
# 0 and 3,000,000,000. Its comparisons and its ArgMax are right.
_OF_INT64: dict[str, _Correction] = {
    **dict.fromkeys(("Max", "Min"), _max_or_min),
    **dict.fromkeys(("ReduceMax", "ReduceMin"), _reduce),
    "Clip": _clip,
    "Sign": _sign,
}


def _from_int64_inputs(graph: ir.Graph) -> set[ir.Node]:
    """The nodes that such an input's values reach. Sizes are never large enough to matter."""
    values = [value for value in graph.inputs if value.dtype == ir.DataType.INT64]
    nodes: set[ir.Node] = set()
    while values:
        for node in values.pop().consumers():
            if node not in nodes and node.op_type not in ("Shape", "Size"):
                nodes.add(node)
                values += node.outputs
    return nodes


def _allow_empty_reshapes(model: ir.Model) -> None:
    """The runtime rewrites a traced `x.reshape(y.shape)` with -1, which fails on an empty tensor.

    RetinaNet has one on an image without objects. The runtime leaves a Reshape with allowzero.
    """
    if model.opset_imports[""] < _FIRST_OPSET_WITH_ALLOWZERO:
        return
    for node in model.graph.all_nodes():
        sizes = editing.producer(node.inputs[1], "Concat") if node.op_type == "Reshape" else None
        if sizes and all(map(_is_size_of_a_tensor, sizes.inputs)):
            node.attributes["allowzero"] = ir.AttrInt64("allowzero", 1)


def _is_size_of_a_tensor(value: ir.Value | None) -> bool:
    for operator in ("Unsqueeze", "Gather", "Shape"):
        if not (node := editing.producer(value, operator)):
            return False
        value = node.inputs[0]
    return True


def correct(model: ir.Model) -> None:
    """Edit the model in place."""
    _allow_empty_reshapes(model)
    from_inputs = _from_int64_inputs(model.graph)
    suspects = [
        node
        for node in model.graph.all_nodes()
        if node.op_type in _OF_ANY_TYPE or (node.op_type in _OF_INT64 and node in from_inputs)
    ]
    values = (value for node in suspects for value in (node.inputs[0], *node.outputs))
    if any(value and value.type is None for value in values):  # The tracer records no types.
        passes.ShapeInferencePass(strict_mode=False, check_type=False)(model)
    for node in suspects:
        (output,) = node.outputs
        correction = _OF_ANY_TYPE.get(node.op_type)
        if output.dtype == ir.DataType.INT64:
            correction = _OF_INT64.get(node.op_type, correction)
        if correction and (replacement := correction(node)):
            editing.substitute(output, replacement)
    if suspects:
        editing.tidy(model)
