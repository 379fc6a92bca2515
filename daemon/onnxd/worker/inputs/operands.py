"""Values for an input that an operator reads as indices, a shape, axes, a count or a split.

Each rule proposes values, likeliest first. The search keeps those on which the source runs and
gives its declared output shapes, so a rule may guess.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxd.worker.graph import protos
from onnxd.worker.graph.facts import GraphFacts, Use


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
        return math.prod(self.shape)

    def operand(self, index: int = 0) -> list[int]:
        return self.facts.shape(self.use.node.input[index], self.sizes) or []

    def result(self, index: int = 0) -> list[int]:
        return self.facts.shape(self.use.node.output[index], self.sizes) or []

    def axis(self, default: int = 0) -> int:
        return protos.attribute(self.use.node, "axis", default)

    def pairs(self) -> list[tuple[int, int]]:
        """Each axis's size before and after the operator."""
        return list(zip(self.operand(), self.result(), strict=True))


Rule = Callable[[Site], Iterable[Any]]


def _picked(site: Site, per_axis: list[Any]) -> Iterable[Any]:
    """One value for every axis, or for as many axes as the operand has room for."""
    axes = [a.ints for a in site.use.node.attribute if a.name == "axes"]
    if axes:
        yield [per_axis[axis] for axis in axes[0]]
    yield from itertools.combinations(per_axis, site.count)


def _output_shape(site: Site) -> Iterable[Any]:
    yield from _picked(site, site.result())
    yield from _picked(site, site.operand())
    yield [-1] + [1] * (site.count - 1)


def _axes(site: Site) -> Iterable[Any]:
    rank = len(site.operand()) + (site.count if site.use.node.op_type == "Unsqueeze" else 0)
    return itertools.combinations(range(rank or site.count), site.count)


def _split(site: Site) -> Iterable[Any]:
    node, axis = site.use.node, site.axis()
    if node.op_type == "Split" and all(site.result(i) for i in range(len(node.output))):
        yield [site.result(i)[axis] for i in range(len(node.output))]
    yield [len(part) for part in np.array_split(range(site.operand()[axis]), site.count)]


def _pads(site: Site) -> Iterable[Any]:
    extra = [after - before for before, after in site.pairs()]
    for chosen in itertools.combinations(extra, site.count // 2):
        yield [size // 2 for size in chosen] + [size - size // 2 for size in chosen]


def _scatter_nd(site: Site) -> Iterable[Any]:
    """Distinct places, since two writes to one place may land in either order."""
    table = site.operand()[protos.attribute(site.use.node, "batch_dims", 0) :][: site.shape[-1]]
    rows, places = site.count // site.shape[-1], math.prod(table)
    flat = site.rng.choice(places, rows, replace=rows > places)
    yield np.stack(np.unravel_index(flat, table), axis=-1)


def _scatter(site: Site) -> Iterable[Any]:
    size, axis = site.operand()[site.axis()], site.axis()
    yield site.rng.random(site.shape).argsort(axis) % size


def _below(limit: Callable[[Site], int], low: int = 0) -> Rule:
    return lambda site: [site.rng.integers(low, limit(site) + low, site.shape)]


def _constant(*numbers: float) -> Rule:
    return lambda site: [[number] * site.count for number in numbers]


def _result_size(default_axis: int) -> Rule:
    return lambda site: [site.result()[site.axis(default_axis)]]


def _image_in_blocks(site: Site) -> Iterable[Any]:
    area = site.operand()[1] // site.result()[1]
    blocks = itertools.product(range(1, area + 1), repeat=site.count)
    return (block for block in blocks if math.prod(block) == area)


_ROWS: dict[str, Rule] = {
    "Reshape:1 Expand:1 ConstantOfShape:0 Resize:3 CenterCropPad:1 MaxUnpool:2": _output_shape,
    "AffineGrid:1": lambda s: [[s.result()[0], 1, *s.result()[1:-1]]],
    "Col2Im:1": lambda s: [s.result()[2:]],
    "Col2Im:2": _image_in_blocks,
    "Reduce:1 Squeeze:1 Unsqueeze:1 Slice:3 Pad:3 CumSum:1 CumProd:1 DFT:2": _axes,
    "Slice:1 Range:0 SequenceAt:1 SequenceErase:1 SequenceInsert:2 TensorScatter:2": _constant(0),
    "Slice:2": lambda s: [*_picked(s, s.result()), [2] * s.count],
    "Slice:4 Range:2": _constant(1),
    "Range:1 HannWindow:0 HammingWindow:0 BlackmanWindow:0": _result_size(0),
    "TopK:1 OneHot:1": _result_size(-1),
    "Split:1 SplitToSequence:1": _split,
    "Pad:1": _pads,
    "Tile:1": lambda s: [[after // before for before, after in s.pairs()]],
    "Resize:2 Resize:1 Upsample:1": lambda s: _picked(
        s, [(b + 0.01) / a if a != b else 1 for a, b in s.pairs()]
    ),
    "ScatterND:1 GatherND:1": _scatter_nd,
    "Scatter:1 ScatterElements:1": _scatter,
    "MaxUnpool:1": lambda s: [s.rng.permutation(s.count)],
    "GatherElements:1": _below(lambda s: s.operand()[s.axis()]),
    "NegativeLogLikelihoodLoss:1 SoftmaxCrossEntropyLoss:1": _below(lambda s: s.operand()[1]),
    "RoiAlign:2 RotaryEmbedding:3": _below(lambda s: s.operand(s.use.index == 3)[0]),
    "LSTM:4 GRU:4 RNN:4": _below(lambda s: s.operand()[0], low=1),
    "ReverseSequence:1": _below(lambda s: min(s.operand()[:2]), low=1),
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
    "QuantizeLinear:1 DequantizeLinear:1 QLinearConv:1 QLinearConv:4 QLinearMatMul:1": _constant(
        0.1
    ),
    "QLinearMatMul:4 QLinearConv:6 QLinearMatMul:6": _constant(0.5),
}
_RULES = {key: rule for keys, rule in _ROWS.items() for key in keys.split()}


def proposals(site: Site) -> list[Any]:
    """Arrays of the input's shape that suit this use; none if the use says nothing."""
    kind = site.use.node.op_type
    rule = _RULES.get(f"{'Reduce' if kind.startswith('Reduce') else kind}:{site.use.index}")
    found = []
    try:
        for value in itertools.islice(rule(site) if rule else (), 24):
            if np.size(value) == site.count:
                found.append(np.reshape(value, site.shape))
    except (ArithmeticError, LookupError, ValueError):
        pass  # A shape that the rule needs is not declared.
    return found


def table_rows(facts: GraphFacts, name: str, sizes: Mapping[str, int]) -> int | None:
    """The size of the smallest table that this input indexes."""
    rows = []
    for use in facts.uses(name):
        node, table, axis = use.node, None, 0
        if node.op_type in ("Gather", "GatherBlockQuantized") and use.index == 1:
            table, axis = node.input[0], protos.attribute(node, "axis", 0)
        elif node.op_type.endswith("EmbedLayerNormalization") and use.index < 2:
            table = node.input[4 if use.index else 2]
        elif node.op_type == "OneHot" and use.index == 0:
            rows += (facts.shape(node.output[0], sizes) or [])[-1:]
        while table and not facts.shape(table, sizes) and table in facts.producers:
            producer = facts.producers[table]
            table = producer.input[0] if producer.op_type in ("Cast", "DequantizeLinear") else None
        if table and (shape := facts.shape(table, sizes)):
            rows.append(shape[axis])
    return min(rows, default=None)
