"""`onnxd compare`, against figures worked out here."""

import csv
import subprocess

import numpy as np
import onnx
import pytest
from PIL import Image

from models import confident_samples, parse, perceptron, run, save_with_data
from onnxd.executors.machine_lock import machine_lock
from sites import normal

MODEL, RIVAL = perceptron(), perceptron(seed=3)
SAMPLES = confident_samples(MODEL, 70)
SAMPLES["labels"][:7] = (SAMPLES["labels"][:7] + 1) % 4


def with_batch(model, size, name="features"):
    fixed = onnx.ModelProto.FromString(model.SerializeToString())
    for port in (*fixed.graph.input, *fixed.graph.output):
        port.type.tensor_type.shape.dim[0].dim_value = size
    fixed.graph.input[0].name = fixed.graph.node[0].input[0] = name
    return fixed


def answers(model, count=70):
    return run(model, features=SAMPLES["features"][:count])[0].argmax(1)


@pytest.fixture(scope="module")
def done(shared_site):
    site = shared_site
    onnx.save(MODEL, site.inbox / "=net.onnx")
    np.savez(site.inbox / "=net.npz", **SAMPLES)
    np.savez(site.root / "data.npz", **SAMPLES)
    assert site.run_once().returncode == 0
    (site.root / "files/old_runs").mkdir(parents=True)
    save_with_data(MODEL, site.root / "files/a.onnx", "weights/a.bin")
    onnx.save(with_batch(MODEL, 8, "x"), site.root / "files/eight.onnx")
    onnx.save(with_batch(RIVAL, 1), site.root / "files/rival.onnx")
    onnx.save(MODEL, site.root / "files/old_runs/earlier.onnx")
    return site


def compare(site, *words):
    outcome = site.command("compare", *words, "--output-csv", "out.csv")
    with (site.root / "out.csv").open(newline="") as file:
        return outcome, list(csv.DictReader(file))


def test_fixed_batches_and_a_short_last_one_give_the_true_figures(done):
    outcome, rows = compare(
        done, "files", "--data", "data.npz", "--batch-size", "20", "--threads", "1"
    )
    assert outcome.returncode == 0 and max(map(len, outcome.stdout.splitlines())) <= 80
    assert [row["model"] for row in rows] == [
        "files/a.onnx",
        "files/eight.onnx",
        "files/rival.onnx",
    ]
    rival = answers(RIVAL)
    expected = [
        (0.9, 1),
        (0.9, 1),
        ((rival == SAMPLES["labels"]).mean(), (rival == answers(MODEL)).mean()),
    ]
    assert [(float(r["accuracy"]), float(r["agreement"])) for r in rows] == expected
    assert all((row["samples"], row["batch_size"]) == ("70", "20") for row in rows)
    parts = (done.root / "files/a.onnx", done.root / "files/weights/a.bin")
    assert int(rows[0]["size_bytes"]) == sum(path.stat().st_size for path in parts)


def test_a_logit_and_a_probability_each_keep_their_threshold(done):
    (folder := done.root / "lone").mkdir()
    heads = {"logit": "Identity(z)", "probability": "Sigmoid(z)", "shifted": "Add(small, half)"}
    weights = {"w": normal(4, 1), "slope": np.float32(0.4), "half": np.float32(0.5)}
    for name, head in heads.items():
        nodes = f"z = MatMul(x, w)  small = Mul(z, slope)  y = {head}"
        graph = parse(f"(float[n, 4] x) => (float[n, 1] y) {{ {nodes} }}", **weights)
        onnx.save(graph, (done.root if name == "shifted" else folder) / f"{name}.onnx")
    x = normal(80, 4, seed=1)
    np.savez(done.root / "lone.npz", x=x, labels=(x @ normal(4, 1) > 0).ravel().astype(int))
    _, rows = compare(done, "lone", "--data", "lone.npz")
    rows += compare(done, "./shifted.onnx", "--data", "lone.npz")[1]
    assert [float(row["accuracy"]) for row in rows] == [1, 1, 1]


def test_the_whole_outbox_on_its_own_samples_with_an_estimate(done):
    outcome, rows = compare(done, "--limit", "10", "--use-cpu", "--latency-multiplier", "1e6")
    assert [(row["model"], row["variant"]) for row in rows] == [
        ("'=net", "portable"),
        ("'=net", "baseline"),
    ]
    assert all(
        float(row["accuracy"]) == 0.3 and row["latency_is_estimate"] == "True" for row in rows
    )
    assert "est. ms" in outcome.stdout and "an estimate" in outcome.stdout
    assert all(float(row["latency_ms"]) > 1000 for row in rows)


def test_a_model_that_does_not_suit_the_data_is_named_and_the_rest_go_on(done):
    onnx.save(perceptron(width=8), done.root / "narrow.onnx")
    (done.root / "broken.onnx").write_text("no model")
    pixels = parse(
        """(uint8[n, 32] features) => (float[n, 4] logits) {
        floats = Cast<to = 1>(features)  logits = MatMul(floats, w) }""",
        w=normal(32, 4),
    )
    onnx.save(pixels, done.root / "pixels.onnx")
    words = [
        "narrow.onnx",
        "broken.onnx",
        "files",
        "pixels.onnx",
        "--include-old-folders",
        "--data",
        "data.npz",
    ]
    outcome, rows = compare(done, *words)
    problems = {row["model"]: row["problem"] for row in rows}
    assert outcome.returncode == 1 and problems["files/old_runs/earlier.onnx"] == ""
    assert (
        "but the model takes" in problems["narrow.onnx"]
        and "not a model" in problems["broken.onnx"]
    )
    assert "do not fit the model's uint8" in problems["pixels.onnx"]
    unknown = done.command("compare", "=nett")
    assert unknown.returncode == 2 and 'Did you mean "=net"' in unknown.stderr


def test_images_behind_links_with_a_limit_reach_every_class(done):
    text = """(float[n, 3, 4, 4] x) => (float[n, 3] logits) {
        pooled = GlobalAveragePool(x)  logits = Flatten(pooled) }"""
    (done.root / "colours").mkdir()
    onnx.save(parse(text), done.root / "colours/model.onnx")
    (done.root / "colours/onnxd.toml").write_text("[preprocess]\nresize = 4")
    (done.root / "photos/.thumbnails").mkdir(parents=True)
    (done.root / "photos/.thumbnails/0.png").write_text("no image")
    # The model names the strongest channel, so it is wrong about the last class.
    for label, colour in enumerate(("red", "green", "red")):
        (store := done.root / "store" / str(label)).mkdir(parents=True)
        for number in range(4):
            Image.new("RGB", (8, 8), colour).save(store / f"{number}.png")
        (done.root / "photos" / str(label)).symlink_to(store)
    _, (row,) = compare(done, "colours", "--data", "photos", "--limit", "6")
    assert (row["samples"], float(row["accuracy"])) == ("6", 4 / 6)


def test_it_waits_while_a_job_has_the_machine(done):
    with machine_lock(done.state / "turns", alone=False):  # As an export does.
        process = done.start(
            "compare", "files/a.onnx", stdout=subprocess.PIPE, stderr=subprocess.PIPE
        )
        assert "waiting for a job" in process.stderr.readline()
        assert process.poll() is None
    assert "Made-up inputs" in process.communicate()[0] and process.returncode == 0
