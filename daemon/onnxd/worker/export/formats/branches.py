"""The sizes at which a module takes another path than it took on its example."""

import bisect
from collections.abc import Iterator, Mapping
from typing import Any

import onnx_ir as ir
import sympy
import torch

from onnxd.worker.export.formats.axes import Axes
from onnxd.worker.graph import editing

Branch = tuple[str, int]
# Beyond this lie only PyTorch's own checks on the width of its indices.
_FARTHEST, _INDEX_LIMIT = 1 << 21, (1 << 31) - 2


def guarded(program: torch.export.ExportedProgram, axes: Axes) -> Iterator[Branch]:
    """On either side of the example, the nearest size at which each of its guards fails."""
    inputs = program.graph_signature.user_inputs
    nodes = [node for node in program.graph.find_nodes(op="placeholder") if node.name in inputs]
    sizes = {
        symbol: node.meta["val"].shape[axis]
        for node, own in zip(nodes, axes.values(), strict=True)
        for axis, symbol in own.items()
    }
    traced: dict[str, Any] = {n: s.node for n, s in sizes.items() if isinstance(s, torch.SymInt)}
    names = {node.expr: name for name, node in traced.items() if node.expr.is_Symbol}
    example = {node.expr: node.hint for node in traced.values() if node.expr.is_Symbol}
    guards = {guard.expr for node in list(traced.values())[:1] for guard in node.shape_env.guards}
    for symbol, limit in program.range_constraints.items():
        guards |= {symbol >= limit.lower, *[symbol <= limit.upper] * limit.upper.is_Integer}
    for guard in guards:
        numbers = {abs(int(number)) for number in guard.atoms(sympy.Integer)}
        if guard.free_symbols <= example.keys() and max(numbers, default=0) < _INDEX_LIMIT:
            for symbol in guard.free_symbols:
                yield from ((names[symbol], n) for n in _failing(guard, symbol, example, numbers))


def _failing(guard: Any, symbol: Any, example: dict[Any, int], numbers: set[int]) -> Iterator[int]:
    def fails(size: int) -> bool:
        values = {own: sympy.Integer(n) for own, n in (example | {symbol: size}).items()}
        try:
            return guard.xreplace(values) is sympy.false
        except ZeroDivisionError:
            return False

    start = example[symbol]
    tried = {start + 1, start - 1, 2, _FARTHEST, *numbers}
    for side in (sorted(n for n in tried if n > start), sorted(tried, reverse=True)):
        failing = (n for n in side if 2 <= n <= _FARTHEST and n != start and fails(n))
        if end := next(failing, None):
            way = range(start, end, 1 if end > start else -1)
            yield [*way[bisect.bisect_left(way, True, key=fails) :][:1], end][0]
            if end < start:
                return


def compared(pairs: set[tuple[int, int]], example: Mapping[str, int]) -> Iterator[Branch]:
    """From the tracer's comparisons of a size with a number. The size may be a derived one."""
    for size, number in pairs:
        same = [symbol for symbol, own in example.items() if own == size]
        for symbol in same or (example if 0 < size < number else ()):
            edge = -(-number * example[symbol] // max(size, 1))
            around = (edge - 1, edge, edge + 1) if same else (edge + example[symbol],)
            yield from ((symbol, own) for own in around if 1 < own < _FARTHEST)


def refuse_from(model: ir.Model, axes: Axes, symbol: str, size: int) -> None:
    """Make the graph raise from this size on, with the rule as the failing node's name."""
    value, axis = next(
        (value, axis)
        for value in model.graph.inputs
        for axis, own in axes[value.name or ""].items()
        if own == symbol
    )
    uses, add, numbers = list(value.uses()), editing.Builder(model.graph[0]), editing.integers
    length = add("Gather", add("Shape", value), numbers([axis]))
    end = add("Gather", numbers([size]), add("Div", length, numbers([size])))
    end.producer().name = f"{symbol} must be below {size}"  # type: ignore[union-attr]
    checked = add("Slice", value, numbers([0]), end, numbers([axis]))
    checked.type, checked.shape = value.type, value.shape
    for node, index in uses:
        node.replace_input_with(index, checked)
