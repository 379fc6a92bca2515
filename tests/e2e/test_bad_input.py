"""Each bad drop fails alone, with its cause and a next step."""

import pickle

import numpy as np
import onnx
import pytest
import safetensors.numpy
from PIL import Image

from models import parse, perceptron, save_with_data, word_counter
from sites import normal

BYTES = perceptron().SerializeToString()
FILES = {
    "empty.onnx": (b"", "is empty"),
    "cut.onnx": (BYTES[:5000], "truncated"),
    "letter.onnx": (b"Dear reader, this is no model.", "not a model"),
    "page.pt": (b"<!DOCTYPE html><html>", "web page"),
    "keras.h5": (b"\x89HDF\r\n\x1a\n", "tf2onnx"),
    "saved.pb": (b"\x08\x01\x12\x09\x0a\x07\x22\x05serve", "TensorFlow|tf2onnx"),
    "plan.engine": (b"ftrt" + bytes(99), "TensorRT engine|.onnx file"),
    "halved.safetensors": (safetensors.numpy.save({"w": normal(99)})[:200], "truncated"),
    "forest.joblib": (pickle.dumps([1]), "can run code"),
    "pointer.onnx": (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS|`git lfs pull`"),
}
OPTIONS = {
    "misspelled": ('efort = "quick"', 'misspelled.toml|"efort"|"effort"'),
    "syntax": ("effort = quick", "syntax.toml|line 1"),
    "range": ("[shapes]\nfeatures = {min = [4, 32], opt = [2, 32]}", "min <= opt <= max"),
    "input": ("[shapes]\nfeature = [1, 32]", '"feature"|features'),
    "width": ("[shapes]\nfeatures = [1, 31]", "[1, 31]|32"),
    "huge": ("[shapes]\nfeatures = [100000000, 32]", "limit"),
    "admin": ('[security]\ncode = "trust"', '"security"'),
    "old": ("opset = 1", "cannot be converted to 1|Leave `opset` out"),
    "provider": ('providers = ["gpu"]', '"gpu"|choose from cpu'),
}
SAMPLES = {
    "narrow": ({"features": normal(9, 31)}, "[9, 31]|32"),
    "keys": (
        {"a": normal(9, 32), "b": normal(9, 32)},
        "lacks features|features: float32 [rows, 32]",
    ),
    "holes": ({"features": np.where(np.arange(32) == 21, np.nan, normal(60, 32))}, "NaN"),
    "objects": ({"features": np.array([{}])}, "plain arrays"),
}
OTHERS = {
    "script": "security.code",
    "nan": "NaN",
    "short-data": "short.data is truncated",
    "escape": "outside its own folder",
    "linked": "cp -rL",
    "no-tokenizer": "no tokenizer",
    "unprepared": "resize = [8, 8]",
    "cropped": "[224, 224]|[8, 8]|`crop`",
}
EXPECTED = OTHERS | {
    name.partition(".")[0]: words for name, (_, words) in (FILES | OPTIONS | SAMPLES).items()
}


@pytest.fixture(scope="module")
def done(shared_site):
    site, inbox = shared_site, shared_site.inbox
    site.configure(code="refuse")
    for name, (content, _) in FILES.items():
        (inbox / name).write_bytes(content)
    for name in [*OPTIONS, *SAMPLES, "good"]:
        (inbox / f"{name}.onnx").write_bytes(BYTES)
    for name, (text, _) in OPTIONS.items():
        (inbox / f"{name}.toml").write_text(text)
    for name, (arrays, _) in SAMPLES.items():
        np.savez(inbox / f"{name}.npz", **arrays)
    (inbox / "good.toml").write_bytes(b'\xef\xbb\xbfeffort = "quick"\r\n\r\nproviders = "cpu"\r\n')
    onnx.save(word_counter(), inbox / "no-tokenizer.onnx")
    (inbox / "no-tokenizer.samples").mkdir()
    (inbox / "no-tokenizer.samples/a.txt").write_text("some words")

    for name in ("unprepared", "cropped"):
        model = parse("(float[n, 3, 8, 8] x) => (float[n, 192] y) { y = Flatten(x) }")
        onnx.save(model, inbox / f"{name}.onnx")
        (inbox / f"{name}.samples").mkdir()
        Image.new("RGB", (9, 9)).save(inbox / f"{name}.samples/a.png")
    (inbox / "cropped.toml").write_text("[preprocess]\nresize = 256\ncrop = 224")

    trap = f"open({str(site.root / 'ran')!r}, 'w')\n"
    (inbox / "script.py").write_text(trap + "def train_and_export(a, b): ...")
    nan = parse("(float[n, 2] x) => (float[n, 2] y) { y = Mul(x, w) }", w=np.float32([1, np.nan]))
    onnx.save(nan, inbox / "nan.onnx")
    save_with_data(perceptron(), inbox / "short-data.onnx", "short.data").write_bytes(b"1234")
    save_with_data(perceptron(), site.root / "escape.onnx", "secret")
    escape = onnx.load(site.root / "escape.onnx", load_external_data=False)
    for tensor in escape.graph.initializer:
        tensor.external_data[0].value = "../../../../secret"
    (inbox / "escape.onnx").write_bytes(escape.SerializeToString())
    (inbox / "linked").mkdir()
    (inbox / "linked/config.json").write_text('{"model_type": "bert"}')
    (inbox / "linked/model.safetensors").symlink_to("../../blobs/0123")
    site.before = {p: p.read_bytes() for p in inbox.rglob("*") if p.is_file()}
    site.outcome = site.run_once()
    return site


@pytest.mark.parametrize("model", EXPECTED)
def test_the_failure_names_the_cause(done, model):
    message = done.failure(model)
    assert all(words in message for words in EXPECTED[model].split("|")), message


def test_the_good_drop_is_published_and_nothing_is_touched_or_run(done):
    assert done.outcome.returncode == 1
    assert [model for model, state in done.jobs() if state != "failed"] == ["good"]
    assert done.before == {p: p.read_bytes() for p in done.inbox.rglob("*") if p.is_file()}
    assert not (done.root / "ran").exists()


def test_wrong_options_are_refused_before_any_stage(done):
    stages = "SELECT count(*) AS count FROM stage JOIN job ON job.id = job_id WHERE model = ?"
    assert [done.rows(stages, model)[0]["count"] > 0 for model in ("range", "good")] == [
        False,
        True,
    ]
