"""Values for an input that an operator reads as indices, a shape, axes, a count or a split.

Each rule proposes values, likeliest first. A rule may guess: the search keeps only values on which
the source model runs and gives its declared output shapes.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxd.worker.graph import protos
from onnxd.worker.graph.facts import GraphFacts, Use

_MAX_PROPOSALS_PER_USE = 24


@dataclass(frozen=True)
class Site:
    """One use of an input, under one choice of sizes."""

    facts: GraphFacts
    use: Use
    shape: tuple[int, ...]
    sizes: Mapping[str, int]
    rng: np.random.Generator

    @property
    def count(self) -> int:
        """The number of elements in the input."""
        return math.prod(self.shape)

    def input_shape(self, index: int = 0) -> list[int]:
        """The shape of one of the node's inputs. Empty if it is unknown."""
        return self.facts.shape(self.use.node.input[index], self.sizes) or []

    def output_shape(self, index: int = 0) -> list[int]:
        """The shape of one of the node's outputs. Empty if it is unknown."""
        return self.facts.shape(self.use.node.output[index], self.sizes) or []

    def axis(self, default: int = 0) -> int:
        return protos.attribute(self.use.node, "axis", default)

    def size_changes(self) -> list[tuple[int, int]]:
        """Each axis's size before and after the operator."""
        return list(zip(self.input_shape(), self.output_shape(), strict=True))


Rule = Callable[[Site], Iterable[Any]]


def _select_axes(site: Site, per_axis: list[Any]) -> Iterable[Any]:
    """From a value for each axis: those for the node's `axes`, then each subset that fits."""
    for attribute in site.use.node.attribute:
        if attribute.name == "axes":
            yield [per_axis[axis] for axis in attribute.ints]
    yield from itertools.combinations(per_axis, site.count)


def _target_shape(site: Site) -> Iterable[Any]:
    yield from _select_axes(site, site.output_shape())
    yield from _select_axes(site, site.input_shape())
    yield [-1] + [1] * (site.count - 1)


def _axes(site: Site) -> Iterable[Any]:
    rank = len(site.input_shape())
    if site.use.node.op_type == "Unsqueeze":  # Its axes are counted in the output.
        rank += site.count
    return itertools.combinations(range(rank or site.count), site.count)


def _slice_ends(site: Site) -> Iterable[Any]:
    return [*_select_axes(site, site.output_shape()), [2] * site.count]


def _split_sizes(site: Site) -> Iterable[Any]:
    node, axis = site.use.node, site.axis()
    if node.op_type == "Split":
        output_shapes = [site.output_shape(index) for index in range(len(node.output))]
        if all(output_shapes):
            yield [shape[axis] for shape in output_shapes]
    yield [len(part) for part in np.array_split(range(site.input_shape()[axis]), site.count)]


def _pads(site: Site) -> Iterable[Any]:
    growths = [after - before for before, after in site.size_changes()]
    for chosen in itertools.combinations(growths, site.count // 2):
        yield [growth // 2 for growth in chosen] + [growth - growth // 2 for growth in chosen]


def _tile_repeats(site: Site) -> Iterable[Any]:
    yield [after // before for before, after in site.size_changes()]


def _resize_scales(site: Site) -> Iterable[Any]:
    # Resize rounds its output size down, so each scale is made slightly too large.
    scales = [
        1 if before == after else (after + 0.01) / before for before, after in site.size_changes()
    ]
    return _select_axes(site, scales)


def _distinct_nd_indices(site: Site) -> Iterable[Any]:
    """Distinct, since two writes to one element may land in either order."""
    batch_dims, index_length = protos.attribute(site.use.node, "batch_dims", 0), site.shape[-1]
    indexed_shape = site.input_shape()[batch_dims : batch_dims + index_length]
    index_count, element_count = site.count // index_length, math.prod(indexed_shape)
    flat = site.rng.choice(element_count, index_count, replace=index_count > element_count)
    yield np.stack(np.unravel_index(flat, indexed_shape), axis=-1)


def _distinct_indices_along_axis(site: Site) -> Iterable[Any]:
    size = site.input_shape()[site.axis()]
    yield site.rng.random(site.shape).argsort(site.axis()) % size


def _indices_below(size: Callable[[Site], int]) -> Rule:
    return lambda site: [site.rng.integers(0, size(site), site.shape)]


def _lengths_up_to(size: Callable[[Site], int]) -> Rule:
    return lambda site: [site.rng.integers(1, size(site) + 1, site.shape)]


def _constant(*numbers: float) -> Rule:
    """One proposal for each number, filled with that number."""
    return lambda site: [[number] * site.count for number in numbers]


def _output_size(default_axis: int) -> Rule:
    return lambda site: [site.output_shape()[site.axis(default_axis)]]


def _affine_grid_size(site: Site) -> Iterable[Any]:
    grid_shape = site.output_shape()
    yield [grid_shape[0], 1, *grid_shape[1:-1]]


def _col2im_block_shapes(site: Site) -> Iterable[Any]:
    area = site.input_shape()[1] // site.output_shape()[1]
    blocks = itertools.product(range(1, area + 1), repeat=site.count)
    return (block for block in blocks if math.prod(block) == area)


# A key lists operator inputs, each as "Operator:index". "Reduce" stands for every Reduce operator.
_ROWS: dict[str, Rule] = {
    "Reshape:1 Expand:1 ConstantOfShape:0 Resize:3 CenterCropPad:1 MaxUnpool:2": _target_shape,
    "AffineGrid:1": _affine_grid_size,
    "Col2Im:1": lambda site: [site.output_shape()[2:]],
    "Col2Im:2": _col2im_block_shapes,
    "Reduce:1 Squeeze:1 Unsqueeze:1 Slice:3 Pad:3 CumSum:1 CumProd:1 DFT:2": _axes,
    "Slice:1 Range:0 SequenceAt:1 SequenceErase:1 SequenceInsert:2 TensorScatter:2": _constant(0),
    "Slice:2": _slice_ends,
    "Slice:4 Range:2": _constant(1),
    "Range:1 HannWindow:0 HammingWindow:0 BlackmanWindow:0": _output_size(0),
    "TopK:1 OneHot:1": _output_size(-1),
    "Split:1 SplitToSequence:1": _split_sizes,
    "Pad:1": _pads,
    "Tile:1": _tile_repeats,
    "Resize:2 Resize:1 Upsample:1": _resize_scales,
    "ScatterND:1 GatherND:1": _distinct_nd_indices,
    "Scatter:1 ScatterElements:1": _distinct_indices_along_axis,
    "MaxUnpool:1": lambda site: [site.rng.permutation(site.count)],
    "GatherElements:1": _indices_below(lambda site: site.input_shape()[site.axis()]),
    "NegativeLogLikelihoodLoss:1": _indices_below(lambda site: site.input_shape()[1]),
    "SoftmaxCrossEntropyLoss:1": _indices_below(lambda site: site.input_shape()[1]),
    "RoiAlign:2": _indices_below(lambda site: site.input_shape()[0]),
    "RotaryEmbedding:3": _indices_below(lambda site: site.input_shape(1)[0]),
    "LSTM:4 GRU:4 RNN:4": _lengths_up_to(lambda site: site.input_shape()[0]),
    "ReverseSequence:1": _lengths_up_to(lambda site: min(site.input_shape()[:2])),
    "STFT:1": _constant(8, 2),
    "STFT:3": _constant(16, 4),
    "MelWeightMatrix:1": _constant(16),
    "MelWeightMatrix:2": _constant(8192),
    "MelWeightMatrix:3": _constant(0),
    "MelWeightMatrix:4": _constant(4096),
    "NonMaxSuppression:2": _constant(10),
    "NonMaxSuppression:3 Dropout:1": _constant(0.5),
    "NonMaxSuppression:4": _constant(0),
    "Clip:1": _constant(-1, 1),
    "Clip:2": _constant(1, 3),
    "QuantizeLinear:1 DequantizeLinear:1": _constant(0.1),
    "QLinearConv:1 QLinearConv:4 QLinearMatMul:1": _constant(0.1),
    "QLinearMatMul:4 QLinearConv:6 QLinearMatMul:6": _constant(0.5),
}
_RULES = {key: rule for keys, rule in _ROWS.items() for key in keys.split()}


def proposals(site: Site) -> list[Any]:
    """Arrays of the input's shape that suit this use. Empty if no rule covers the use."""
    operator = site.use.node.op_type
    if operator.startswith("Reduce"):
        operator = "Reduce"
    rule = _RULES.get(f"{operator}:{site.use.index}")
    if rule is None:
        return []
    arrays = []
    try:
        for values in itertools.islice(rule(site), _MAX_PROPOSALS_PER_USE):
            if np.size(values) == site.count:
                arrays.append(np.reshape(values, site.shape))
    except (ArithmeticError, LookupError, ValueError):
        pass  # The graph does not declare a shape that the rule needs.
    return arrays


def _table_shape(facts: GraphFacts, table: str, sizes: Mapping[str, int]) -> list[int] | None:
    """The table's shape, looking back through casts and dequantization for a declared one."""
    if shape := facts.shape(table, sizes):
        return shape
    producer = facts.producers.get(table)
    if producer is not None and producer.op_type in ("Cast", "DequantizeLinear"):
        return _table_shape(facts, producer.input[0], sizes)
    return None


def table_rows(facts: GraphFacts, name: str, sizes: Mapping[str, int]) -> int | None:
    """The number of rows in the smallest table that this input indexes."""
    row_counts = []
    for use in facts.uses(name):
        node = use.node
        if node.op_type in ("Gather", "GatherBlockQuantized") and use.index == 1:
            shape = _table_shape(facts, node.input[0], sizes)
            axis = protos.attribute(node, "axis", 0)
        elif node.op_type.endswith("EmbedLayerNormalization") and use.index < 2:
            # Token ids index the word embeddings, and segment ids the segment embeddings.
            table = node.input[2] if use.index == 0 else node.input[4]
            shape, axis = _table_shape(facts, table, sizes), 0
        elif node.op_type == "OneHot" and use.index == 0:
            shape, axis = facts.shape(node.output[0], sizes), -1
        else:
            continue
        if shape:
            row_counts.append(shape[axis])
    return min(row_counts, default=None)
