"""From a drop to a version, at standard effort, and everything that the user reads afterwards."""

import hashlib
import json
import re
import subprocess
import sys
from datetime import datetime
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import onnxd
from models import confident_samples, parse, perceptron, run
from onnxd.files import file_digest, listing_digest
from sites import assert_close, normal

MODEL = perceptron(hidden=512)
CUDA = "SELECT * FROM results WHERE provider = 'cuda' AND model = 'net'"


@pytest.fixture(scope="module")
def done(shared_site):
    site = shared_site
    site.configure(
        effort="standard", more="[providers.cpu]\n[providers.cuda]\n[providers.tensorrt]"
    )
    onnx.save(MODEL, site.inbox / "net.onnx")
    np.savez(site.inbox / "net.npz", **confident_samples(MODEL, 150))
    (site.inbox / "net.toml").write_text('keep = "passed"\n[shapes]\nfeatures = [5, 32]')
    # Every answer is a close call, which int8 cannot keep.
    close = parse(
        "(float[batch, 64] x) => (float[batch, 32] logits) { logits = MatMul(x, w) }",
        w=normal(64, 1) + normal(64, 32, seed=1) / 1000,
    )
    onnx.save(close, site.inbox / "close.onnx")
    np.savez(site.inbox / "close.npz", x=normal(200, 64))
    site.outcome = site.run_once()
    return site


def test_run_once_succeeds_and_logs_json_with_job_and_stage(done):
    assert done.outcome.returncode == 0, done.outcome.stderr
    lines = [json.loads(line) for line in done.outcome.stderr.splitlines()]
    of_jobs = [line for line in lines if line["event"] not in ("watching", "stopped")]
    assert len(of_jobs) > 10 and all("job" in line and "stage" in line for line in of_jobs)


def test_every_way_to_load_gives_the_sources_answers(done):
    features = confident_samples(MODEL, 7)["features"]
    (expected,) = run(MODEL, features=features)
    tolerance = 0.05 if "int8" in done.manifest("net")["artifacts"]["cpu"]["variant"] else 1e-4
    # A graph that was saved optimized is not optimized again. The portable graph has to be.
    levels, files = onnxruntime.GraphOptimizationLevel, done.manifest("net")["files"]
    is_portable = files["cpu/model.onnx"] == files["portable/model.onnx"]
    level = levels.ORT_ENABLE_ALL if is_portable else levels.ORT_DISABLE_ALL
    models = [done.load("net", "cpu"), done.load("net", "cpu", format="ort")]
    for model in [*models, onnxd.load(done.version("net"), "cpu")]:
        assert_close(model.run({"features": features})["logits"], expected, tolerance)
        assert model.engine.session.get_session_options().graph_optimization_level == level
    assert_close(done.load("net", "portable").run({"features": features})["logits"], expected)


def test_run_py_needs_only_numpy_and_onnxruntime(done, tmp_path):
    for package in (np, onnxruntime):
        for path in Path(package.__path__[0]).parent.glob(f"{package.__name__}*"):
            (tmp_path / path.name).symlink_to(path)
    script = (
        f"import sys; sys.path += [{str(tmp_path)!r}, {str(done.version('net'))!r}]; "
        "import numpy, run;"
        "print(run.load().run({'features': numpy.ones((3, 32), 'f')})['logits'].shape)"
    )
    printed = subprocess.check_output([sys.executable, "-I", "-S", "-B", "-c", script], text=True)
    assert printed.strip() == "(3, 4)"


def test_manifest_has_the_digest_of_every_file(done):
    folder, manifest = done.version("net"), done.manifest("net")
    files = {p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_file()}
    assert files - {"manifest.json"} == set(manifest["files"])
    assert {"run.py", "portable/model.onnx", "cpu/model.ort", "cpu/profile.json"} <= files
    for name, digest in manifest["files"].items():
        assert hashlib.sha256((folder / name).read_bytes()).hexdigest() == digest
    dropped = hashlib.sha256((done.inbox / "net.onnx").read_bytes()).hexdigest()
    assert manifest["source"]["files"]["net.onnx"] == dropped
    assert str(done.root) not in (folder / "manifest.json").read_text()


def test_the_report_folds_its_skipped_candidates_away(done):
    page = (done.version("net") / "report.html").read_text()
    shown, folded = re.split("</?details>", page)[:2]
    skipped = [name for name, row in done.results("net").items() if row["status"] == "skipped"]
    assert "fused" in skipped and "level-basic</td>" in shown and "<script" not in page
    for name in skipped:
        assert f"{name}</td>" in folded and f";{name}</td>" not in shown


def test_the_published_code_and_graphs_are_those_that_were_proven(done):
    folder, manifest = done.version("net"), done.manifest("net")
    for name, artifact in manifest["artifacts"].items():
        proven = dict(artifact["proven"])
        assert proven.keys() == {"run.py", "onnxd_runtime", *artifact["files"].values()}, name
        modules = {k: v for k, v in manifest["files"].items() if k.startswith("onnxd_runtime/")}
        assert proven.pop("onnxd_runtime") == listing_digest(modules)
        assert proven == {file: file_digest(folder / file) for file in proven}


def test_the_views_record_every_candidate(done):
    results = done.results("net")
    assert {"baseline", "level-disabled", "level-basic", "level-extended", "int8"} <= set(results)
    for row in results.values():
        assert row["reason"]
        if row["status"] in ("passed", "published"):
            assert row["speedup_low"] <= row["speedup"] <= row["speedup_high"]
            assert 0 < row["p50_ms"] <= row["p95_ms"] and row["throughput"] > 0
            assert min(row["load_ms"], row["baseline_first_run_ms"]) > 0
    assert results["baseline"]["status"] in ("passed", "published")
    (best,) = done.rows("SELECT * FROM best WHERE model = 'net' AND provider = 'cpu'")
    assert (best["shape"], best["evidence"], best["accuracy"]) == ("5x32", "real", 1)
    assert Path(best["path"]).is_file() and json.loads(best["operators"]) and best["ort_load_ms"]
    assert list(json.loads(best["placement"])) == ["CPUExecutionProvider"]
    shapes = done.rows("SELECT shape FROM results WHERE model = 'net' AND status = 'published'")
    assert {row["shape"] for row in shapes} == {"5x32", "1x32", "3x32"}
    (job,) = done.rows("SELECT * FROM jobs WHERE model = 'net'")
    assert not datetime.fromisoformat(job["finished_at"]).utcoffset()


def test_int8_that_meets_the_gate_is_kept_with_its_evidence(done):
    row = done.results("net")["int8+recheck"]
    assert row["status"] in ("passed", "published")
    assert row["samples"] == 120 and row["agreement"] == 1 and 0.95 < row["agreement_low"] < 1
    name = "cpu" if row["status"] == "published" else "variants/cpu/int8+recheck"
    samples = confident_samples(MODEL, 20)
    logits = done.load("net", name).run({"features": samples["features"]})["logits"]
    assert (logits.argmax(1) == samples["labels"]).all()


def test_int8_that_changes_answers_is_never_published(done):
    results = done.results("close")
    assert results["int8"]["status"] == "rejected"
    assert "% agree, 99% needed" in " ".join(row["reason"] for row in results.values())
    assert "int8" not in done.manifest("close")["artifacts"]["cpu"]["variant"]


def test_a_provider_that_cannot_run_is_skipped_with_the_doctors_reason(done):
    if done.rows(CUDA + " AND status = 'published'"):
        pytest.skip("this machine has a GPU")
    (row,) = done.rows(CUDA)
    assert (row["status"], row["p50_ms"]) == ("skipped", None)
    assert not (done.version("net") / "cuda").exists()
    doctor = done.command("doctor")
    assert doctor.returncode == 0 and "nvidia-smi" in doctor.stdout
    assert row["reason"] in " ".join(doctor.stdout.split())
    with pytest.raises(RuntimeError, match='No "cuda" artifact'):
        done.load("net", "cuda")


def test_without_its_libraries_tensorrt_says_what_to_install(done):
    (row,) = done.rows("SELECT * FROM results WHERE provider = 'tensorrt' AND model = 'net'")[:1]
    if "TensorRT 10 is not" not in row["reason"]:
        pytest.skip("TensorRT is installed")
    assert row["status"] == "skipped" and "libnvinfer.so.10" in row["reason"]
    assert '"tensorrt" extra' in " ".join(done.command("doctor").stdout.split())
    assert "tensorrt" not in done.manifest("net")["preference"]


def test_the_task_and_each_metric_are_recorded(done):
    assert done.rows("SELECT task FROM jobs") == [{"task": "tensors"}, {"task": "classify"}]
    assert done.manifest("net")["task"]["name"] == "classify"
    query = "SELECT * FROM metrics WHERE model = ? AND variant = ? AND provider = 'cpu'"
    kept, refused = (
        {row["metric"]: row for row in done.rows(query, *names)}
        for names in (("net", "int8+recheck"), ("close", "int8"))
    )
    assert list(kept) == [
        "agreement",
        "class_recall",
        "relative_error",
        "accuracy",
        "recheck_share",
    ]
    row, result = kept["agreement"], done.results("net")["int8+recheck"]
    assert (row["value"], row["low"], row["high"]) == (1, result["agreement_low"], 1)
    assert (row["bound"], row["passed"], row["samples"]) == (0.99, 1, 120)
    assert kept["relative_error"]["value"] == result["error"] > 0
    assert (refused["agreement"]["status"], refused["agreement"]["passed"]) == ("rejected", 0)


def test_status_and_show(done):
    assert "2 succeeded" in done.command("status").stdout
    assert json.loads(done.command("status", "--json").stdout)["counts"]["succeeded"] == 2
    shown = done.command("show", "net").stdout
    assert "published as version 1" in shown and "level-basic" in shown and "\x1b" not in shown
    assert max(map(len, shown.splitlines())) <= 80
    report = json.loads(done.command("show", "1", "--json").stdout)
    assert report["model"] == "close" and report["stages"][0]["stage"] == "export"
    unknown = done.command("show", "nett")
    assert unknown.returncode == 1 and 'Did you mean "net"' in unknown.stderr


def test_new_weights_start_from_the_last_winner_and_are_verified(site):
    site.configure(effort="standard", more="int8 = false\n[providers.cpu]")
    assert site.command("run", "--once", "--example").returncode == 0
    # Slicing leaves out nine tenths of the example's arithmetic.
    assert site.manifest("example")["artifacts"]["cpu"]["variant"] == "sliced"
    model = onnx.load(site.inbox / "example.onnx")
    head = model.graph.initializer[-1]
    head.CopyFrom(onnx.numpy_helper.from_array(-onnx.numpy_helper.to_array(head), head.name))
    onnx.save(model, site.inbox / "example.onnx")
    assert site.run_once().returncode == 0
    rows = site.rows("SELECT variant, status FROM results WHERE version = 2 AND is_opt")
    assert [tuple(row.values()) for row in rows] == [("sliced", "published"), ("search", "skipped")]
    frames = normal(2, 64, 128)
    answer = onnxd.load(site.outbox / "example/2", "cpu").run({"frames": frames})
    assert_close(answer["logits"], run(model, frames=frames)[0])
