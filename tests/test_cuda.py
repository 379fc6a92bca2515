"""The CUDA path, on a real GPU."""

import json
import threading

import onnx
import pytest
import torch

from models import parse, run
from onnxd.config import Config
from onnxd.executors.local import LocalExecutor
from onnxd.messages import Failure
from onnxd.pipeline.providers import Providers
from sites import assert_close, normal
from torch_models import bert

pytestmark = pytest.mark.gpu

CONVOLUTION = parse(
    """(float[n, 8, 32, 32] x) => (float[n, 16, 28, 28] y) {
    a = Conv(x, k1)  r = Relu(a)  y = Conv(r, k2) }""",
    k1=normal(16, 8, 3, 3) / 8,
    k2=normal(16, 16, 3, 3) / 12,
)
OVERFLOW = parse(
    "(float[n, 32] x) => (float[n, 32] y) { big = MatMul(x, w)  y = Mul(big, big) }",
    w=normal(32, 32) * 200,
)


@pytest.fixture(scope="module")
def done(shared_site):
    executor = LocalExecutor(threading.Event())
    facts = Providers(Config(), executor).check("cuda")
    executor.close()
    if isinstance(facts, Failure):
        pytest.skip(facts.message)
    site = shared_site
    site.configure(effort="standard", more='keep = "passed"\n[providers.cuda]\nrequired = true')
    site.bert = bert(site.inbox / "bert")
    onnx.save(CONVOLUTION, site.inbox / "conv.onnx")
    onnx.save(OVERFLOW, site.inbox / "overflow.onnx")
    assert site.run_once().returncode == 0, site.rows("SELECT * FROM failures")
    return site


def test_the_winner_ran_on_the_gpu(done):
    rows = done.rows("SELECT * FROM best")
    assert len(rows) == 3
    assert all(json.loads(row["placement"])["CUDAExecutionProvider"] for row in rows)
    assert done.load("conv").provider == "cuda"


def test_every_kept_convolution_gives_the_answers_at_changing_shapes(done):
    assert done.results("conv")["fp16+nhwc+cuda-graph"]["status"] in ("passed", "published")
    for name in done.manifest("conv")["artifacts"]:
        model = done.load("conv", name)
        inputs = [normal(1 + seed % 2, 8, 32, 32, seed=seed) for seed in range(10)]
        for x, answer in [(x, model.run({"x": x})["y"]) for x in inputs]:
            assert_close(answer, run(CONVOLUTION, x=x)[0], 1e-2)


def test_fused_fp16_attention_replays_with_new_inputs(done):
    row = done.results("bert")["fused+fp16+cuda-graph"]
    assert row["attention_fused"] == 2, row["reason"]
    model = done.load(
        "bert", "cuda" if row["status"] == "published" else f"variants/cuda/{row['variant']}"
    )
    for _ in range(5):
        ids = torch.randint(0, 11, (2, 16))
        feeds = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids % 2}
        answer = model.run({name: tensor.numpy() for name, tensor in feeds.items()})
        assert_close(answer["logits"], done.bert(**feeds).logits.detach(), 1e-2)


def test_fp16_that_overflows_is_rejected(done):
    assert done.results("overflow")["fp16"]["status"] == "rejected"
