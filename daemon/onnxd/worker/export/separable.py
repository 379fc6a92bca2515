"""Learn whether a batch may be cut into pieces, or joined with another, and keep its answers."""

import math

import numpy as np
from onnx import NodeProto

from onnxd.worker.graph import protos
from onnxd.worker.graph.facts import GraphFacts
from onnxd.worker.inputs.batch_axis import rows_are_independent
from onnxd.worker.reference.probes import Probe, Run
from onnxd.worker.reference.tolerance import Rules
from onnxd.worker.values import Values


def separable_row_size(facts: GraphFacts, probes: list[Probe], rules: Rules, run: Run) -> int:
    """The size of a row of the first input; 0 unless a batch can be cut along its first axis."""
    axes = {port.name: 0 for port in facts.inputs}
    if not axes or rules.batch_axes != axes or rules.unbatched or rules.random or rules.rows:
        return 0
    first, values = facts.inputs[0].name, [*probes[0].feeds.values(), *probes[0].expected.values()]
    if not all(isinstance(value, np.ndarray) for value in values):
        return 0
    if _sized_by_values(facts) or _reduces_over_rows(facts):
        return 0
    feeds = next((probe.feeds for probe in probes if len(probe.feeds[first]) > 2), None)
    if not feeds or not rows_are_independent(run, feeds, axes) or _scores_pairs(run, feeds):
        return 0
    if (loud := _with_a_loud_row(feeds)) and rows_are_independent(run, feeds | loud, axes) is False:
        return 0
    return math.prod(probes[0].feeds[first].shape[1:])


def has_own_rows(probes: list[Probe], run: Run) -> bool:
    """Whether each input has its rows along its first axis, and they are not seen to interact."""
    for probe in probes:
        if len(counts := {np.shape(array)[:1] for array in probe.feeds.values()}) > 1:
            return False
        if counts.pop() > (2,):
            axes = dict.fromkeys(probe.feeds, 0)
            return rows_are_independent(run, probe.feeds, axes) is not False
    return True


def _scores_pairs(run: Run, feeds: Values) -> bool:
    """Whether a row of an output grows with the batch, as CLIP's scores of texts by images do."""
    whole, part = run(feeds), run({name: array[[0, -1]] for name, array in feeds.items()})
    return any(np.shape(whole[name])[1:] != np.shape(part[name])[1:] for name in whole)


def _with_a_loud_row(feeds: Values) -> Values:
    """The float feeds with a second row so large that it would move any maximum of the batch."""
    loud = {name: array.copy() for name, array in feeds.items() if array.dtype == np.float32}
    for array in loud.values():
        with np.errstate(over="ignore"):
            array[1] *= 1e6
    return loud


def _sized_by_values(facts: GraphFacts) -> bool:
    kinds = {"NonZero", "Compress", "Unique", "NonMaxSuppression", "Loop", "If"}
    return any(node.op_type in kinds for node in facts.producers.values())


def _reduces_first_axis(facts: GraphFacts, node: NodeProto) -> bool:
    if node.op_type in ("ArgMax", "ArgMin"):
        return protos.attribute(node, "axis", 0) == 0
    if not node.op_type.startswith("Reduce"):
        return False
    if any(node.input[1:]):  # Computed axes are left to the test on probes.
        return 0 in np.ravel(facts.integers.get(node.input[1], ()))
    axes = next((entry.ints for entry in node.attribute if entry.name == "axes"), ())
    return not axes or 0 in axes


def _reduces_over_rows(facts: GraphFacts) -> bool:
    """As `mask.sum(1).max()` does. A few rows that are alike need not show its effect."""
    inputs = (port.name for port in facts.inputs)
    uses = facts.follow(inputs, lambda use: use.node.op_type not in ("Shape", "Size"))
    return any(_reduces_first_axis(facts, use.node) for use in uses)
