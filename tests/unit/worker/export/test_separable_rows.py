"""A batch is run in pieces only if no row's answer can depend on another row."""

import pytest

from models import parse, run
from onnxd.worker.export.separable import separable_row_size
from onnxd.worker.graph.facts import GraphFacts
from onnxd.worker.reference.probes import Probe
from onnxd.worker.reference.tolerance import Rules
from sites import normal


@pytest.mark.parametrize(
    ("opset", "peak", "is_separable"),
    [
        (18, "peak = ReduceMax(x)", False),
        (18, "peak = ReduceMax(x, both)", False),
        (13, "peak = ReduceMax<axes = [0]>(x)", False),
        (13, "a = ArgMax(x)  peak = Cast<to = 1>(a)", False),
        (13, "a = Transpose(x)  b = ReduceMax<axes = [-1]>(a)  peak = Transpose(b)", False),
        (18, "peak = ReduceMax(x, last)", True),
        (13, "peak = ReduceMax<axes = [1]>(x)", True),
        (13, "s = Shape(x)  a = ReduceMax(s)  peak = Cast<to = 1>(a)", True),
    ],
)
def test_a_floor_below_a_peak_that_the_probes_never_reach(opset, peak, is_separable):
    graph = parse(
        f"""(float[n, 8] x) => (float[n, 8] y)
        <int64[2] both = {{1, 0}}, int64[1] last = {{-1}}, float span = {{80}}> {{
        {peak}  floor = Sub(peak, span)  y = Max(x, floor) }}""",
        opset,
    )

    def answer(feeds):
        return {"y": run(graph, **feeds)[0]}

    probe = Probe(feeds := {"x": normal(3, 8)}, answer(feeds))
    size = separable_row_size(GraphFacts(graph), [probe], Rules(batch_axes={"x": 0}), answer)
    assert size == (8 if is_separable else 0)


def test_scores_of_every_pair_of_rows_cannot_be_cut():
    graph = parse(
        """(float[n, 8] x, float[m, 8] z) => (float[n, m] y) {
        columns = Transpose(z)  y = MatMul(x, columns) }"""
    )

    def answer(feeds):
        return {"y": run(graph, **feeds)[0]}

    probe = Probe(feeds := {"x": normal(3, 8), "z": normal(3, 8, seed=1)}, answer(feeds))
    rules = Rules(batch_axes={"x": 0, "z": 0})
    assert not separable_row_size(GraphFacts(graph), [probe], rules, answer)
