"""Versions under "flag" and "hold": regressions, rollback, staleness, and what follows `latest`."""

import importlib.util
import json
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import pytest
from google.protobuf import text_format
from prometheus_client.parser import text_string_to_metric_families

from models import confident_samples, perceptron, run, slowed
from sites import assert_close, normal, wait_for

OUTLETS = """
[providers.cpu]
[triton]
repository = "triton"
[hook]
command = ["sh", "-c", "cat >> events; ! tail -1 events | grep -q unlucky"]
[metrics]
file = "metrics/onnxd.prom"
"""
GOOD = perceptron()


@pytest.fixture(scope="module")
def done(shared_site):
    site = shared_site
    site.configure(more=OUTLETS)
    same = onnx.ModelProto.FromString(GOOD.SerializeToString())
    same.doc_string = "saved again"
    runs = {
        # Where a version must not be slower, it is much faster, so that no timing is close.
        "net": [slowed(GOOD, 4000), slowed(same, 400), perceptron(seed=5)],
        "held": [slowed(GOOD, 2000), slowed(GOOD, 40_000), slowed(same, 40_000), same],
        "other": [GOOD, perceptron(width=8)],
        "sunk": [GOOD, perceptron(seed=5), perceptron(seed=5, opset=19)],
    }
    for name, models in runs.items():
        (folder := site.root / name).mkdir()
        for epoch, model in enumerate(models, 1):
            onnx.save(model, folder / f"epoch-{epoch}.onnx")
        policy = "hold" if name == "held" else "flag"
        (folder / "onnxd.toml").write_text(f'on_regression = "{policy}"')
        if name in ("net", "sunk"):
            np.savez(folder / "samples.npz", **confident_samples(GOOD, 150))
        site.command("submit", name)  # Unlike the inbox's checkpoints, these are built in order.
    (site.inbox / "unlucky.onnx").write_text("no model")
    site.run_once()
    return site


@pytest.fixture
def copied(done, tmp_path):
    return done.copy(tmp_path / "site")


def changes(site, model):
    return {
        row["version"]: row for row in site.rows("SELECT * FROM changes WHERE model = ?", model)
    }


def latest(site, model):
    """The version that the link, the views and Triton all name."""
    (row,) = site.rows("SELECT version FROM best WHERE model = ?", model)
    assert site.rows("SELECT version FROM jobs WHERE is_latest AND model = ?", model) == [row]
    names = sorted(path.name for path in (site.root / "triton" / model).iterdir())
    assert names == [site.version(model).resolve().name, "config.pbtxt"]
    assert int(names[0]) == row["version"]
    return row["version"]


def test_a_loss_of_accuracy_is_flagged_everywhere_and_an_equal_version_is_not(done):
    found = changes(done, "net")
    assert (found[2]["regression"], found[2]["agreement"]) == (None, 1)
    assert found[3]["previous_accuracy"] == 1 and found[3]["accuracy"] < 0.6
    loss = found[3]["regression"]
    assert "against 100.0% in version 2" in loss and latest(done, "net") == 3
    status = " ".join(done.command("status").stdout.split())
    assert (
        f"net, version 3 (epoch-3.onnx): cpu: {loss}. It is latest; `onnxd rollback net`" in status
    )
    for page in (done.outbox / "net/3/report.html", done.outbox / "index.html"):
        assert loss in page.read_text()
    assert "Regression" not in (done.outbox / "net/2/report.html").read_text()


def test_a_slower_version_is_held_and_so_is_the_next_like_it(done):
    found = changes(done, "held")
    assert [row["previous_version"] for row in found.values()] == [1, 1, 1]
    assert all("the speed of version 1" in found[number]["regression"] for number in (2, 3))
    assert latest(done, "held") == 4 and (done.outbox / "held/3/cpu/model.onnx").exists()


def test_a_second_bad_checkpoint_does_not_clear_the_alarm_or_push_out_the_last_good_one(done):
    assert "already lost accuracy" in changes(done, "sunk")[3]["regression"]
    listed = done.command("prune", "--versions", "1", "--dry-run").stdout
    assert "outbox/sunk/2" in listed and "outbox/sunk/1" not in listed


def test_other_inputs_are_not_compared(done):
    row = changes(done, "other")[2]
    assert "not compared" in row["summary"] and row["regression"] is row["speed"] is None


def test_the_hook_hears_of_each_job_once_and_its_failure_fails_nothing(done):
    heard = done.events()
    assert sorted(event["job_id"] for event in heard) == list(range(1, 14))
    held = [event for event in heard if event["model"] == "held"]
    assert [(e["is_latest"], bool(e["regression"])) for e in held] == [
        (True, False),
        *[(False, True)] * 2,
        (True, False),
    ]
    assert held[0]["event"] == "published" and held[0]["results"][0]["provider"] == "cpu"
    assert heard[-1]["event"] == "failed" and "not a model" in heard[-1]["failure"]["message"]
    (row,) = done.rows("SELECT * FROM failures WHERE stage = 'hook'")
    assert row["model"] == "unlucky" and "exited with status 1" in row["message"]
    assert (
        "not a model" in json.loads(done.command("status", "--json").stdout)["jobs"][-1]["failure"]
    )


def test_the_metrics_parse(done):
    families = text_string_to_metric_families((done.root / "metrics/onnxd.prom").read_text())
    found = {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}
    assert (found["onnxd_jobs", "succeeded"], found["onnxd_jobs", "failed"]) == (12, 1)
    assert (found["onnxd_regression", "net"], found["onnxd_regression", "other"]) == (1, 0)
    (best,) = done.rows("SELECT p50_ms FROM best WHERE model = 'held'")
    assert found["onnxd_latency_seconds", "held", "cpu"] == pytest.approx(best["p50_ms"] / 1000)


def test_the_triton_configuration_parses_with_tritons_own_schema(done, tmp_path):
    # Not installed, since its pins would hold back onnx's dependencies.
    download = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", tmp_path]
    subprocess.run([*download, "tritonclient==2.75.0"], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        path = wheel.extract("tritonclient/grpc/model_config_pb2.py", tmp_path)
    spec = importlib.util.spec_from_file_location("model_config_pb2", path)
    spec.loader.exec_module(schema := importlib.util.module_from_spec(spec))
    folder = done.root / "triton/held"
    config = text_format.Parse((folder / "config.pbtxt").read_text(), schema.ModelConfig())
    assert (config.name, config.backend) == ("held", "onnxruntime")
    ports = [(p.name, p.data_type, list(p.dims)) for p in (*config.input, *config.output)]
    assert ports == [
        ("features", schema.TYPE_FP32, [-1, 32]),
        ("logits", schema.TYPE_FP32, [-1, 4]),
    ]
    (version,) = config.version_policy.specific.versions
    served = onnx.load(folder / str(version) / config.default_model_filename / "model.onnx")
    assert_close(run(served, features=normal(2, 32))[0], run(GOOD, features=normal(2, 32))[0])


def test_rollback_moves_latest_and_all_that_follows_it(copied):
    assert "latest is now version 2" in copied.command("rollback", "net").stdout
    assert latest(copied, "net") == 2
    alarms = json.loads(copied.command("status", "--json").stdout)["regressions"]
    assert [row["model"] for row in alarms if row["model"] != "other"] == ["sunk"]
    assert [copied.events()[-1][key] for key in ("event", "version")] == ["rollback", 2]
    assert 'href="./net/2/report.html">net<' in (copied.outbox / "index.html").read_text()
    assert copied.command("rollback", "held").returncode == 0 and latest(copied, "held") == 1
    assert copied.command("rollback", "held/3").returncode == 0 and latest(copied, "held") == 3
    refused = copied.command("rollback", "other", "9")
    assert (
        refused.returncode == 1
        and "no version 9" in refused.stderr
        and latest(copied, "other") == 2
    )


def test_an_upgrade_makes_latest_stale_and_retry_builds_it_again(copied, tmp_path, monkeypatch):
    assert json.loads(copied.command("status", "--json").stdout)["stale"] == []
    # As far as anything can tell, a newer runtime is installed.
    (tmp_path / "onnxruntime-99.0.dist-info").mkdir()
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\nif '--serve' in sys.orig_argv:\n"
        "    import onnxd, onnxruntime; onnxruntime.__version__ = '99.0'"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    before = copied.manifest("net")["source"]
    status = " ".join(copied.command("status").stdout.split())
    assert "Stale: net, version" in status and "is now 99.0" in status
    with copied.daemon():
        assert "to build net" in copied.command("retry", "--stale", "net").stdout
        wait_for(lambda: copied.events()[-1]["job_id"] == 14)
    assert latest(copied, "net") == 4 and copied.manifest("net")["source"] == before
    stale = json.loads(copied.command("status", "--json").stdout)["stale"]
    assert [row["model"] for row in stale] == ["held", "other", "sunk"]
