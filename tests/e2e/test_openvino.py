"""A provider in an environment of its own, which this test builds."""

import hashlib
import json
import platform
import subprocess
import sys
import venv
from importlib import metadata

import numpy as np
import onnx
import pytest

from models import parse, perceptron, run
from sites import assert_close, normal

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="OpenVINO is for x86-64")

CONVOLUTION = parse(
    """(float[n, 16, 12, 12] x) => (float[n, 16, 8, 8] embedding) {
    a = Conv(x, k1)  r = Relu(a)  embedding = Conv(r, k2) }""",
    k1=normal(32, 16, 3, 3) / 12,
    k2=normal(16, 32, 3, 3) / 17,
)
LOAD = """
import json, sys, numpy
sys.path.insert(0, sys.argv[1])
import run
model = run.load("openvino")
(answer,) = model.run({model.inputs[0]: numpy.load(sys.argv[2])}).values()
print(json.dumps([model.engine.session.get_providers()[0], answer.tolist()]))
"""


@pytest.fixture(scope="module")
def done(shared_site):
    site = shared_site
    venv.create(site.root / "venvs/openvino", symlinks=True)
    site.python = site.root / "venvs/openvino/bin/python"
    pip = [sys.executable, "-m", "pip", "--python", site.python, "install", "-q", "--no-compile"]
    pins = [f"{name}=={metadata.version(name)}" for name in ("onnx", "ml-dtypes")]
    subprocess.run([*pip, "onnxruntime-openvino==1.24.1", *pins], check=True)
    site.configure(
        more='[providers.cpu]\n[providers.openvino]\npython = "venvs/openvino/bin/python"\n'
        '[providers.spare]\nname = "CPUExecutionProvider"\n'
        '[providers.dnnl]\nname = "DnnlExecutionProvider"\n'
        '[providers.lost]\nname = "DnnlExecutionProvider"\npython = "nowhere/python"'
        '\n[triton]\nrepository = "triton"\nonnxruntime = "1.24.4"'
    )
    onnx.save(CONVOLUTION, site.inbox / "conv.onnx")
    np.savez(site.inbox / "conv.npz", x=normal(130, 16, 12, 12))
    (site.inbox / "conv.toml").write_text('effort = "standard"\nproviders = ["openvino"]')
    # Its runtime stops at an older opset than the main one.
    onnx.save(perceptron(opset=26, ir=13), site.inbox / "new.onnx")
    assert site.run_once().returncode == 0, site.rows("SELECT * FROM failures")
    return site


def answer_there(site, model, x):
    np.save(site.root / "x.npy", x)
    command = [site.python, "-I", "-B", "-c", LOAD, site.version(model), site.root / "x.npy"]
    provider, answer = json.loads(subprocess.check_output(command))
    assert provider == "OpenVINOExecutionProvider"
    return np.array(answer)


def test_one_job_ranks_the_providers(done):
    best = done.rows("SELECT * FROM best WHERE model = 'new' ORDER BY p50_ms")
    assert {row["provider"] for row in best} == {"cpu", "openvino", "spare"}
    manifest = done.manifest("new")
    assert manifest["preference"] == [*(row["provider"] for row in best), "portable"]
    assert manifest["provider_versions"]["openvino"]["onnxruntime"] == "1.24.1"


def test_the_opset_is_lowered_for_it_alone(done):
    def opset(name):
        return onnx.load(done.version("new") / name / "model.onnx").opset_import[0].version

    assert opset("openvino") < opset("portable") == 26
    x = normal(5, 32)
    assert_close(answer_there(done, "new", x), run(perceptron(), features=x)[0])


def test_its_cache_is_published_and_loading_leaves_the_version_as_it_is(done):
    (best,) = done.rows("SELECT * FROM best WHERE model = 'conv'")
    assert "OpenVINOExecutionProvider" in json.loads(best["placement"])
    x = normal(7, 16, 12, 12, seed=5)
    tolerance = 0.1 if "int8" in best["variant"] else 1e-4
    assert_close(answer_there(done, "conv", x), run(CONVOLUTION, x=x)[0], tolerance)
    folder, digests = done.version("conv"), done.manifest("conv")["files"]
    files = (p for p in folder.rglob("*") if p.is_file() and p.name != "manifest.json")
    found = {str(p.relative_to(folder)): hashlib.sha256(p.read_bytes()).hexdigest() for p in files}
    assert found == digests and any(name.startswith("openvino/cache/") for name in found)


def test_its_int8_is_judged_in_its_own_environment(done):
    rows = [row for name, row in done.results("conv").items() if "int8" in name]
    assert any(row["samples"] == 104 and row["cosine"] > 0.995 for row in rows), rows


def test_the_main_environment_refuses_its_artifact(done):
    with pytest.raises(RuntimeError, match="no OpenVINOExecutionProvider"):
        done.load("conv", "openvino")


def test_a_table_that_does_not_work_says_why(done):
    rows = done.rows("SELECT * FROM results WHERE model = 'new' AND variant IS NULL")
    reasons = {row["provider"]: row["reason"] for row in rows}
    assert "no DnnlExecutionProvider" in reasons["dnnl"] and "nowhere/python" in reasons["lost"]


def test_tritons_repository_loads_on_the_older_runtime_that_was_named(done):
    """That environment's runtime is 1.24 too, and is too old for the other model's opset."""
    (graph,) = (done.root / "triton/conv").glob("*/*/model.onnx")
    code = f"import onnxruntime as o; print(o.InferenceSession('{graph}').get_outputs()[0].shape)"
    assert subprocess.check_output([done.python, "-c", code]) == b"['n', 16, 8, 8]\n"
    assert "dims: [-1, 16, 8, 8]" in (done.root / "triton/conv/config.pbtxt").read_text()
    assert done.rows("SELECT model FROM failures WHERE stage = 'triton'") == [{"model": "new"}]
