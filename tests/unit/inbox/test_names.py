"""A file with a nearly right name is used, or else named."""

import pytest

from onnxd.inbox import unused
from onnxd.inbox.group import find_drops
from onnxd.inbox.listing import list_inbox
from onnxd.messages import Drop, public


def drop_with(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    (group,) = find_drops(list_inbox(folder, (), (), 100))
    return group


@pytest.mark.parametrize(
    ("model", "file", "part", "path"),
    [
        ("net.onnx", "net.csv", "samples", "net.csv"),
        ("net.onnx", "Net.NPZ", "samples", "Net.NPZ"),
        ("net.onnx", "NET.Samples/a.png", "samples", "NET.Samples"),
        ("net.onnx", "net.TOML", "options", "net.TOML"),
        ("m/model.onnx", "m/model.jsonl", "samples", "m/model.jsonl"),
        ("m/model.onnx", "m/samples.txt", "samples", "m/samples.txt"),
        ("m/model.onnx", "m/SAMPLES/a.png", "samples", "m/SAMPLES"),
        ("m/epoch-1.onnx", "m/Onnxd.toml", "options", "m/Onnxd.toml"),
    ],
)
def test_it_is_used(tmp_path, model, file, part, path):
    group = drop_with(tmp_path, model, file)
    assert getattr(group.drop, part) == path and file in group.files and not group.drop.unused


@pytest.mark.parametrize(
    "files",
    [
        *(f"net.onnx {name}" for name in ("net.txt", "net.xls", "net_samples.npz", "net.yaml")),
        *(f"net.onnx {name}" for name in ("samples.csv", "onnxd.toml", "net.toml.txt")),
        *(f"m/model.onnx m/{name}" for name in ("sample.csv", "sampels.npz", "samples.feather")),
        *(f"m/model.onnx m/{name}" for name in ("onnxd.yaml", "options.toml", "samples.zip")),
        "m/model.onnx m.npz",
        "m/model.onnx m/samples.npz m/samples.csv",
        "m/step-1/model.onnx m/step-1/samples.npz",
    ],
)
def test_it_is_named_as_unused(tmp_path, files):
    assert drop_with(tmp_path, *files.split()).drop.unused == (files.split()[-1],)


def test_a_trainers_other_files_are_not_named(tmp_path):
    names = ("epoch-1.onnx", "metrics.csv", "README.md", "pyproject.toml", "sampler.py", "a.log")
    assert drop_with(tmp_path, "other.npz", *(f"m/{name}" for name in names)).drop.unused == ()


@pytest.mark.parametrize(
    ("name", "is_shown"),
    [("samples.xlsx", True), ("onnxd.toml.txt", True), ("jane.npz", False), ("m.jane.csv", False)],
)
def test_a_note_shows_only_a_usual_name(name, is_shown):
    note = unused.note(Drop("m", "m/model.onnx", "file"), f"m/{name}")
    assert name in note and (name in public(note)) == is_shown
