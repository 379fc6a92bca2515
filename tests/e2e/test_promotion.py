"""Under the default settings, a worse checkpoint does not become `latest`."""

import csv
import json

import numpy as np
import onnx
import pytest

from models import parse, perceptron, run, slowed, word_counter, word_tokenizer
from sites import normal

OUTLETS = '[triton]\nrepository = "triton"\n[hook]\ncommand = ["sh", "-c", "cat >> events"]'
FEATURES = normal(300, 32, seed=3)


def blurred(noise, seed=0):
    """The model that made the labels, with noise in its last layer."""
    model = perceptron()
    weights = onnx.numpy_helper.to_array(model.graph.initializer[-1])
    noisy = weights + noise * weights.std() * normal(*weights.shape, seed=20 + seed)
    model.graph.initializer[-1].raw_data = noisy.astype(np.float32).tobytes()
    return model


def softmax(weights):
    text = "(float[n, 32] features) => (float[n, 3] y) { z = MatMul(features, w)  y = Softmax(z) }"
    return parse(text, w=weights)


@pytest.fixture(scope="module")
def done(shared_site):
    site = shared_site
    site.configure(more=f"int8 = false\n{OUTLETS}")
    weights = normal(32, 3)
    labelled = {
        "worse": [blurred(0.2), blurred(3)],
        "spoilt": [blurred(3), blurred(0), blurred(0.7)],
        "slower": [blurred(3), slowed(blurred(0), 40_000)],
    }
    unlabelled = {
        "collapsed": [softmax(weights), softmax(weights * 0)],
        "changed": [softmax(weights), softmax(-weights)],
    }
    for name, models in (labelled | unlabelled).items():
        for epoch, model in enumerate(models, 1):
            site.put(f"{name}/epoch-{epoch}.onnx", model)
        samples = {"features": FEATURES}
        if name in labelled:
            samples["labels"] = run(perceptron(), features=FEATURES)[0].argmax(1)
        site.put(f"{name}/samples.npz", samples)
    for step in (1, 2):
        site.put(f"mute/step-{step}/model.onnx", word_counter(step))
    site.put("mute/step-1/tokenizer.json", word_tokenizer())
    site.put("mute/onnxd.toml", 'task = "classify"')
    outcome = site.run_once()
    assert outcome.returncode == 0, outcome.stderr
    site.status = " ".join(site.command("status").stdout.split())
    return site


def manifest(site, model, version):
    return json.loads((site.outbox / model / str(version) / "manifest.json").read_text())


@pytest.mark.parametrize(
    ("model", "first", "reason"),
    [
        ("worse", "epoch-1.onnx", "in version 1, on 240 samples"),
        ("collapsed", "epoch-1.onnx", "it gives one answer to everything"),
        ("mute", "step-1/model.onnx", "it has no predict()"),
    ],
)
def test_a_worse_version_is_held_and_status_says_why(done, model, first, reason):
    held = manifest(done, model, 2)
    assert done.served(model) == first and held["held"]
    loss = held["changes"][0]["regression"]
    assert reason in loss
    assert f"{loss}. It is not latest; `onnxd rollback {model} 2` serves it anyway" in done.status


def test_one_answer_to_everything_is_no_evidence(done):
    assert [manifest(done, "collapsed", number)["evidence"] for number in (1, 2)] == [
        "real",
        "none",
    ]


def test_a_slower_and_more_accurate_version_is_flagged_and_served(done):
    (change,) = done.manifest("slower")["changes"]
    assert done.served("slower") == "epoch-2.onnx" and change["is_slower"]


def test_a_spoilt_last_checkpoint_that_is_built_first_ends_up_behind_the_better_one(done):
    heard = [event for event in done.events() if event["model"] == "spoilt"]
    assert [(event["source"], event["is_latest"]) for event in heard] == [
        (f"spoilt/epoch-{epoch}.onnx", True) for epoch in (1, 3, 2)
    ]
    assert done.served("spoilt") == "epoch-2.onnx" and (done.root / "triton/spoilt/3").is_dir()
    assert "Regression: spoilt, version 2 (epoch-3.onnx): cpu: accuracy" in done.status


def test_without_labels_the_summary_counts_the_changed_answers(done):
    (change,) = done.manifest("changed")["changes"]
    count = change["samples"]
    assert count >= 100 and f"{count} of {count} answers changed (100.0%)" in change["summary"]
    assert done.served("changed") == "epoch-2.onnx"


def test_a_version_has_one_accuracy_wherever_it_is_shown(done):
    def figures(row):
        return float(row["accuracy"]), int(row["samples"])

    first, second = (
        figures(next(row for row in manifest(done, "worse", n)["results"] if row["accuracy"]))
        for n in (1, 2)
    )
    assert 0 < second[0] < first[0] < 1 and first[1] == second[1] == 240
    (change,) = done.rows("SELECT * FROM changes WHERE model = 'worse'")
    assert figures(change) == second and change["previous_accuracy"] == first[0]
    assert figures(*done.rows("SELECT * FROM best WHERE model = 'worse'")) == first
    assert all(f"accuracy {accuracy:.1%} of 240" in done.status for accuracy, _ in (first, second))
    assert f"{second[0]:.1%}" in (done.outbox / "worse/2/report.html").read_text()
    done.command("compare", "worse/1", "worse/2", "--output-csv", "out.csv")
    with (done.root / "out.csv").open(newline="") as file:
        compared = {(row["version"], figures(row)) for row in csv.DictReader(file)}
    assert compared == {("1", first), ("2", second)}


def test_rollback_accepts_a_held_version(done, tmp_path):
    site = done.copy(tmp_path / "site")
    assert "itself a regression" in site.command("rollback", "worse", "2").stdout
    assert site.served("worse") == "epoch-2.onnx" and (site.root / "triton/worse/2").is_dir()
    assert "Regression: worse" not in site.command("status").stdout


def test_a_runs_samples_are_stored_once(done):
    copies = list(done.state.glob("jobs/*/snapshot/*/samples.npz"))
    assert len(copies) == 11 and len({path.stat().st_ino for path in copies}) == 2


def test_triton_gets_the_portable_model_until_it_is_known_to_load_a_newer_one(done, tmp_path):
    assert "# The portable artifact" in (done.root / "triton/changed/config.pbtxt").read_text()
    site = done.copy(tmp_path / "site")
    version = site.manifest("changed")["provider_versions"]["cpu"]["onnxruntime"]
    site.configure(more=f'[triton]\nrepository = "triton"\nonnxruntime = "{version}"')
    site.run_once()
    assert "# The cpu artifact" in (site.root / "triton/changed/config.pbtxt").read_text()
