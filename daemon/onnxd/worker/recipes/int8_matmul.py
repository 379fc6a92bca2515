"""int8 matrix products, with activation scales that are computed at run time.

With a scale for each row, a row's result does not depend on the rest of its batch. After a layer
norm no row can dwarf the others, so there all rows may share one scale, which is faster. A
calibrated scale would clip on inputs longer than the samples.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxd.worker.graph import editing
from onnxd.worker.graph.editing import MICROSOFT, Builder, reduce
from onnxd.worker.recipes.calibration import ChannelStats
from onnxd.worker.recipes.int8_outliers import Operands, split_outliers
from onnxd.worker.recipes.int8_weights import round_gptq, round_weights, smoothing_divisors
from onnxd.worker.values import Array

_MIN_PRODUCT_WEIGHTS = 1024
_MIN_TABLE_WEIGHTS = 1 << 20
# Reading a matrix from memory takes about as long as multiplying this many rows by it.
_ROWS_PER_READ = 32
# If the rows that these operators read are bounded in size, so are the rows that they write.
_KEEPS_ROWS_BOUNDED = {
    *("MatMul", "Gemm", "Add", "Reshape", "Transpose", "Gather", "MultiHeadAttention"),
    *("Relu", "Gelu", "BiasGelu", "FastGelu", "QuickGelu", "Tanh"),
}
# Where only one input decides the size of the output's numbers, its index. Attention averages its
# values, and the second input of Reshape and Gather is a shape or indices.
_DATA_INPUT = {"MultiHeadAttention": 2, "Reshape": 0, "Gather": 0}


def _transposes_matrix(node: ir.Node) -> bool:
    return node.op_type == "Transpose" and list(node.attributes.get_ints("perm", [1, 0])) == [1, 0]


def _weight(node: ir.Node) -> Array | None:
    """The node's weights as [inputs, outputs], if the node is a product that can be quantized."""
    if node.domain or node.op_type not in ("MatMul", "Gemm"):
        return None
    value = node.inputs[1]
    is_transposed = bool(node.attributes.get_int("transB", 0))
    # Tied weights are read through a transpose of the embedding table.
    producer = value.producer() if value else None
    if producer and _transposes_matrix(producer):
        value, is_transposed = producer.inputs[0], not is_transposed
    weight = editing.constant(value)
    if weight is None or weight.ndim != 2 or weight.dtype != np.float32:
        return None
    is_scaled = any(node.attributes.get_float(name, 1.0) != 1 for name in ("alpha", "beta"))
    if is_scaled or node.attributes.get_int("transA") or weight.size < _MIN_PRODUCT_WEIGHTS:
        return None
    return weight.T if is_transposed else weight


@dataclass
class Products:
    """The products that read one activation, and so share its quantization."""

    activation: ir.Value
    nodes: list[ir.Node]

    def weights(self) -> list[Array]:
        return [weight for weight in map(_weight, self.nodes) if weight is not None]

    def operands(self, stats: ChannelStats) -> Operands:
        """With copies of any outlier channels, whose nodes this adds to the graph."""
        plain = Operands(
            self.activation, np.ones(len(stats.mean), np.float32), self.weights(), stats
        )
        return split_outliers(Builder(self.nodes[0]), plain)

    def work(self, stats: ChannelStats) -> float:
        """Multiplications for one sample, with the time to read the weights counted as such."""
        rows = stats.rows_per_sample + _ROWS_PER_READ
        return rows * sum(weight.size for weight in self.weights())


def find_products(graph: ir.Graph) -> list[Products]:
    by_activation: dict[ir.Value, Products] = {}
    for node in graph:
        if _weight(node) is None:
            continue
        activation = node.inputs[0]
        if activation and not activation.is_initializer():
            by_activation.setdefault(activation, Products(activation, [])).nodes.append(node)
    return list(by_activation.values())


def _scale_constant_input(node: ir.Node, index: int, factors: Array) -> None:
    weight = editing.constant(editing.optional_input(node, index))
    if weight is not None:
        node.replace_input_with(index, Builder(node).weight(weight * factors))


def _is_constant_or_absent(node: ir.Node, index: int) -> bool:
    value = editing.optional_input(node, index)
    return value is None or editing.constant(value) is not None


def _fold_into_layer_norm(norm: ir.Node, factors: Array) -> bool:
    if not (_is_constant_or_absent(norm, 1) and _is_constant_or_absent(norm, 2)):
        return False
    _scale_constant_input(norm, 1, factors)
    _scale_constant_input(norm, 2, factors)
    return True


def _fold_into_attention(attention: ir.Node, factors: Array) -> bool:
    """Attention averages its values channel by channel, so scale the projection of the values."""
    has_past = len(attention.inputs) > 6
    if has_past or any(map(editing.is_read, attention.outputs[1:])):
        return False
    values = editing.optional_input(attention, 2)
    if values is None or not editing.sole_reader(values):
        return False
    projection = values.producer()
    if projection is None or projection.op_type != "MatMul":
        return False
    if not (_is_constant_or_absent(projection, 1) and _is_constant_or_absent(attention, 3)):
        return False
    _scale_constant_input(projection, 1, factors)
    bias = editing.constant(editing.optional_input(attention, 3))
    if bias is not None:  # The bias holds the query's and the key's parts before the value's.
        unchanged = np.ones(len(bias) - len(factors), np.float32)
        _scale_constant_input(attention, 3, np.r_[unchanged, factors])
    return True


def _fold_into_producer(layer: Products, factors: Array) -> bool:
    """Scale the activation's channels by changing the weights that produce it, if possible."""
    activation, producer = layer.activation, layer.activation.producer()
    readers = {node for node in activation.consumers() if node.op_type != "Shape"}
    if producer is None or activation.is_graph_output() or readers != set(layer.nodes):
        return False
    if producer.op_type == "LayerNormalization":
        return _fold_into_layer_norm(producer, factors)
    if producer.op_type == "MultiHeadAttention":
        return _fold_into_attention(producer, factors)
    return False


def best_zero_point(rows: Array) -> int:
    """The zero point that gives these rows the smallest scales: far below 128 after a GELU."""
    zero_points = np.arange(1, 255)[:, None]
    scales = np.maximum(rows.max(axis=1) / (255 - zero_points), -rows.min(axis=1) / zero_points)
    return int(zero_points[np.square(scales).mean(axis=1).argmin(), 0])


def add_row_scales(add: Builder, activation: ir.Value, zero_point: int) -> ir.Value:
    """Add the nodes that compute each row's scale at run time."""
    highest = reduce(add, "ReduceMax", activation, [-1], keepdims=1)
    to_fit_maximum = add("Mul", highest, np.float32(1 / (255 - zero_point)))
    lowest = reduce(add, "ReduceMin", activation, [-1], keepdims=1)
    to_fit_minimum = add("Mul", lowest, np.float32(-1 / zero_point))
    return add("Max", to_fit_maximum, to_fit_minimum, np.float32(1e-30))


def normalized_values(graph: ir.Graph) -> set[ir.Value]:
    """The outputs of layer norms, and the values computed from them whose rows stay bounded."""
    normalized: set[ir.Value] = set()
    for node in graph:
        if node.op_type.endswith(("LayerNormalization", "RMSNormalization")):
            normalized.add(node.outputs[0])
        elif node.op_type in _KEEPS_ROWS_BOUNDED:
            inputs = node.inputs
            if node.op_type in _DATA_INPUT:
                inputs = [editing.optional_input(node, _DATA_INPUT[node.op_type])]
            activations = [value for value in inputs if value and editing.constant(value) is None]
            if activations and normalized.issuperset(activations):
                normalized.add(node.outputs[0])
    return normalized


def _shared_scale_ratio(stats: ChannelStats) -> float:
    """How many times larger one scale for all rows is than a typical row's scale."""
    typical_row_range = np.sqrt(np.square(np.ptp(stats.rows, axis=1)).mean())
    return float((stats.high.max() - stats.low.min()) / max(typical_row_range, 1e-30))


def _reads_large_table(node: ir.Node) -> bool:
    if node.op_type != "Gather" or node.attributes.get_int("axis", 0) != 0:
        return False
    table = editing.constant(node.inputs[0])
    if table is None:
        return False
    return table.ndim == 2 and table.dtype == np.float32 and table.size >= _MIN_TABLE_WEIGHTS


def find_tables(graph: ir.Graph) -> list[ir.Node]:
    """Lookups in large embedding tables."""
    return [node for node in graph if _reads_large_table(node)]


def quantize_table(node: ir.Node) -> None:
    """Standardize each channel of the table, then quantize with a scale for each row."""
    add, table, indices = Builder(node), editing.constant(node.inputs[0]), node.inputs[1]
    assert table is not None
    mean, deviation = table.mean(0), np.maximum(table.std(0), 1e-30)
    table = (table - mean) / deviation
    scales = np.maximum(np.abs(table).max(1, keepdims=True) / 127, 1e-30)
    int8_rows = add("Gather", np.rint(table / scales).astype(np.int8), indices)
    float_rows = add("Cast", int8_rows, to=ir.DataType.FLOAT)
    standardized = add("Mul", float_rows, add("Gather", scales, indices))
    editing.substitute(node.outputs[0], add("Add", add("Mul", standardized, deviation), mean))


def _round_all(weights: list[Array], stats: ChannelStats) -> Iterator[tuple[Array, Array]]:
    """Each matrix in int8, with its scales. The matrices read one input, so are rounded as one."""
    joined = np.hstack(weights)
    rounded, scales = round_weights(joined)
    if stats.covariance is not None:
        second_moment = stats.covariance + np.outer(stats.mean, stats.mean)
        rounded = round_gptq(joined / scales, second_moment, "adjacent")
    boundaries = np.cumsum([weight.shape[1] for weight in weights])[:-1]
    return zip(np.split(rounded, boundaries, 1), np.split(scales, boundaries), strict=True)


def biased_result(node: ir.Node) -> tuple[ir.Value, ir.Value | None]:
    """The product's result after its bias, and that bias: a Gemm's own, or one that an Add adds."""
    result, bias = node.outputs[0], editing.optional_input(node, 2)
    reader = editing.sole_reader(result)
    if bias is None and reader and reader.op_type == "Add":
        for other in reader.inputs:
            if (added := editing.constant(other)) is not None and added.ndim == 1:
                return reader.outputs[0], other
    return result, bias


def _quantize_dynamic(
    nodes: list[ir.Node], activation: ir.Value, operands: Operands, per_row: bool
) -> None:
    add, weights, stats = Builder(nodes[0]), operands.weights, operands.stats
    scale: ir.Value | np.float32
    zero_point: ir.Value | np.uint8
    if per_row:
        # The kernel takes one scale, so rows are divided before it and multiplied after it.
        scale, zero_point = np.float32(1), np.uint8(best_zero_point(stats.rows))
        row_scales = add_row_scales(add, activation, int(zero_point))
        quantized = add("QuantizeLinear", add("Div", activation, row_scales), scale, zero_point)
    else:
        quantizing = ir.node("DynamicQuantizeLinear", [activation], num_outputs=3)
        add.graph.insert_before(add.anchor, quantizing)
        quantized, scale, zero_point = quantizing.outputs
    for node, (int8_weight, weight_scales) in zip(nodes, _round_all(weights, stats), strict=True):
        add = Builder(node)
        inputs: tuple[object, ...] = (quantized, int8_weight, scale, weight_scales, zero_point)
        result, bias = biased_result(node)
        added = editing.constant(bias)
        if not per_row and added is not None and added.shape == weight_scales.shape:
            inputs, bias = (*inputs, None, bias), None  # The kernel adds it as it writes.
        product = add(f"{MICROSOFT}.MatMulIntegerToFloat", *inputs)
        if per_row:
            product = add("Mul", product, row_scales)
        editing.substitute(result, add("Add", product, bias) if bias else product)


def quantize_products(
    layer: Products, stats: ChannelStats, smoothing: float, sharing: float
) -> None:
    """Smooth and quantize the layer's products.

    Rows share a scale if that scale is less than `sharing` times a typical row's.
    """
    operands = layer.operands(stats)
    operands = operands.divided(
        smoothing_divisors(operands.stats.peak, operands.weight_peak, smoothing)
    )
    activation, factors = operands.activation, 1 / operands.divisors
    is_split = activation is not layer.activation
    if is_split or (smoothing and not _fold_into_producer(layer, factors)):
        activation = Builder(layer.nodes[0])("Mul", activation, factors)
    per_row = _shared_scale_ratio(operands.stats) >= sharing
    _quantize_dynamic(layer.nodes, activation, operands, per_row)
