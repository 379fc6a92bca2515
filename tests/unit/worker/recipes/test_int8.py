"""int8 products and tables, against the float32 graph."""

import numpy as np
import onnx
import pytest

from models import parse, run
from onnxd.worker.recipes.int8_weights import round_gptq, round_weights
from onnxd.worker.samples.batches import Batch, write_batch
from rewrites import (
    INT8_SETTINGS,
    attention_block,
    masked_attention,
    masked_feeds,
    rewritten,
    tune_on,
)
from sites import assert_close, normal

pytestmark = pytest.mark.usefixtures("job_folder")


@pytest.mark.parametrize("seed", range(4))
def test_int8_products_are_close_and_do_not_depend_on_the_batch(seed):
    model, x = attention_block(seed), normal(4, 9, 32, seed=9)
    tune_on(normal(32, 9, 32))
    quantized, facts = rewritten(rewritten(model, "unpacked")[0], "int8", **INT8_SETTINGS)
    assert facts["int8_layers"] == 3
    assert sum(node.op_type == "ReduceMax" for node in quantized.graph.node) == 3
    # Smoothing folds into the norm and the values; only the last product needs its own Mul.
    weights = {tensor.name for tensor in quantized.graph.initializer if list(tensor.dims) == [32]}
    assert (
        sum(node.op_type == "Mul" and node.input[1] in weights for node in quantized.graph.node)
        <= 1
    )
    (alone,) = run(quantized, x=x[:1])
    assert_close(run(quantized, x=x)[0], run(model, x=x)[0], 0.04)
    x[1:] *= 1000
    assert_close(run(quantized, x=x)[0][:1], alone, 1e-5)
    assert np.isfinite(run(quantized, x=x * 0)[0]).all()


@pytest.mark.parametrize("seed", range(3))
def test_attention_with_a_mask_is_fused_with_its_int8_projections(seed):
    model, feeds = masked_attention(seed), masked_feeds(4, 9, seed=20)
    tune_on(normal(8, 9, 32))
    for index in range(8):
        write_batch("tune", index, Batch(masked_feeds(4, 9, index), None, 4))
    int8, facts = rewritten(rewritten(model, "unpacked")[0], "int8", **INT8_SETTINGS, sharing=3)
    assert "QAttention" in {node.op_type for node in int8.graph.node} and facts["shared_scales"]
    assert_close(run(int8, **feeds)[0], run(model, **feeds)[0], 0.03)
    for empty in (np.s_[:0], np.s_[:, :0]):  # The kernel would kill the process.
        with pytest.raises(Exception, match="Reshape"):
            run(int8, **{name: array[empty] for name, array in feeds.items()})


def test_a_wild_feature_does_not_round_the_others_away():
    first = normal(32, 256)
    first[0] = 0
    model = parse(
        """(float[n, 32] x) => (float[] y) {
        a = MatMul(x, first)  r = Relu(a)  y = MatMul(r, second) }""",
        first=first,
        second=normal(256, 256, seed=1),
    )
    tune_on(normal(64, 32))
    quantized, facts = rewritten(model, "int8", **INT8_SETTINGS)
    x = normal(4, 32, seed=3)
    x[:, 0] = -1e6
    assert facts["int8_layers"] == 1
    assert_close(run(quantized, x=x)[0], run(model, x=x)[0], 0.04)


def test_smoothing_helps_with_an_outlier_channel():
    sizes = np.r_[200, np.ones(63)].astype("f")
    model = parse(
        "(float[n, 64] x) => (float[n, 64] y) { y = MatMul(x, w) }",
        w=normal(64, 64) / sizes[:, None],
    )
    tune_on(normal(64, 64) * sizes)
    x = normal(32, 64, seed=3) * sizes
    errors = [
        np.linalg.norm(
            run(rewritten(model, "int8", **INT8_SETTINGS | {"smoothing": s})[0], x=x)[0]
            - run(model, x=x)[0]
        )
        for s in (0, 0.5)
    ]
    assert errors[1] < errors[0] / 4


@pytest.mark.parametrize("seed", range(20))
def test_neighbouring_weights_never_sum_past_128(seed):
    weights = np.random.default_rng(seed).standard_t(3, (33, 16)) + seed % 3
    weights[:, 0] = 0
    whole, scale = round_weights(weights.astype("f"))
    assert np.abs(whole[1:].astype(int) + whole[:-1]).max() <= 128
    assert (np.abs(whole * scale - weights) <= scale * 0.501).all()
    assert np.abs(round_weights(weights, "any")[0]).max() <= 64


@pytest.mark.parametrize("seed", range(6))
def test_int8_answers_nan_in_just_the_rows_that_hold_one(seed):
    rng = np.random.default_rng(seed)
    shape, body = [
        ("64", "h = LayerNormalization(x, gain)  y = MatMul(h, w)"),
        ("3, 64", "y = MatMul(x, w)"),
        ("4, 6, 6", "y = Conv(x, kernel)"),
    ][seed % 3]
    weights = {"w": normal(64, 32), "gain": np.ones(64, "f"), "kernel": normal(8, 4, 3, 3)}
    model = parse(f"(float[n, {shape}] x) => (float[] y) {{ {body} }}", **weights)
    x = normal(32, *map(int, shape.split(",")), seed=seed)
    tune_on(x, nan_reaches={"x": ["y"]})
    int8, _ = rewritten(model, "int8", **INT8_SETTINGS, sharing=3)
    holed = rng.random(32) < 0.3
    x.reshape(32, -1)[holed, rng.integers(x[0].size, size=holed.sum())] = np.nan
    (y,) = run(int8, x=x)
    assert holed.any() and np.array_equal(np.isnan(y).reshape(32, -1).any(1), holed)
    assert_close(y[~holed], run(model, x=x)[0][~holed], 0.05)


def test_int8_answers_nan_where_the_models_own_preparation_makes_one():
    model = parse(
        """(float[n, 64] x) => (float[n, 32] y) <float cap = {100}> {
        a = Clip(x, , cap)  b = Log(a)  y = MatMul(b, w) }""",
        w=normal(64, 32),
    )
    tune_on(x := np.exp(normal(32, 64)), nan_reaches={"x": ["y"]})
    int8, _ = rewritten(model, "int8", **INT8_SETTINGS)
    x[:3, 5] = -1, np.nan, np.inf
    (y,) = run(int8, x=x)
    assert np.isnan(y[:2]).all()
    assert_close(y[2:], run(model, x=x)[0][2:], 0.05)


def test_int8_answers_where_the_model_clamps_an_infinity_of_its_own():
    model = parse(
        "(float[n, 64] x) => (float[n, 32] y) { a = Log(x)  b = Tanh(a)  y = MatMul(b, w) }",
        w=normal(64, 32),
    )
    tune_on(x := np.exp(normal(32, 64)), nan_reaches={"x": ["y"]})
    int8, _ = rewritten(model, "int8", **INT8_SETTINGS)
    x[:, 5] = 0
    assert_close(run(int8, x=x)[0], run(model, x=x)[0], 0.05)


@pytest.mark.parametrize("seed", range(4))
def test_gptq_errs_less_and_cannot_saturate(seed):
    x = normal(500, 8, seed=seed) @ normal(8, 80, seed=seed + 1) + normal(500, 80, seed=9) / 5
    nearest, scales = round_weights(weights := normal(80, 30, seed=seed + 2))
    whole = round_gptq(weights / scales, x.T @ x, "adjacent").astype(int)
    assert np.abs(whole[1:] + whole[:-1]).max() <= 128
    errors = [np.linalg.norm(x @ (int8 * scales - weights)) for int8 in (whole, nearest)]
    assert errors[0] < 0.6 * errors[1]


def test_a_large_table_is_stored_in_int8():
    table = normal(9000, 128) * np.geomspace(0.01, 10, 128, dtype="f") + 3
    graph = "(int64[b, s] x) => (float[b, s, 128] y) { e = Gather(table, x)  y = MatMul(e, w) }"
    model, x = parse(graph, table=table, w=normal(128, 128)), np.arange(320).reshape(32, 10)
    tune_on(x)
    small, _ = rewritten(model, "int8", **INT8_SETTINGS)
    assert small.ByteSize() < model.ByteSize() / 3.5
    assert_close(run(small, x=x + 700)[0], run(model, x=x + 700)[0], 0.03)


def test_static_products_have_no_operator_of_the_runtimes_own():
    model = parse(
        "(float[n, 64] x) => (float[n, 32] y) { y = Gemm<transB = 1>(x, w) }", w=normal(32, 64)
    )
    tune_on(normal(200, 64))
    static, _ = rewritten(model, "int8", **INT8_SETTINGS, static=True)
    assert {node.domain for node in static.graph.node} == {""}
    assert_close(run(static, x=normal(5, 64))[0], run(model, x=normal(5, 64))[0], 0.03)


@pytest.mark.parametrize("seed", range(4))
def test_static_products_absorb_offsets_and_uneven_channels(seed):
    sizes, offsets = np.exp(normal(64, seed=seed)), 20 * normal(64, seed=seed + 1)
    model = parse(
        "(float[n, 2, 64] x) => (float[n, 2, 32] y) { p = MatMul(x, w)  y = Add(p, b) }",
        w=normal(64, 32, seed=seed + 2),
        b=normal(32),
    )
    tune_on(normal(200, 2, 64) * sizes + offsets)
    static, facts = rewritten(model, "int8", **INT8_SETTINGS, static=True)
    assert facts["static_scales"] == 1
    x = normal(100, 2, 64, seed=9) * sizes + offsets
    (actual,), (expected,) = run(static, x=x), run(model, x=x)
    assert_close(actual - expected.mean(0), expected - expected.mean(0), 0.04)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("changed", "signed"), [({}, 2), ({"has_vnni": False}, 0), ({"float_layers": [0]}, 0)]
)
def test_queries_and_keys_are_rounded_with_vnni_if_their_projections_are(changed, signed, seed):
    model = parse(
        """(float[n, s, 64] x) => (float[] y) <int64[4] heads = {0, 0, 4, 16}> {
        q = MatMul(x, wq)  biased = Add(q, b)  k = MatMul(x, wk)
        q4 = Reshape(biased, heads)  qt = Transpose<perm = [0, 2, 1, 3]>(q4)
        k4 = Reshape(k, heads)  kt = Transpose<perm = [0, 2, 3, 1]>(k4)
        scores = MatMul(qt, kt)  y = MatMul(scores, w) }""",
        wq=normal(64, 64, seed=seed),
        wk=normal(64, 64, seed=seed + 2) / 100,
        b=normal(64),
        w=normal(12, 128),
    )
    tune_on(normal(64, 12, 64))
    settings = {"static": True, "static_attention": True, "has_vnni": True} | changed
    static, _ = rewritten(model, "int8", **INT8_SETTINGS, **settings)
    types = {tensor.name: tensor.data_type for tensor in static.graph.initializer}
    rounded = [types[n.input[2]] for n in static.graph.node if n.op_type == "QuantizeLinear"]
    assert rounded.count(onnx.TensorProto.INT8) == signed
    x = normal(5, 12, 64, seed=9)
    assert_close(run(static, x=x)[0], run(model, x=x)[0], 0.04)


def test_keys_that_are_also_an_output_are_not_rounded():
    model = parse(
        """(float[n, s, 64] x) => (float[] y, float[] keys) <int64[4] heads = {0, 0, 4, 16}> {
        q = MatMul(x, wq)  q4 = Reshape(q, heads)  qt = Transpose<perm = [0, 2, 1, 3]>(q4)
        k = MatMul(x, wk)  keys = Reshape(k, heads)  kt = Transpose<perm = [0, 2, 3, 1]>(keys)
        y = MatMul(qt, kt) }""",
        wq=normal(64, 64),
        wk=normal(64, 64, seed=2),
    )
    tune_on(normal(64, 12, 64))
    settings = {"static": True, "static_attention": True, "has_vnni": True}
    _, facts = rewritten(model, "int8", **INT8_SETTINGS, **settings)
    assert facts["static_scales"] == 1


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("values", "may_be_static", "static_scales"),
    [("MatMul(x, wv)", True, 2), ("MatMul(x, wv)", False, 1), ("Mul(x, gain)", True, 1)],
)
def test_attention_does_not_clip_if_one_token_repeats(values, may_be_static, static_scales, seed):
    """On the samples, each average is of 12 different values, and so is far smaller than they."""
    model = parse(
        f"""(float[n, s, 64] x) => (float[] y)
        <int64[4] heads = {{0, 0, 4, 16}}, int64[3] merged = {{0, 0, 64}}> {{
        q = MatMul(x, wq)  q4 = Reshape(q, heads)  qt = Transpose<perm = [0, 2, 1, 3]>(q4)
        k = MatMul(x, wk)  k4 = Reshape(k, heads)  kt = Transpose<perm = [0, 2, 3, 1]>(k4)
        v = {values}  v4 = Reshape(v, heads)  vt = Transpose<perm = [0, 2, 1, 3]>(v4)
        scores = MatMul(qt, kt)  shares = Softmax(scores)  averages = MatMul(shares, vt)
        at = Transpose<perm = [0, 2, 1, 3]>(averages)  a = Reshape(at, merged)
        y = MatMul(a, w) }}""",
        wq=normal(64, 64, seed=seed) / 50,
        wk=normal(64, 64, seed=seed + 1) / 50,
        wv=normal(64, 64, seed=seed + 2) / 8,
        w=normal(64, 64, seed=seed + 3),
        gain=np.ones(64, "f"),
    )
    tune_on(normal(64, 12, 64))
    settings = {"static": True, "static_attention": may_be_static}
    static, facts = rewritten(model, "int8", **INT8_SETTINGS, **settings)
    assert facts["static_scales"] == static_scales
    for x in (normal(5, 12, 64, seed=9), normal(5, 1, 64, seed=9).repeat(12, axis=1)):
        assert_close(run(static, x=x)[0], run(model, x=x)[0], 0.05)


def product(shape, weight):
    sizes = ", ".join(map(str, shape))
    body = "{ p = MatMul(x, w)  y = Add(p, b) }"
    return parse(
        f"(float[n, {sizes}] x) => (float[] y) {body}", w=weight, b=normal(weight.shape[1])
    )


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("shape", [(64,), (8, 64)], ids=["one row", "uneven rows"])
def test_products_that_a_static_scale_would_harm_get_a_scale_for_each_row(shape, seed):
    model, tuning = product(shape, normal(64, 32, seed=seed)), normal(40, *shape, seed=seed + 1)
    if len(shape) > 1:
        tuning[:, 0] *= 30
    tune_on(tuning)
    int8, facts = rewritten(model, "int8", **INT8_SETTINGS, static=True)
    assert facts["static_scales"] == 0 and {node.domain for node in int8.graph.node} == {""}
    for size in (1, 1000):
        x = normal(20, *shape, seed=9) * size
        assert_close(run(int8, x=x)[0], run(model, x=x)[0], 0.03)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("static", [False, True])
def test_splitting_an_outlier_channel_cuts_the_error(static, seed, monkeypatch):
    """As in BERT, one token of each text is huge in one channel, whose weights are large too."""
    weight, x = normal(256, 32, seed=seed), normal(80, 8, 256, seed=seed + 1)
    weight[seed] *= 4
    x[:, 0, seed] += 150
    model = product((8, 256), weight)
    tune_on(x[:40])

    def error():
        int8, _ = rewritten(model, "int8", **INT8_SETTINGS, static=static)
        return np.linalg.norm(run(int8, x=x[40:])[0] - run(model, x=x[40:])[0])

    split = error()
    monkeypatch.setattr("onnxd.worker.recipes.int8_outliers._COPIES", 0)
    assert split < 0.6 * error()


@pytest.mark.parametrize("is_read_again", [False, True])
@pytest.mark.parametrize("static", [False, True])
def test_the_product_before_an_activation_writes_the_outliers_copies(static, is_read_again):
    first, x = normal(64, 256) / 8, normal(80, 8, 64, seed=1)
    first[:, 5] *= 60
    model = parse(
        f"""(float[n, 8, 64] x) => (float[] y{", float[] r" * is_read_again}) {{
        p = MatMul(x, first)  a = Add(p, bias)  r = Relu(a)  y = MatMul(r, second) }}""",
        first=first,
        bias=normal(256, seed=2),
        second=normal(256, 32, seed=3),
    )
    tune_on(x[:40])
    int8, _ = rewritten(model, "int8", **INT8_SETTINGS, static=static)
    assert ("Concat" in {node.op_type for node in int8.graph.node}) == is_read_again
    assert (272, 32) in {tuple(weight.dims) for weight in int8.graph.initializer}
    for actual, expected in zip(run(int8, x=x[40:]), run(model, x=x[40:]), strict=True):
        assert_close(actual, expected, 0.03)
