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
