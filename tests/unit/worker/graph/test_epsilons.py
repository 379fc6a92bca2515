"""A tiny constant that guards a logarithm or a division outlives every optimizer."""

import types
from pathlib import Path

import numpy as np
import onnx
import pytest

from models import parse, run
from onnxd.messages import TEMPLATE, Drop
from rewrites import rewritten
from sites import assert_close
from torch_models import torch

pytestmark = pytest.mark.usefixtures("job_folder")


class Guarded(torch.nn.Module):
    def forward(self, x):
        return torch.log(x + 1e-8) + x / (1e-12 + x.sum(1, keepdim=True))


def test_each_export_of_a_program_keeps_its_epsilons():
    from onnxd.worker.export.sources.programs import open_program

    Path(TEMPLATE).parent.mkdir()
    torch.export.save(torch.export.export(Guarded(), (torch.rand(2, 4),)), "net.pt2")
    drop = Drop("net", "net.pt2", "file")
    request = types.SimpleNamespace(drop=drop, code="trust", opset=None, shapes={})
    zeros = torch.zeros(2, 4)
    for _, write in open_program(request, Path("net.pt2")).strategies():
        write(Path("model.onnx"))
        assert_close(run(onnx.load("model.onnx"), x=zeros.numpy())[0], Guarded()(zeros))


def test_fusion_keeps_an_epsilon():
    model = parse(
        """(float[n, s, 8] x, float[n, s, 8] skip) => (float[n, s, 8] y, float[n, s, 8] logs)
        <float tiny = {1e-8}> { sum = Add(x, skip)
        y = LayerNormalization<axis = -1>(sum, gain, gain)
        guarded = Add(x, tiny)  logs = Log(guarded) }""",
        gain=np.ones(8, "f"),
    )
    fused, _ = rewritten(model, "fused")
    zeros = np.zeros((1, 2, 8), "f")
    assert_close(run(fused, x=zeros, skip=zeros)[1], np.log(zeros + 1e-8))
