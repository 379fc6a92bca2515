"""Folding the casts and transposes of stored weights."""

import onnx_ir as ir
import pytest

from models import parse, run
from onnxd.worker.graph.weights import widened
from sites import assert_close, normal


@pytest.mark.parametrize("perm", ["", "<perm = [1, 0]>", "<perm = [0, 1]>"])
def test_a_folded_transpose_keeps_the_answers(perm):
    model = parse(
        f"(float[n, 8] x) => (float[n, 8] y) {{ t = Transpose{perm}(w)  y = MatMul(x, t) }}",
        w=normal(8, 8),
    )
    x = normal(3, 8, seed=1)
    (expected,) = run(model, x=x)
    folded = ir.to_proto(widened(ir.from_proto(model)))
    assert [node.op_type for node in folded.graph.node] == ["MatMul"]
    assert_close(run(folded, x=x)[0], expected)
