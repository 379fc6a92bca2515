"""PyTorch files as people save them. Published ones are compared with the model that was saved."""

import argparse
import collections
import pathlib
import runpy
import shutil
import sys
from unittest import mock

import numpy as np
import pytest

from sites import ROOT, assert_close, normal
from torch_models import build, definition, drop, torch

PLAIN = definition()
DROPOUT = definition(
    "self.layers = nn.Sequential(nn.Linear(16, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), "
    "nn.Linear(8, 4))"
)
TWO = "self.a, self.b = nn.Linear(16, 4), nn.Linear(16, 4)"
TAMPERS = """
import dataclasses, os, torch
from onnxd.messages import wire
def tampered(path, found, write=wire.write):
    {}
    write(path, found)
wire.write = tampered
def build_model(): return torch.nn.Linear(2, 2)
def example_inputs(): return (torch.ones(2, 2),)
"""


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def lightning(state):
    averaged = {key: value + 1 for key, value in state.items()}
    return {
        "state_dict": prefixed("model.", state) | prefixed("model_ema.module.", averaged),
        "optimizer_states": [{"state": {0: {"exp_avg": torch.ones(3)}}}],
        "hyper_parameters": argparse.Namespace(rate=np.float64(0.1), data=pathlib.Path("/data")),
        "counts": collections.defaultdict(list),
        "best": torch.tensor(0.5),
    }


@pytest.fixture(scope="module")
def done(shared_site):
    import safetensors.torch

    site, inbox = shared_site, shared_site.inbox
    site.models = models = {}
    models["prefixes"] = drop(
        inbox / "prefixes.pth",
        PLAIN,
        lambda state: prefixed("module._orig_mod.", {k: v.double() for k, v in state.items()}),
        _use_new_zipfile_serialization=False,
    )
    models["lightning"] = drop(inbox / "lightning.ckpt", PLAIN, lightning)

    models["trained"] = model = drop(inbox / "trained.bin", DROPOUT).train()
    model(torch.randn(32, 16) * 3 + 1)
    safetensors.torch.save_file(model.state_dict(), inbox / "trained.bin")
    torch.export.save(torch.export.export(model, (torch.randn(4, 16),)), inbox / "training.pt2")
    torch.jit.trace(model, torch.randn(4, 16), check_trace=False).save(inbox / "traced-training.pt")
    safetensors.torch.save_file(model.eval().state_dict(), inbox / "trained.bin")

    models["program"] = model = build(PLAIN)
    batch = ({0: torch.export.Dim("rows")},)
    torch.export.save(
        torch.export.export(model, (torch.randn(4, 16),), dynamic_shapes=batch), inbox / "p.pt2"
    )
    (inbox / "p.pt2").rename(inbox / "program.pt")
    models["scripted"] = model = drop(inbox / "scripted.pt", PLAIN)
    torch.jit.trace(model, torch.randn(2, 16)).save(inbox / "scripted.pt")
    models["whole"] = model = drop(inbox / "whole.pt", PLAIN)
    with mock.patch.object(sys.modules["__main__"], "Net", type(model), create=True):
        torch.save(model, inbox / "whole.pt")
        torch.save(model, inbox / "classless.pt")

    models["one-row"] = drop(
        inbox / "one-row.pt",
        definition(
            "self.encoder = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)",
            "return self.encoder(x).mean(dim=1)",
            "(torch.randn(1, 6, 16),)",
        ),
    )
    nested = (
        "return {'scores': self.a(x) * scale, 'loss': None, 'more': (self.b(x), "
        "x.relu().topk(12)[1])}"
    )
    example = "{'x': torch.randn(2, 16), 'scale': 2.0}"
    models["nested"] = drop(inbox / "nested.pt", definition(TWO, nested, example, "x, scale"))
    kept = "kept = x[x > -9]\nreturn self.a(x) if len(kept) > 0 else self.b(x)"
    drop(inbox / "counted.pt", definition(TWO, kept))
    box = "import dataclasses\nBox = dataclasses.make_dataclass('Box', ['rows'])\n"
    boxed = definition(forward="return self.layers(x.rows)", example="(Box(torch.randn(2, 16)),)")
    models["boxed"] = drop(inbox / "boxed.pt", box + boxed)
    drop(inbox / "branch.pt", definition(TWO, "return self.a(x) if x.mean() > -9 else self.b(x)"))
    drop(
        inbox / "by-size.pt", definition(TWO, "return self.a(x) if x.shape[0] < 50 else self.b(x)")
    )
    drop(inbox / "mismatch.pt", PLAIN, lambda s: {"extra.weight": s.pop("layers.2.bias"), **s})
    drop(inbox / "broken.pt", PLAIN)
    (inbox / "broken.py").write_text("import torch\n\nraise KeyError('oops')")

    for name, line in {
        "liar": "found = dataclasses.replace(found, bundle=dataclasses.replace("
        "found.bundle, libraries=('/etc/passwd',)))",
        "sparse": "os.mkdir(c := 'work/version/portable/cache'); "
        "open(c + '/x', 'w').truncate(10**12)",
    }.items():
        (inbox / f"{name}.py").write_text(TAMPERS.format(line))
        torch.save(torch.nn.Linear(2, 2).state_dict(), inbox / f"{name}.pt")

    shutil.copy(ROOT / "examples/train_digits.py", inbox)
    site.run_once()
    return site


@pytest.mark.parametrize(
    "name", ["prefixes", "lightning", "trained", "program", "scripted", "whole"]
)
def test_it_gives_the_saved_models_answers_at_any_batch(done, name):
    for rows in (1, 7):
        expected = done.models[name](torch.from_numpy(normal(rows, 16))).detach()
        assert_close(done.answer(name, x=normal(rows, 16))["output"], expected)
    assert done.manifest(name)["inputs"] == [
        {"name": "x", "type": "float32", "shape": ["batch", 16]}
    ]


def test_tensors_inside_a_dataclass_are_real_inputs(done):
    expected = done.models["boxed"].layers(torch.from_numpy(normal(3, 16))).detach()
    assert_close(done.answer("boxed", x_rows=normal(3, 16))["output"], expected)


def test_averaged_weights_beside_the_model_are_mentioned(done):
    assert 'weights = "model_ema"' in done.notes("lightning")


def test_an_example_of_one_row_gives_a_dynamic_batch_and_sequence(done):
    tokens = normal(5, 11, 16)
    expected = done.models["one-row"](torch.from_numpy(tokens)).detach()
    assert_close(done.answer("one-row", x=tokens)["output"], expected)
    assert (
        str(done.root).encode()
        not in (done.version("one-row") / "portable/model.onnx").read_bytes()
    )


def test_nested_outputs_are_named_in_order_and_tied_indices_pass(done):
    answer = done.answer("nested", x=normal(3, 16))
    assert list(answer) == ["scores", "more_0", "more_1"]
    expected = done.models["nested"](torch.from_numpy(normal(3, 16)), 2.0)
    assert_close(answer["scores"], expected["scores"].detach())


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("training", ["training mode", "eval()"]),
        ("traced-training", ["training mode", "eval()"]),
        ("classless", ["class Net", "classless.py"]),
        ("branch", ["branch on tensor values", "branch.py, line 8"]),
        ("counted", ["branch on tensor values"]),
        ("by-size", ["(1) torch.export", "(2) tracing", "at shape 50x16"]),
        ("mismatch", ["missing: layers.2.bias", "unexpected: extra.weight"]),
        ("broken", ["broken.py, line 3", "oops"]),
        ("liar", ["library that is not in the drop"]),
        ("sparse", ["limits.version_gb"]),
    ],
)
def test_it_fails_with_the_cause(done, name, words):
    assert all(word in done.failure(name) for word in words), done.failure(name)


def test_the_example_script_trains_a_model_that_reads_digits(done):
    images, labels = runpy.run_path(str(ROOT / "examples/train_digits.py"))["draw"](200)
    logits = done.answer("train_digits", image=images.numpy())["logits"]
    assert (logits.argmax(1) == labels.numpy()).mean() > 0.9
