"""The `openvino` provider beside others, in onnxd's own environment and sandbox."""

import json

import numpy as np
import onnx
import pytest

from models import parse, perceptron, run
from sites import assert_close, normal

CONVOLUTION = parse(
    """(float[n, 16, 12, 12] x) => (float[n, 16, 8, 8] embedding) {
    a = Conv(x, k1)  r = Relu(a)  embedding = Conv(r, k2) }""",
    k1=normal(32, 16, 3, 3) / 12,
    k2=normal(16, 32, 3, 3) / 17,
)
DOUBLES = parse("(double[n, 4] x) => (double[n, 4] y) { y = Mul(x, x) }")
HASHED = parse("(int64[n, 4] ids) => (int64[n, 4] y) { y = Mod(ids, buckets) }", buckets=1000)
PICKS = parse(
    """(float[n, 64] x) => (float[n, 5, 8] y) <int64[1] k = {5}> {
    top, places = TopK(x, k)  y = Gather(table, places) }""",
    table=normal(64, 8),
)
IMPUTER = parse(
    """(float[n, 40] x) => (float[n, 4] y) <float zero = {0}> {
    gaps = IsNaN(x)  fills = And(gaps, optional)
    full = Where(fills, zero, x)  z = MatMul(full, w)  y = Relu(z) }""",
    optional=np.arange(40) == 7,
    w=normal(40, 4),
)
SCALER = parse("""(float[n, 2] x) => (float[n, 2] y) {
    y = ai.onnx.ml.Binarizer<threshold = 0.5>(x) }""")


@pytest.fixture(scope="module")
def done(shared_site):
    site = shared_site
    site.configure(
        more='providers = ["cpu", "openvino"]\n[providers.cpu]\n'
        '[providers.openvino]\noptions = { device_type = "CPU", num_of_threads = 1 }\n'
        '[providers.dnnl]\nname = "DnnlExecutionProvider"\n'
        '[providers.lost]\nname = "DnnlExecutionProvider"\npython = "nowhere/python"\n'
        '[triton]\nrepository = "triton"\nprovider = "openvino"'
    )
    models = {"conv": CONVOLUTION, "net": perceptron(), "doubles": DOUBLES, "scaler": SCALER}
    for name, model in (models | {"hashed": HASHED, "picks": PICKS, "imputer": IMPUTER}).items():
        onnx.save(model, site.inbox / f"{name}.onnx")
    np.savez(site.inbox / "conv.npz", x=normal(130, 16, 12, 12))
    (site.inbox / "conv.toml").write_text('effort = "standard"\nproviders = ["openvino"]')
    (site.inbox / "net.toml").write_text('providers = ["openvino", "cpu", "dnnl", "lost"]')
    assert site.run_once().returncode == 0
    assert not site.rows("SELECT * FROM failures")
    return site


def test_its_artifact_is_the_portable_file_and_nothing_else(done):
    folder = done.version("net")
    assert {path.name for path in (folder / "openvino").iterdir()} == {"model.onnx", "profile.json"}
    assert (folder / "openvino/model.onnx").samefile(folder / "portable/model.onnx")
    x = normal(5, 32)
    found = done.load("net", "openvino").run({"features": x})["logits"]
    assert_close(found, run(perceptron(), features=x)[0])


@pytest.mark.parametrize(("name", "shape"), [("net", (32,)), ("conv", (16, 12, 12))])
def test_a_row_with_a_gap_gets_nan_as_from_the_source(done, name, shape):
    model, x = done.load(name, "openvino"), normal(3, *shape)
    x[1].flat[5] = np.nan
    (y,) = model.run({model.inputs[0]: x}).values()
    assert np.isnan(y).reshape(3, -1).any(1).tolist() == [False, True, False]


def test_a_gap_gets_an_answer_just_where_the_model_fills_it(done):
    x = normal(3, 40)
    x[1, 7] = x[2, 8] = np.nan
    for artifact in done.manifest("imputer")["preference"]:
        found = done.load("imputer", artifact).run({"x": x})["y"]
        assert_close(found[:2], run(IMPUTER, x=x)[0][:2])
        assert np.isnan(found[2]).all()


def test_the_version_names_the_package(done):
    release = done.manifest("net")["provider_versions"]["openvino"]["openvino"]
    required = f"openvino>={release.rpartition('.')[0]}"
    assert required in (done.version("net") / "requirements.txt").read_text().split()
    assert "openvino" not in (done.version("doubles") / "requirements.txt").read_text()


def test_the_winners_are_timed_against_each_other(done):
    (cpu,) = done.rows("SELECT * FROM best WHERE model = 'net' AND provider = 'cpu'")
    assert "× the speed of the winner on openvino" in cpu["reason"]
    *providers, last = done.manifest("net")["preference"]
    assert sorted(providers) == ["cpu", "openvino"] and last == "portable"


def test_it_claims_no_count_of_fused_attention(done):
    rows = done.rows("SELECT provider, attention_fused FROM best WHERE model = 'net'")
    counts = {row["provider"]: row["attention_fused"] for row in rows}
    assert (counts["openvino"], counts["cpu"]) == (None, 0)


def test_its_int8_is_judged_and_it_has_no_levels(done):
    results = done.results("conv")
    assert not [name for name in results if name.startswith("level")]
    rows = [row for name, row in results.items() if "int8" in name]
    assert any(row["samples"] and row["cosine"] > 0.995 for row in rows), rows
    (best,) = done.rows("SELECT * FROM best WHERE model = 'conv'")
    assert list(json.loads(best["placement"])) == ["OpenVINO"]
    x = normal(7, 16, 12, 12, seed=5)
    found = done.load("conv", "openvino").run({"x": x})["embedding"]
    lossy = {"int8": 0.1, "bf16": 0.01}
    tolerance = max([1e-4, *(limit for name, limit in lossy.items() if name in best["variant"])])
    assert_close(found, run(CONVOLUTION, x=x)[0], tolerance)
    assert "optimization levels" not in (done.version("conv") / "report.html").read_text()


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        ("doubles", "has the type float64"),
        ("hashed", "divides or reduces an integer input"),
        ("imputer", "fills only some gaps"),
        ("scaler", "lacks the operators ai.onnx.ml.Binarizer"),
    ],
)
def test_a_model_that_it_cannot_run_is_skipped(done, model, reason):
    (row,) = done.rows(f"SELECT * FROM results WHERE model = '{model}' AND provider = 'openvino'")
    assert row["status"] == "skipped" and reason in row["reason"], row["reason"]
    assert done.manifest(model)["preference"] == ["cpu", "portable"]


def test_no_artifact_breaks_ties_in_another_way_than_the_source(done):
    counts = np.random.default_rng(0).poisson(1, (9, 64)).astype(np.float32)
    for artifact in done.manifest("picks")["preference"]:
        found = done.load("picks", artifact).run({"x": counts})["y"]
        np.testing.assert_array_equal(found, run(PICKS, x=counts)[0])


def test_a_table_that_does_not_work_says_why(done):
    rows = done.rows("SELECT * FROM results WHERE model = 'net' AND variant IS NULL")
    reasons = {row["provider"]: row["reason"] for row in rows}
    assert "no DnnlExecutionProvider" in reasons["dnnl"] and "nowhere/python" in reasons["lost"]


def test_triton_never_gets_its_artifact(done):
    assert "# The portable artifact" in (done.root / "triton/conv/config.pbtxt").read_text()


def test_doctor_names_its_release(done):
    assert ", OpenVINO 20" in " ".join(done.command("doctor").stdout.split())
