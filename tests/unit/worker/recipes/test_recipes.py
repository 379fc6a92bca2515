"""Seeded property tests: each rewrite against the unchanged graph."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from models import parse, run
from onnxd.messages import Build, Bundle, MeasureSensitivity
from onnxd.search.layer_choice import float_layers
from onnxd.worker.recipes import build
from onnxd.worker.recipes.int8_weights import round_gptq, round_weights
from onnxd.worker.recipes.sensitivity import measure
from onnxd.worker.reference.probes import Probe, Reference
from onnxd.worker.reference.tolerance import Rules
from onnxd.worker.samples.batches import Batch, write_batch
from sites import assert_close, normal

pytestmark = pytest.mark.usefixtures("job_folder")
INT8 = {"smoothing": 0.5, "calibration": "mse"}


def rewritten(model, recipe, **settings):
    Path(recipe).mkdir(exist_ok=True)
    onnx.save(model, f"{recipe}/model.onnx")
    built = build(Build(Bundle(recipe), "out", recipe, settings, ()))
    return (None if built.skipped else onnx.load("out/model.onnx")), built.facts


def tune_on(x, **rules):
    Reference([], Rules(**rules)).save()
    for index, rows in enumerate(np.array_split(x, 8)):
        write_batch("tune", index, Batch({"x": rows}, None, len(rows)))


# Each takes a value of shape [b, s, 8] to another. The last five mix rows, so a slice must stop.
LAYERS = [
    "{y} = MatMul({x}, w)",
    "{y} = Add({x}, gain)",
    "{y} = Add({x}, {earlier})",
    "{y} = Mul({x}, per_sample)",
    "{y} = Tanh({x})",
    "{y} = LayerNormalization({x}, gain, gain)",
    "{y} = Softmax({x})",
    "{y} = com.microsoft.MultiHeadAttention<num_heads = 2>({x}, {earlier}, {x}, , , bias)",
    "{y}_t = Transpose<perm = [0, 2, 1]>({x})  {y}_s = MatMul({x}, {y}_t)  {y} = "
    "MatMul({y}_s, {earlier})",
    "{y} = com.microsoft.MultiHeadAttention<num_heads = 2, unidirectional = 1>({x}, {x}, {x})",
    "{y} = Softmax<axis = 1>({x})",
    "{y} = CumSum({x}, one)",
    "{y}_m = ReduceMean({x}, ones)  {y} = Sub({x}, {y}_m)",
    "{y} = LayerNormalization<axis = 1>({x}, gain)",
]
TAKES = [
    "y = Gather<axis = 1>(last, zero)",
    "y = Gather<axis = -2>(last, minus)",
    "y = Gather<axis = 1>(last, ones)",
    "y = Slice(last, ones, threes, ones)",
    "y = Slice(last, minuses, far, ones)",
    "y = Gather<axis = 0>(last, zero)",
    "y = Gather<axis = 2>(last, one)",
    "p = Gather<axis = 1>(last, zero)  q = Gather<axis = 1>(last, one)  y = Add(p, q)",
]


def random_network(seed):
    rng, lines = np.random.default_rng(seed), ["v0 = Identity(x)"]
    for number in range(1, 7):
        layer = LAYERS[rng.integers(len(LAYERS) if rng.random() < 0.5 else 8)]
        lines.append(
            layer.format(y=f"v{number}", x=f"v{number - 1}", earlier=f"v{rng.integers(number)}")
        )
    lines += ["last = MatMul(v6, w)", TAKES[seed % len(TAKES)]]
    shapes = ", ".join(f"float[b, s, 8] v{number}" for number in range(7))
    model = parse(
        f"""(float[b, s, 8] x, float[b, 1, 8] per_sample, float[b, 1, s, s] bias) => (y)
        <{shapes}, int64 zero = {{0}}, int64 one = {{1}}, int64 minus = {{-1}},
        int64[1] ones = {{1}},
        int64[1] threes = {{3}}, int64[1] minuses = {{-1}}, int64[1] far = {{9223372036854775807}}>
        {{ {"  ".join(lines)} }}""",
        w=normal(8, 8, seed=seed) / 3,
        gain=normal(8, seed=seed + 1),
    )
    if seed % 5 == 0:  # Then every row of this one is read.
        model.graph.output.append(onnx.ValueInfoProto(name="v5"))
    return model


def test_pushing_slices_changes_no_output():
    changed = 0
    for seed in range(160):
        model = random_network(seed)
        sliced, _ = rewritten(model, "sliced")
        changed += sliced is not None
        for b, s in ((1, 4), (3, 7)) if sliced else ():
            inputs = {
                "x": normal(b, s, 8),
                "per_sample": normal(b, 1, 8),
                "bias": normal(b, 1, s, s),
            }
            for actual, expected in zip(run(sliced, **inputs), run(model, **inputs), strict=True):
                assert_close(actual, expected, 1e-3)
    assert 100 <= changed <= 120


def attention_block(seed):
    return parse(
        """(float[b, s, 32] x) => (float[b, 32] y)
        <float[b, s, 32] a, float[b, s, 32] n, int64 zero = {0}> {
        l = LayerNormalization(x, gain, shift)
        a = com.microsoft.Attention<num_heads = 4>(l, packed, biases)
        o = MatMul(a, w)
        n = com.microsoft.SkipLayerNormalization<epsilon = 0.001>(o, x, gain, shift, gain)
        f = MatMul(n, w)  y = Gather<axis = 1>(f, zero) }""",
        packed=normal(32, 96, seed=seed) / 8,
        biases=normal(96, seed=seed + 1),
        w=normal(32, 32, seed=seed + 2) / 6,
        gain=np.exp(normal(32, seed=seed + 3) / 2),
        shift=normal(32, seed=seed + 4) / 4,
    )


@pytest.mark.parametrize("seed", range(4))
def test_unpacking_then_slicing_reaches_the_query_and_is_exact(seed):
    model, x = attention_block(seed), normal(3, 9, 32)
    unpacked, _ = rewritten(model, "unpacked")
    sliced, facts = rewritten(unpacked, "sliced")
    assert facts["narrowed_products"] == 3
    assert_close(run(sliced, x=x)[0], run(model, x=x)[0])


@pytest.mark.parametrize("seed", range(4))
def test_int8_products_are_close_and_do_not_depend_on_the_batch(seed):
    model, x = attention_block(seed), normal(4, 9, 32, seed=9)
    tune_on(normal(32, 9, 32))
    quantized, facts = rewritten(rewritten(model, "unpacked")[0], "int8", **INT8)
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
            run(rewritten(model, "int8", **INT8 | {"smoothing": s})[0], x=x)[0] - run(model, x=x)[0]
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
    assert np.abs(round_weights(weights, pairs_known=False)[0]).max() <= 64


def residual_network(seed):
    uneven = np.exp(normal(16, 1, 1, 1, seed=seed))
    return parse(
        """(float[n, 3, 12, 12] x) => (float[n, 16, 6, 6] y) {
        a = Conv<pads = [1, 1, 1, 1]>(x, k1, b1)  ar = Relu(a)
        p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(ar)
        b = Conv<pads = [1, 1, 1, 1]>(p, k2)  br = Relu(b)  c = Conv(br, k3, b1)
        s = Add(c, p)  sr = Relu(s)  y = Conv<group = 16, pads = [1, 1, 1, 1]>(sr, k4) }""",
        k1=normal(16, 3, 3, 3, seed=seed) / 5,
        k2=normal(16, 16, 3, 3, seed=seed + 1) / 12 * uneven,
        k3=normal(16, 16, 1, 1, seed=seed + 2) / 4 / uneven.reshape(1, 16, 1, 1),
        k4=normal(16, 1, 3, 3, seed=seed + 3),
        b1=normal(16, seed=seed + 4) / 4,
    )


@pytest.mark.parametrize("calibration", ["mse", "minmax"])
@pytest.mark.parametrize("seed", range(3))
def test_int8_convolutions_are_close_and_closer_with_layers_in_float(seed, calibration):
    model, x = residual_network(seed), normal(8, 3, 12, 12, seed=9)
    tune_on(normal(64, 3, 12, 12))
    errors = []
    for kept in ([], [0, 1, 3]):
        settings = INT8 | {"calibration": calibration, "float_layers": kept}
        quantized, facts = rewritten(model, "int8", **settings)
        assert facts["int8_layers"] == 4 - len(kept)
        (actual,), (expected,) = run(quantized, x=x), run(model, x=x)
        errors.append(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
    assert errors[1] < errors[0] < 0.05


def test_the_most_harmful_layer_goes_back_to_float_first():
    # The second layer takes a small difference of two large numbers.
    twin = normal(64, 32)
    model = parse(
        """(float[n, 64] x) => (float[n, 64] y) { a = MatMul(x, w1)  b = Add(a, offset)
        c = MatMul(b, w2)  y = MatMul(c, w3) }""",
        w1=normal(64, 64, seed=1) / 8,
        offset=np.full(64, 30, "f"),
        w2=np.tile(twin - twin.mean(0), 2),
        w3=normal(64, 64, seed=2),
    )
    tune_on(normal(64, 64))
    Path("g").mkdir()
    onnx.save(model, "g/model.onnx")
    found = measure(MeasureSensitivity(Bundle("g"), "int8", INT8, (), 5, {"cosine": 0.995}))
    assert found.shares == pytest.approx([1 / 3] * 3)
    assert float_layers(found, 0.5, at_least=1) == [1]


def halved(model, x, recipe="fp16"):
    Reference([Probe({"x": x}, {})], Rules()).save()
    return rewritten(model, recipe)


def test_fp16_keeps_the_inputs_and_outputs():
    model, x = attention_block(0), normal(2, 5, 32)
    half, facts = halved(model, x)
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
    half, facts = halved(model, x := normal(1, 3, 8))
    assert facts["half_nodes"] == 3
    assert_close(run(half, x=x)[0], run(model, x=x)[0], 1e-2)


def strictly(model, x):
    """With real float16 between nodes, which the runtime's CPU kernels would widen."""
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(model).run(None, {"x": x})[0]


# Each takes [b, 8] to [b, 8]. All but the first two leave float16's range on the way.
STRETCHES = [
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
    picks = [0, *np.random.default_rng(seed).integers(len(STRETCHES), size=4)]
    body = " ".join(STRETCHES[p].format(x=f"v{i}", y=f"v{i + 1}") for i, p in enumerate(picks))
    model = parse(
        f"(float[b, 8] x) => (float[b, 8] v5) {{ v0 = Identity(x) {body} }}",
        w=normal(8, 8, seed=seed) / 3,
        large=np.float32(1e6),
        some=np.float32(3000),
        mask=np.float32([0] * 7 + [-3e38]),
    )
    half, facts = halved(model, normal(16, 8))
    assert bool(facts["out_of_range_nodes"]) == (max(picks) > 1)
    assert facts["half_nodes"] >= 1 + sum(pick < 2 for pick in picks)
    x = normal(5, 8, seed=1)
    assert_close(strictly(half, x), run(model, x=x)[0], 1e-2)


def test_bf16_holds_what_fp16_cannot():
    model = parse(
        "(float[b, 8] x) => (float[b, 8] y) { a = Mul(x, large)  y = MatMul(a, w) }",
        w=normal(8, 8),
        large=np.float32(2**20),
    )
    x = normal(5, 8)
    assert halved(model, x)[0] is None
    half, facts = halved(model, x, "bf16")
    assert facts == {"half_nodes": 2, "out_of_range_nodes": 0}
    assert_close(strictly(half, x), run(model, x=x)[0], 1e-2)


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
    assert_close(strictly(halved(model, normal(4, 8))[0], zeros), run(model, x=zeros)[0], 1e-2)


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
    half, facts = halved(model, x := normal(1, 2, 8))
    assert facts["half_nodes"] == 2
    (answer,) = run(half, x=x)
    assert np.isfinite(answer).all()
    assert_close(answer[:, 0], run(model, x=x)[0][:, 0], 1e-2)


def test_a_recipe_rewrites_each_graph_of_a_bundle_and_copies_those_it_cannot():
    Path("in").mkdir()
    plain, x = parse("(float[n] x) => (float[n] y) { y = Neg(x) }"), normal(2, 5, 32)
    onnx.save(plain, "in/model.onnx")
    onnx.save(attention_block(0), "in/encoder.onnx")
    bundle = Bundle("in", ("model.onnx", "encoder.onnx"))
    assert not build(Build(bundle, "out", "unpacked", {}, ())).skipped
    main, encoder = map(onnx.load, bundle.at("out").paths)
    assert main == plain and "Attention" not in {node.op_type for node in encoder.graph.node}
    assert_close(run(encoder, x=x)[0], run(attention_block(0), x=x)[0])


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
    int8, _ = rewritten(model, "int8", **INT8, sharing=3)
    holed = rng.random(32) < 0.3
    x.reshape(32, -1)[holed, rng.integers(x[0].size, size=holed.sum())] = np.nan
    (y,) = run(int8, x=x)
    assert holed.any() and np.array_equal(np.isnan(y).reshape(32, -1).any(1), holed)
    assert_close(y[~holed], run(model, x=x)[0][~holed], 0.05)


@pytest.mark.parametrize("seed", range(4))
def test_rounding_together_errs_less_and_cannot_saturate(seed):
    x = normal(500, 8, seed=seed) @ normal(8, 80, seed=seed + 1) + normal(500, 80, seed=9) / 5
    nearest, scales = round_weights(weights := normal(80, 30, seed=seed + 2))
    whole = round_gptq(weights / scales, x.T @ x, True).astype(int)
    assert np.abs(whole[1:] + whole[:-1]).max() <= 128
    errors = [np.linalg.norm(x @ (own * scales - weights)) for own in (whole, nearest)]
    assert errors[0] < 0.6 * errors[1]


def test_a_large_table_is_stored_in_int8():
    table = normal(9000, 128) * np.geomspace(0.01, 10, 128, dtype="f") + 3
    graph = "(int64[b, s] x) => (float[b, s, 128] y) { e = Gather(table, x)  y = MatMul(e, w) }"
    model, x = parse(graph, table=table, w=normal(128, 128)), np.arange(320).reshape(32, 10)
    tune_on(x)
    small, _ = rewritten(model, "int8", **INT8)
    assert small.ByteSize() < model.ByteSize() / 3.5
    assert_close(run(small, x=x + 700)[0], run(model, x=x + 700)[0], 0.03)


def test_static_products_have_no_operator_of_the_runtimes_own():
    model = parse(
        "(float[n, 64] x) => (float[n, 32] y) { y = Gemm<transB = 1>(x, w) }", w=normal(32, 64)
    )
    tune_on(normal(200, 64))
    static, _ = rewritten(model, "int8", **INT8, static=True)
    assert {node.domain for node in static.graph.node} == {""}
    assert_close(run(static, x=normal(5, 64))[0], run(model, x=normal(5, 64))[0], 0.03)


@pytest.mark.parametrize("masked", [-1e30, -np.inf])
def test_a_softmax_keeps_its_answers_without_is_nan(masked):
    model = parse(
        """(float[n, 4] x, bool[n, 4] keep) => (float[n, 4] y) <float zero = {0}> {
        a = Where(keep, x, masked)  p = Softmax(a)  bad = IsNaN(p)  y = Where(bad, zero, p) }""",
        masked=np.array(masked, "f"),
    )
    joined, _ = rewritten(model, "joined")
    assert "IsNaN" not in {node.op_type for node in joined.graph.node}
    inputs = {"x": normal(3, 4), "keep": np.tri(3, 4, -1, bool)}
    assert_close(run(joined, **inputs)[0], run(model, **inputs)[0])
