"""The sizes at which a module takes another path than it took on its example."""

import bisect
from collections.abc import Iterator, Mapping
from typing import Any

import onnx_ir as ir
import sympy
import torch

from onnxd.worker.export.torch.axes import Axes
from onnxd.worker.graph import editing

# The symbol of a dynamic axis, and a size at which the module takes the other path.
Branch = tuple[str, int]
# Past these lie only PyTorch's checks on whether an index fits into 32 bits.
_MAX_BRANCH_SIZE = 1 << 21
# Just past the lengths at which models change their scaling.
_FAR_SIZES = (1025, 2049, 8193)
_MAX_GUARD_CONSTANT = (1 << 31) - 2


def from_guards(program: torch.export.ExportedProgram, axes: Axes) -> Iterator[Branch]:
    """For each guard of the program, the nearest sizes around the example's that fail the guard."""
    inputs = program.graph_signature.user_inputs
    nodes = [node for node in program.graph.find_nodes(op="placeholder") if node.name in inputs]
    sizes = {}
    for node, symbols in zip(nodes, axes.values(), strict=True):
        for axis, symbol in symbols.items():
            sizes[symbol] = node.meta["val"].shape[axis]
    dynamic: dict[str, Any] = {
        symbol: size.node for symbol, size in sizes.items() if isinstance(size, torch.SymInt)
    }
    # By each variable of the guards: our symbol for it, and its size in the example.
    symbol_of, example = {}, {}
    for symbol, size_node in dynamic.items():
        if size_node.expr.is_Symbol:
            symbol_of[size_node.expr] = symbol
            example[size_node.expr] = size_node.hint
    guards = set()
    if dynamic:
        shape_env = next(iter(dynamic.values())).shape_env  # All sizes share it.
        guards = {guard.expr for guard in shape_env.guards}
        # The exporter leaves equations to be asserted at run time, and then drops the assertions.
        for assertions in shape_env.deferred_runtime_asserts.values():
            guards.update(assertion.expr for assertion in assertions)
    for variable, limits in program.range_constraints.items():
        guards.add(variable >= limits.lower)
        if limits.upper.is_Integer:
            guards.add(variable <= limits.upper)
        if limits.lower == limits.upper and variable in symbol_of:
            # The module has read the size as a number, and may have branched on that unseen.
            yield from ((symbol_of[variable], size) for size in _FAR_SIZES)
    for guard in guards:
        constants = {abs(int(number)) for number in guard.atoms(sympy.Integer)}
        if guard.free_symbols <= example.keys() and max(constants, default=0) < _MAX_GUARD_CONSTANT:
            for variable in guard.free_symbols:
                for size in _nearest_failing_sizes(guard, variable, example, constants):
                    yield symbol_of[variable], size


def _nearest_failing_sizes(
    guard: Any, variable: Any, example: dict[Any, int], constants: set[int]
) -> Iterator[int]:
    """Try a few likely sizes, and bisect between the example's size and the first that fails."""

    def fails(size: int) -> bool:
        sizes = example | {variable: size}
        values = {key: sympy.Integer(value) for key, value in sizes.items()}
        try:
            return guard.xreplace(values) is sympy.false
        except ZeroDivisionError:
            return False

    start = example[variable]
    likely = {start + 1, start - 1, 2, _MAX_BRANCH_SIZE, *constants} - {start}
    ascending = [size for size in sorted(likely) if 2 <= size <= _MAX_BRANCH_SIZE]
    larger = [size for size in ascending if size > start]
    # First upwards from the example's size, then downwards from the largest size.
    for sizes in (larger, ascending[::-1]):
        end = next(filter(fails, sizes), None)
        if end is None:
            continue
        between = range(start, end, 1 if end > start else -1)
        index = bisect.bisect_left(between, True, key=fails)
        yield between[index] if index < len(between) else end


def from_comparisons(
    comparisons: set[tuple[int, int]], example: Mapping[str, int]
) -> Iterator[Branch]:
    """The branches that the tracer shows, where it saw a size compared with a threshold."""
    for size, threshold in comparisons:
        is_input_size = size in example.values()
        for symbol, example_size in example.items():
            # The input's size at which the compared size would reach the threshold, rounded up.
            edge = -(-threshold * example_size // max(size, 1))
            if example_size == size:
                candidates = [edge - 1, edge, edge + 1]
            elif not is_input_size and 0 < size < threshold:
                # The size may derive from any input's, so the edge is an estimate: go well past it.
                candidates = [edge + example_size]
            else:
                continue
            for candidate in candidates:
                if 1 < candidate < _MAX_BRANCH_SIZE:
                    yield symbol, candidate


def refuse_from(model: ir.Model, axes: Axes, symbol: str, size: int) -> None:
    """Make the graph raise from this size on. The failing node's name states the limit."""
    value, axis = next(
        (value, axis)
        for value in model.graph.inputs
        for axis, axis_symbol in axes[value.name or ""].items()
        if axis_symbol == symbol
    )
    uses = list(value.uses())
    add = editing.Builder(model.graph[0])
    integers = editing.integers
    length = add("Gather", add("Shape", value), integers([axis]))
    # length // size is 0 below the limit. From the limit on, that index is out of range.
    end = add("Gather", integers([size]), add("Div", length, integers([size])))
    end.producer().name = f"{symbol} must be below {size}"  # type: ignore[union-attr]
    # The slice changes nothing, but makes the rest of the graph depend on the check.
    checked = add("Slice", value, integers([0]), end, integers([axis]))
    checked.type, checked.shape = value.type, value.shape
    for node, index in uses:
        node.replace_input_with(index, checked)
