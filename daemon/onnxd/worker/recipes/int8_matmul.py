"""int8 matrix products, with activation scales that are found at run time.

With a scale for each row, a row's result does not depend on the rest of its batch. Behind a layer
norm no row can dwarf the others, so there the rows may share one, which is faster. A calibrated
scale would clip on inputs longer than the samples.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxd.worker.graph import editing
from onnxd.worker.graph.editing import MICROSOFT, Builder, integers
from onnxd.worker.recipes.calibration import Channels
from onnxd.worker.recipes.int8_conv import activation_grid
from onnxd.worker.recipes.int8_weights import balance, round_together, round_weights
from onnxd.worker.values import Array

_FEWEST_WEIGHTS, _LEAST_TABLE = 1024, 1 << 20
_BOUNDED_STEPS = {
    *("MatMul", "Gemm", "Add", "Reshape", "Transpose", "Gather", "MultiHeadAttention"),
    *("Relu", "Gelu", "BiasGelu", "FastGelu", "QuickGelu", "Tanh"),
}


def _weight(node: ir.Node) -> Array | None:
    """The node's weights as [inputs, outputs], if it is a product that int8 can take."""
    if node.domain or node.op_type not in ("MatMul", "Gemm"):
        return None
    value, flag = node.inputs[1], node.attributes.get_int("transB", 0)
    transposed = bool(flag)
    # Tied weights are read through a transpose of the embedding table.
    producer = value.producer() if value else None
    if (
        producer
        and producer.op_type == "Transpose"
        and list(producer.attributes.get_ints("perm", [1, 0])) == [1, 0]
    ):
        value, transposed = producer.inputs[0], not transposed
    weight = editing.constant(value)
    if weight is None or weight.ndim != 2 or weight.dtype != np.float32:
        return None
    scaled = any(node.attributes.get_float(name, 1.0) != 1 for name in ("alpha", "beta"))
    if scaled or node.attributes.get_int("transA") or weight.size < _FEWEST_WEIGHTS:
        return None
    return weight.T if transposed else weight


@dataclass
class Products:
    """The products that read one activation, and so share its quantization."""

    activation: ir.Value
    nodes: list[ir.Node]

    def weights(self) -> list[Array]:
        return [weight for weight in map(_weight, self.nodes) if weight is not None]

    def work(self, seen: Channels) -> float:
        return seen.rows_per_sample * sum(weight.size for weight in self.weights())


def find_products(graph: ir.Graph) -> list[Products]:
    found: dict[ir.Value, Products] = {}
    for node in graph:
        if _weight(node) is not None and (value := node.inputs[0]) and not value.is_initializer():
            found.setdefault(value, Products(value, [])).nodes.append(node)
    return list(found.values())


def _scale_input(node: ir.Node, index: int, factor: Array) -> None:
    weight = editing.constant(node.inputs[index]) if index < len(node.inputs) else None
    if weight is not None:
        node.replace_input_with(index, Builder(node).weight(weight * factor))


def _constant_inputs(node: ir.Node, *indices: int) -> bool:
    given = [node.inputs[i] for i in indices if i < len(node.inputs) and node.inputs[i]]
    return all(editing.constant(value) is not None for value in given)


def _fold(layer: Products, factor: Array) -> bool:
    """Multiply the activation's channels by changing the weights that produce it, if possible."""
    value, producer = layer.activation, layer.activation.producer()
    readers = {node for node in value.consumers() if node.op_type != "Shape"}
    if producer is None or value.is_graph_output() or readers != set(layer.nodes):
        return False
    if producer.op_type == "LayerNormalization" and _constant_inputs(producer, 1, 2):
        _scale_input(producer, 1, factor)
        _scale_input(producer, 2, factor)
        return True
    # An attention's output is a mixture of its values, channel by channel.
    if producer.op_type == "MultiHeadAttention" and 3 <= len(producer.inputs) <= 6:
        values = producer.inputs[2]
        source = values.producer() if values and editing.sole_reader(values) else None
        others_read = any(v.uses() or v.is_graph_output() for v in producer.outputs[1:])
        plain = source and source.op_type == "MatMul" and _constant_inputs(source, 1)
        if source and plain and _constant_inputs(producer, 3) and not others_read:
            _scale_input(source, 1, factor)
            if (bias := editing.constant([*producer.inputs, None][3])) is not None:
                _scale_input(
                    producer, 3, np.r_[np.ones(len(bias) - len(factor), np.float32), factor]
                )
            return True
    return False


def _zero_point(rows: Array) -> int:
    """The one that gives rows the finest steps: far below 128 after a GELU or a ReLU."""
    points = np.arange(1, 255)[:, None]
    steps = np.maximum(rows.max(axis=1) / (255 - points), -rows.min(axis=1) / points)
    return int(points[np.square(steps).mean(axis=1).argmin(), 0])


def _by_row(add: Builder, value: ir.Value, seen: Channels) -> tuple[ir.Value, np.uint8, ir.Value]:
    """The activation in steps of each row's own size, its zero point, and those steps."""

    def extreme(kind: str) -> ir.Value:
        if add.graph.opset_imports[""] < 18:
            return add(kind, value, axes=[-1])
        return add(kind, value, integers([-1]))

    zero = _zero_point(seen.rows)
    above = add("Mul", extreme("ReduceMax"), np.float32(1 / (255 - zero)))
    below = add("Mul", extreme("ReduceMin"), np.float32(-1 / zero))
    step = add("Max", above, below, np.float32(1e-30))
    return add("Div", value, step), np.uint8(zero), step


def normalized(graph: ir.Graph) -> set[ir.Value]:
    """The outputs of layer norms, and what only weights and bounded steps make of those."""
    found: set[ir.Value] = set()
    for node in graph:
        # An attention's output is a mixture of its values; a reshape's second input is a shape.
        places = {"MultiHeadAttention": slice(2, 3), "Reshape": slice(1), "Gather": slice(1)}
        read = [v for v in node.inputs[places.get(node.op_type, slice(None))] if v]
        varying = [value for value in read if editing.constant(value) is None]
        follows = node.op_type in _BOUNDED_STEPS and varying and found.issuperset(varying)
        if follows or node.op_type.endswith(("LayerNormalization", "RMSNormalization")):
            found.add(node.outputs[0])
    return found


def _coarsening(seen: Channels) -> float:
    """How much coarser one scale for all rows is than the typical row's own."""
    own = np.sqrt(np.square(np.ptp(seen.rows, axis=1)).mean())
    return float((seen.high.max() - seen.low.min()) / max(own, 1e-30))


def find_tables(graph: ir.Graph) -> list[ir.Node]:
    """Lookups in large embedding tables."""
    tables = (
        (node, editing.constant(node.inputs[0])) for node in graph if node.op_type == "Gather"
    )
    return [
        node
        for node, table in tables
        if table is not None and table.ndim == 2 and table.dtype == np.float32
        if table.size >= _LEAST_TABLE and not node.attributes.get_int("axis", 0)
    ]


def quantize_table(node: ir.Node) -> None:
    """With a scale for each row, after the channels are centred and evened out."""
    add, table, rows = Builder(node), editing.constant(node.inputs[0]), node.inputs[1]
    assert table is not None
    middle, spread = table.mean(0), np.maximum(table.std(0), 1e-30)
    table = (table - middle) / spread
    scales = np.maximum(np.abs(table).max(1, keepdims=True) / 127, 1e-30)
    whole = add("Gather", np.rint(table / scales).astype(np.int8), rows)
    scaled = add("Mul", add("Cast", whole, to=ir.DataType.FLOAT), add("Gather", scales, rows))
    editing.substitute(node.outputs[0], add("Add", add("Mul", scaled, spread), middle))


def _rounded(weights: list[Array], seen: Channels) -> Iterator[tuple[Array, Array]]:
    whole, scales = round_weights(joined := np.hstack(weights))
    if seen.covariance is not None:
        moment = seen.covariance + np.outer(seen.mean, seen.mean)
        whole = round_together(joined / scales, moment, pairs_known=True)
    ends = np.cumsum([own.shape[1] for own in weights])[:-1]
    return zip(np.split(whole, ends, 1), np.split(scales, ends), strict=True)


def _statically(
    layer: Products, add: Builder, value: ir.Value, weights: list[Array], seen: Channels
) -> None:
    grid = activation_grid(seen, "minmax")
    value = add("DequantizeLinear", add("QuantizeLinear", value, *grid), *grid)
    for node, (whole, scales) in zip(layer.nodes, _rounded(weights, seen), strict=True):
        node.replace_input_with(0, value)
        node.replace_input_with(1, add("DequantizeLinear", whole, scales, whole[0] * 0, axis=1))
        node.attributes.pop("transB", None)


def quantize_products(
    layer: Products, seen: Channels, smoothing: float, sharing: float, static: bool = False
) -> None:
    """Rows share a scale if that makes their steps at most `sharing` times as coarse.

    A `static` scale is calibrated, for a provider that takes no other.
    """
    add, value, weights = Builder(layer.nodes[0]), layer.activation, layer.weights()
    if smoothing:
        peak = np.max([np.abs(weight).max(axis=1) for weight in weights], axis=0)
        divisor = balance(seen.peak, peak, smoothing)
        weights, seen = [weight * divisor[:, None] for weight in weights], seen.divided(divisor)
        if not _fold(layer, 1 / divisor):
            value = add("Mul", value, 1 / divisor)
    if static:
        _statically(layer, add, value, weights, seen)
        return
    step: ir.Value | np.float32
    zero: ir.Value | np.uint8
    if by_row := _coarsening(seen) >= sharing:
        value, zero, row_steps = _by_row(add, value, seen)
        step = np.float32(1)
        rounded = add("QuantizeLinear", value, step, zero)
    else:
        rounding = ir.node("DynamicQuantizeLinear", [value], num_outputs=3)
        add.graph.insert_before(add.anchor, rounding)
        rounded, step, zero = rounding.outputs
    for node, (whole, scales) in zip(layer.nodes, _rounded(weights, seen), strict=True):
        add = Builder(node)
        result = add(f"{MICROSOFT}.MatMulIntegerToFloat", rounded, whole, step, scales, zero)
        if by_row:
            result = add("Mul", result, row_steps)
        if len(node.inputs) > 2 and node.inputs[2]:
            result = add("Add", result, node.inputs[2])
        editing.substitute(node.outputs[0], result)
        add.graph.remove(node, safe=True)
