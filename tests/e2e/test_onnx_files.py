"""ONNX files of the kinds that trip a plain pipeline, each with its right outcome."""

import locale
import shutil
import subprocess

import numpy as np
import onnx
import pytest
from onnx import helper

from models import parse, perceptron, run, save_with_data
from sites import ROOT, assert_close, normal

NEWEST = onnx.defs.onnx_opset_version()


def zipmap():
    model = parse(
        """(float[?, 4] x) => (string[?] label) {
        label, scores = ai.onnx.ml.LinearClassifier<classlabels_strings = ["a", "b"],
            coefficients = [1., 2., -1., 0., 0., -2., 1., 1.], intercepts = [0., 0.1],
            post_transform = "SOFTMAX">(x)
        chances = ai.onnx.ml.ZipMap<classlabels_strings = ["a", "b"]>(scores) }"""
    )
    row = helper.make_map_type_proto(onnx.TensorProto.STRING, helper.make_tensor_type_proto(1, []))
    model.graph.output.append(
        helper.make_value_info("chances", helper.make_sequence_type_proto(row))
    )
    return model


def detector(bias):
    return parse(
        """(float[1, 50, 8] x) => (int64[found, 3] kept)
        <int64[1] most = {20}, float[1] overlap = {0.5}, float[1] least = {0.5}> {
        boxes = MatMul(x, b)  raw = MatMul(x, s)  logit = Add(raw, bias)  chance = Sigmoid(logit)
        scores = Transpose<perm = [0, 2, 1]>(chance)
        kept = NonMaxSuppression(boxes, scores, most, overlap, least) }""",
        b=normal(8, 4),
        s=normal(8, 1) / 4,
        bias=np.float32(bias),
    )


MODELS = {
    "tables": parse(
        """(int64[b, s] ids, int64[b, s] kinds) => (float[b, s, 8] y) {
        word = Gather(words, ids)  kind = Gather(segments, kinds)  y = Add(word, kind) }""",
        words=normal(5, 8),
        segments=normal(2, 8),
    ),
    "baked": parse(
        """(float[batch, 3, 4] x) => (float[batch, 2] y) <int64[2] flat = {1, 12}> {
        row = Reshape(x, flat)  y = MatMul(row, w) }""",
        w=normal(12, 2),
    ),
    "by-32": parse(
        """(float[n, 3, h, w] x) => (float[n, 7, h, w] y) <float[4] up = {1, 1, 32, 32}> {
        small = Conv<strides = [32, 32]>(x, k)  back = Resize(small, , up)
        y = Concat<axis = 1>(x, back) }""",
        k=normal(4, 3, 1, 1),
    ),
    "cache": parse(
        """(float[b, new, 8] x, float[b, past, 8] past_key, int64[b, total] attention_mask)
        => (float[b, ?, 8] y) <int64[1] last = {2}> {
        keys = Concat<axis = 1>(past_key, x)  keep = Cast<to = 1>(attention_mask)
        column = Unsqueeze(keep, last)  y = Mul(keys, column) }"""
    ),
    "branches": parse(
        """(float[n, 64] x, bool flag) => (float[n, 64] y) { y = If(flag) <
        then_branch = first () => (float[n, 64] p) { p = MatMul(x, a) },
        else_branch = second () => (float[n, 64] q) { q = MatMul(x, b) }> }""",
        a=normal(64, 64),
        b=normal(64, 64, seed=1),
    ),
    # Attention always sees the first token, whatever the mask says.
    "own-mask": parse(
        """(float[b, s, 32] x, int64[b, s] attention_mask) => (float[b, s, 32] y)
        <float[b, 1, s, s] bias, int64 zero = {0}, int64 one = {1}, float shown = {0},
         float fill = {-1e9}, int64[2] middle = {1, 2}, int64[1] last = {-1}> {
        shape = Shape(x)  s = Gather(shape, one)  keys = Range(zero, s, one)
        is_first = Equal(keys, zero)  is_token = Cast<to = 9>(attention_mask)
        seen = Or(is_token, is_first)  wide = Unsqueeze(seen, middle)
        queries = Unsqueeze(keys, last)  always = GreaterOrEqual(queries, zero)
        both = And(wide, always)  bias = Where(both, shown, fill)
        y = com.microsoft.Attention<num_heads = 4>(x, packed, biases, "", "", bias) }""",
        packed=normal(32, 96) / 8,
        biases=normal(96),
    ),
    "zipmap": zipmap(),
    "sampling": parse(
        """(float[n, 8] x) => (float[n, 8] mean, float[n, 8] sample) {
        mean = MatMul(x, w)  noise = RandomNormalLike(mean)  sample = Add(mean, noise) }""",
        w=normal(8, 8),
    ),
    "all-random": parse("(float[n, 8] x) => (float[n, 8] y) { y = RandomNormalLike(x) }"),
    "shy-detector": detector(-6),
    "blind-detector": detector(-1e9),
    "fused": parse(
        """(float[n, 8] x) => (float[n, 8] y) {
        even = SimplifiedLayerNormalization(x, gain)  y = com.microsoft.FastGelu(even) }""",
        gain=normal(8),
    ),
    "newest": perceptron(opset=NEWEST, ir=onnx.IR_VERSION),
    "oldest": parse("(float[2, 3] x) => (float[2, 3] y) { r = Relu(x)  y = Mul(r, x) }", 6, 3),
    "overflow": parse(
        """(float[n, 32] x) => (float[n, 32] y) { big = MatMul(x, w)  squares = Mul(big, big)
        energy = ReduceMean(squares)  length = Sqrt(energy)  y = Div(big, length) }""",
        w=normal(32, 32) * 200,
    ),
    "half": perceptron(kind="float16"),
    "quantized": parse(
        """(float[n, 32] x) => (float[n, 16] y) <float step = {0.02}, uint8 zero = {128}> {
        q = QuantizeLinear(x, step, zero)  d = DequantizeLinear(q, step, zero)
        w = DequantizeLinear(whole, step)  y = MatMul(d, w) }""",
        whole=(normal(32, 16) * 40).astype(np.int8),
    ),
    "operands": parse(
        """(float[2, 3, 4] x, int64[2] shape, int64[1] axes, int64[1] k)
        => (float[4, 6] flat, float[2, 1, 4] total, float[2, 3, 2] top, int64[2, 3, 2] at) {
        flat = Reshape(x, shape)  total = ReduceSum(x, axes)  top, at = TopK(x, k) }"""
    ),
    "logarithm": parse("(float[n, 4] x) => (float[n, 4] y) { y = Acosh(x) }"),
    "sequence": parse("(seq(float[3]) x) => (float[?] y) { y = ConcatFromSequence<axis = 0>(x) }"),
    "custom": parse("(float[1, 3] x) => (float[1, 3] y) { y = org.example.Twice(x) }"),
    "future": perceptron(ir=99),
    "text": parse(
        '(string[n] x) => (string[n] y) { y = StringNormalizer<case_change_action = "LOWER">(x) }'
    ),
    "secret": parse(
        """(int64[1] code) => (float[1] y) <int64[1] key = {987654}, float[1] table = {2}> {
        at = Sub(code, key)  y = Gather(table, at) }"""
    ),
}


@pytest.fixture(scope="module")
def done(shared_site):
    site, inbox = shared_site, shared_site.inbox
    for name, model in MODELS.items():
        onnx.save(model, inbox / f"{name}.onnx")
    for name in ("all-random", "own-mask"):
        (inbox / f"{name}.toml").write_text('effort = "standard"')
    np.savez(inbox / "branches.npz", x=normal(130, 64), flag=np.array(True))
    onnx.save(MODELS["secret"], inbox / "secret-given.onnx")
    np.savez(inbox / "secret-given.npz", code=np.array([987654]))
    save_with_data(perceptron(), inbox / "external.onnx", "weights/tensors.bin")
    save_with_data(perceptron(), inbox / "no-data.onnx", "model.onnx.data").unlink()
    site.run_once()
    shutil.rmtree(inbox)
    shutil.rmtree(site.state / "jobs")
    return site


@pytest.mark.parametrize(
    ("name", "inputs"),
    [
        ("tables", {"ids": np.array([[4, 0]]), "kinds": np.array([[1, 0]])}),
        ("by-32", {"x": normal(2, 3, 64, 32)}),
        (
            "cache",
            {
                "x": normal(1, 1, 8),
                "past_key": normal(1, 2, 8),
                "attention_mask": np.ones((1, 3), int),
            },
        ),
        ("branches", {"x": normal(2, 64), "flag": np.array(False)}),
        ("fused", {"x": normal(5, 8)}),
        ("overflow", {"x": normal(5, 32)}),
        ("logarithm", {"x": normal(2, 4) ** 2 + 1}),
        ("sequence", {"x": [normal(3), normal(3, seed=1)]}),
        (
            "operands",
            {
                "x": normal(2, 3, 4),
                "shape": np.array([3, 8]),
                "axes": np.array([0]),
                "k": np.array([1]),
            },
        ),
        ("half", {"features": normal(3, 32).astype(np.float16)}),
        ("quantized", {"x": normal(3, 32)}),
        ("secret-given", {"code": np.array([987654])}),
    ],
)
def test_it_is_published_and_gives_the_sources_answers(done, name, inputs):
    expected = run(MODELS[name.removesuffix("-given")], **inputs)
    for actual, wanted in zip(done.answer(name, **inputs).values(), expected, strict=True):
        assert_close(actual, wanted, 1e-2 if name in ("half", "quantized") else 1e-4)
    assert done.manifest(name)["evidence"] != "none"


@pytest.mark.parametrize("name", ["newest", "external"])
def test_converted_and_external_models_stand_alone(done, name):
    for provider in ("cpu", "portable"):
        answer = done.load(name, provider).run({"features": normal(3, 32)})["logits"]
        assert_close(answer, run(perceptron(), features=normal(3, 32))[0])


def test_a_mask_that_the_model_changes_is_not_taken_for_plain_padding(done):
    reason = done.results("own-mask")["unpacked"]["reason"]
    assert "with padding on the left" in reason


def test_conversions_are_said(done):
    assert "converted to opset" in done.notes("oldest")
    assert_close(done.answer("oldest", x=normal(2, 3))["y"], normal(2, 3).clip(0) * normal(2, 3))
    assert ("converted" in done.notes("newest")) == (
        done.manifest("newest")["export"]["opset"] < NEWEST
    )


def test_shapes_that_were_found_are_recorded(done):
    assert "Only batch 1 runs" in done.notes("baked")
    shapes = done.manifest("by-32")["export"]["shapes"]
    assert len(shapes) >= 3
    assert all(int(side) % 32 == 0 for shape in shapes for side in shape.split("x")[2:])
    assert done.manifest("cache")["kv_cache"] is True


def test_labels_and_maps_come_back(done):
    answer = done.answer("zipmap", x=normal(3, 4))
    labels, chances = run(MODELS["zipmap"], x=normal(3, 4))
    assert list(answer["label"]) == list(labels)
    assert answer["chances"] == [pytest.approx(row) for row in chances]


def test_evidence(done):
    assert done.manifest("sampling")["export"]["random_outputs"] == ["sample"]
    evidence = {row["model"]: row["evidence"] for row in done.rows("SELECT * FROM best")}
    assert evidence["sampling"] == evidence["shy-detector"] == "synthetic"
    assert evidence["all-random"] == evidence["blind-detector"] == "none"
    assert evidence["secret-given"] == "real"
    assert "was empty on every input, which proves nothing" in done.notes("blind-detector")
    assert set(done.manifest("all-random")["artifacts"]) >= {"cpu", "portable"}
    assert [v for v, row in done.results("all-random").items() if row["p50_ms"]] == ["baseline"]


def test_the_checkers_objection_is_only_a_warning(done):
    assert "checker objects" in done.notes("fused")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("custom", ["Twice", "org.example", "custom_ops"]),
        ("future", ["IR version 99", "newest that this runtime reads is"]),
        ("no-data", ["model.onnx.data"]),
        ("secret", [".npz", "code: int64"]),
    ],
)
def test_it_fails_with_the_cause(done, name, words):
    assert all(word in done.failure(name) for word in words)


def test_a_missing_locale_is_named(done):
    before = locale.setlocale(locale.LC_NUMERIC)
    try:
        locale.setlocale(locale.LC_NUMERIC, "en_US.UTF-8")
    except locale.Error:
        assert "en_US.UTF-8" in done.failure("text")
    else:
        locale.setlocale(locale.LC_NUMERIC, before)
        assert list(done.answer("text", x=np.array(["Ab"], object))["y"]) == ["ab"]


def test_an_operator_library_is_code_and_is_published_with_the_model(site):
    onnx.save(MODELS["custom"], site.inbox / "custom.onnx")
    (site.inbox / "custom.toml").write_text('custom_ops = "libtwice.so"')
    source = ROOT / "tests/e2e/twice.c"
    subprocess.run(
        ["cc", "-std=gnu11", "-shared", "-fPIC", "-o", site.inbox / "libtwice.so", source],
        check=True,
    )
    site.configure(code="refuse")
    site.run_once()
    assert "security.code" in site.failure("custom")
    onnx.save(MODELS["custom"], site.inbox / "default.onnx")
    onnx.save(perceptron(), site.inbox / "unneeded.onnx")
    for name in ("default", "unneeded"):
        shutil.copy(site.inbox / "custom.toml", site.inbox / f"{name}.toml")
    site.configure()
    site.run_once()
    assert "libraries = true under [security]" in site.failure("default")
    assert "no use for libtwice.so" in site.notes("unneeded") and site.load("unneeded")
    assert not list(site.outbox.rglob("*.so"))
    site.configure(security="libraries = true")
    site.command("retry", "custom")
    site.run_once()
    shutil.rmtree(site.state / "jobs")
    assert_close(site.answer("custom", x=normal(1, 3))["y"], 2 * normal(1, 3))
