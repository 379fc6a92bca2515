"""fp16 and bf16, against the float32 graph."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from models import parse, run
from onnxd.worker.reference.probes import Probe, Reference
from onnxd.worker.reference.tolerance import Rules
from rewrites import attention_block, rewritten
from sites import assert_close, normal

pytestmark = pytest.mark.usefixtures("job_folder")


def converted_to_half(model, x, recipe="fp16"):
    Reference([Probe({"x": x}, {})], Rules()).save()
    return rewritten(model, recipe)


def test_fp16_keeps_the_inputs_and_outputs():
    model, x = attention_block(0), normal(2, 5, 32)
    half, facts = converted_to_half(model, x)
    assert facts["out_of_range_nodes"] == 0
    assert onnx.TensorProto.FLOAT not in {t.data_type for t in half.graph.initializer}
    assert_close(run(half, x=x)[0], run(model, x=x)[0], 1e-2)


def test_fp16_leaves_a_fused_norms_statistics_alone():
    model = parse(
        """(float[1, 3, 8] x) => (float[1, 3, 8] y) <float[1, 3, 1] mean, float[1, 3, 1] scale> {
        h = MatMul(x, w)
        n, mean, scale, sum = com.microsoft.SkipLayerNormalization(h, x, gain)
        y = Add(n, sum) }""",
        w=normal(8, 8),
        gain=normal(8),
    )
    half, facts = converted_to_half(model, x := normal(1, 3, 8))
    assert facts["half_nodes"] == 3
    assert_close(run(half, x=x)[0], run(model, x=x)[0], 1e-2)


def run_in_true_half(model, x):
    """Uses the reference evaluator, since the runtime's CPU kernels widen float16 between nodes."""
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(model).run(None, {"x": x})[0]


# Each takes [b, 8] to [b, 8]. All but the first two leave float16's range on the way.
RANGE_STEPS = [
    "{y} = MatMul({x}, w)",
    "{y} = Tanh({x})",
    "{y}_a = Mul({x}, large)  {y}_b = MatMul({y}_a, w)  {y} = Div({y}_b, large)",
    "{y}_a = Div({x}, large)  {y}_b = Div({y}_a, large)  {y}_c = Mul({y}_b, large)  "
    "{y} = Mul({y}_c, large)",
    "{y}_a = Add({x}, mask)  {y} = Softmax({y}_a)",
    "{y}_a = Mul({x}, some)  {y}_b = Mul({y}_a, {y}_a)  {y}_c = Sqrt({y}_b)  "
    "{y} = Div({y}_c, some)",
]


@pytest.mark.parametrize("seed", range(20))
def test_fp16_leaves_in_float32_only_what_is_out_of_its_range(seed):
    picks = [0, *np.random.default_rng(seed).integers(len(RANGE_STEPS), size=4)]
    body = " ".join(RANGE_STEPS[p].format(x=f"v{i}", y=f"v{i + 1}") for i, p in enumerate(picks))
    model = parse(
        f"(float[b, 8] x) => (float[b, 8] v5) {{ v0 = Identity(x) {body} }}",
        w=normal(8, 8, seed=seed) / 3,
        large=np.float32(1e6),
        some=np.float32(3000),
        mask=np.float32([0] * 7 + [-3e38]),
    )
    half, facts = converted_to_half(model, normal(16, 8))
    assert bool(facts["out_of_range_nodes"]) == (max(picks) > 1)
    assert facts["half_nodes"] >= 1 + sum(pick < 2 for pick in picks)
    x = normal(5, 8, seed=1)
    assert_close(run_in_true_half(half, x), run(model, x=x)[0], 1e-2)


def test_bf16_holds_what_fp16_cannot():
    model = parse(
        "(float[b, 8] x) => (float[b, 8] y) { a = Mul(x, large)  y = MatMul(a, w) }",
        w=normal(8, 8),
        large=np.float32(2**20),
    )
    x = normal(5, 8)
    assert converted_to_half(model, x)[0] is None
    half, facts = converted_to_half(model, x, "bf16")
    assert facts == {"half_nodes": 2, "out_of_range_nodes": 0}
    assert_close(run_in_true_half(half, x), run(model, x=x)[0], 1e-2)


def test_fp16_keeps_an_epsilon_and_positions_exact():
    model = parse(
        """(float[b, 8] x) => (float[b, 8] y) {
        h = MatMul(x, w)  s = Mul(h, h)  e = Add(s, epsilon)  r = Sqrt(e)  n = Div(h, r)
        p = Cast<to = 1>(positions)  angle = Sin(p)  y = Add(n, angle) }""",
        w=normal(8, 8),
        epsilon=np.float32(1e-12),
        positions=np.arange(4001, 4009),
    )
    zeros = np.zeros((1, 8), np.float32)
    assert_close(
        run_in_true_half(converted_to_half(model, normal(4, 8))[0], zeros),
        run(model, x=zeros)[0],
        1e-2,
    )


def test_fp16_feeds_control_flow_and_survives_a_fully_masked_row():
    model = parse(
        """(float[1, 2, 8] x) => (float[1, 2, 8] y) {
        h = MatMul(x, w)
        a = com.microsoft.MultiHeadAttention<num_heads = 2>(h, h, h, , , mask)
        y = If(yes) <then_branch = t () => (float[1, 2, 8] u) { u = Add(a, h) },
                     else_branch = e () => (float[1, 2, 8] v) { v = Neg(h) }> }""",
        w=normal(8, 8) / 3,
        mask=np.float32([[[[0, -3e38], [-3e38, -3e38]]]]),
        yes=np.array(True),
    )
    half, facts = converted_to_half(model, x := normal(1, 2, 8))
    assert facts["half_nodes"] == 2
    (answer,) = run(half, x=x)
    assert np.isfinite(answer).all()
    assert_close(answer[:, 0], run(model, x=x)[0][:, 0], 1e-2)
