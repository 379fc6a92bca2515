"""Two checkpoints of one architecture, exported in turn. The second may reuse the first's graph."""

import types
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from onnxd.messages import TEMPLATE, Drop
from sites import assert_close, normal
from torch_models import build, definition, torch

REUSED = "earlier checkpoint"
HEAD = "self.head = nn.Linear(16, 4)"
# It depends on the checkpoint's seed, and only very large inputs reach it.
LIMIT = "1000 + 1000 * torch.rand(())"
CLAMPED = "return self.head(x.clamp(max=self.limit))"
CONSTANTS = {
    "number": (f"self.limit = float({LIMIT})", CLAMPED),
    "tensor attribute": (f"self.limit = {LIMIT}", CLAMPED),
    "non-persistent buffer": (f"self.register_buffer('limit', {LIMIT}, False)", CLAMPED),
    "class attribute": (f"type(self).limit = float({LIMIT})", CLAMPED),
    "tensor made in forward": (
        f"self.limit = float({LIMIT})",
        "return self.head(x.minimum(torch.tensor([self.limit] * 16)))",
    ),
    "number in torch.cond": (
        f"self.limit = float({LIMIT})",
        "return self.head(torch.cond(x.sum() > 0, lambda x: x.clamp(max=self.limit), "
        "lambda x: -x, (x,)))",
    ),
}


@pytest.fixture
def export(job_folder):
    from onnxd.worker.export.torch.example import Example
    from onnxd.worker.export.torch.torch_source import TorchSource

    Path(TEMPLATE).parent.mkdir()
    request = types.SimpleNamespace(drop=Drop("net", "net.pt", "file"), opset=None, shapes={})

    def export(model):
        source = TorchSource("state dict", "net.pt", request, model, Example({"x": x}, 1))
        name, write = next(source.strategies())
        assert name == "torch.export"
        write(Path("model.onnx"))
        return source

    x = torch.randn(2, 16)
    return export


def assert_last_export_matches(model, x):
    (answer,) = onnxruntime.InferenceSession("model.onnx").run(None, {"x": x})
    with torch.no_grad():
        assert_close(answer, model(torch.from_numpy(x)))


@pytest.mark.parametrize("kind", CONSTANTS)
def test_a_graph_never_keeps_a_constant_of_the_last_checkpoint(export, kind):
    constant, forward = CONSTANTS[kind]
    for seed in (1, 2):
        export(model := build(definition(f"{HEAD}\n{constant}", forward), seed))
    assert_last_export_matches(model, np.full((3, 16), 5000, np.float32))


def test_a_branch_on_a_size_is_probed_where_this_checkpoint_has_it(export):
    for rows in (40, 90):
        forward = "return self.head(x) * (2 if x.shape[0] >= self.rows else 1)"
        source = export(build(definition(f"{HEAD}\nself.rows = {rows}", forward)))
        assert source.hints.edges == [{"batch": rows}]


def test_new_weights_fill_the_last_graph(export, capsys):
    layers = f"""{HEAD}
self.register_buffer("shift", torch.randn(16))
self.register_buffer("steps", torch.arange(16.0), False)
self.first, self.tied = nn.Linear(16, 16), nn.Linear(16, 16)
self.tied.weight = self.first.weight
self.turn = nn.Parameter(torch.randn(16, dtype=torch.complex64))"""
    forward = (
        "return self.head(self.tied(self.first(x + self.shift + self.steps)) * self.turn.real)"
    )
    for seed in (1, 2):
        export(model := build(definition(layers, forward), seed))
        assert (REUSED in capsys.readouterr().out) == (seed == 2)
    assert_last_export_matches(model, normal(3, 16))


@pytest.mark.parametrize("content", [b"", b"no graph"])
def test_a_damaged_template_is_replaced(export, capsys, content):
    Path(TEMPLATE).write_bytes(content)
    for seed in (1, 2):
        export(build(definition(), seed))
        assert (REUSED in capsys.readouterr().out) == (seed == 2)
