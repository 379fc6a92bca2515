"""The CUDA and TensorRT paths, on a real GPU."""

import ctypes.util
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

from models import parse, run
from onnxd.runtime.cuda import CUDA
from onnxd.runtime.cuda_transfers import MAX_GRAPHS
from onnxd.runtime.tensorrt import TENSORRT
from sites import assert_close, normal
from torch_models import bert, torch

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not ctypes.util.find_library("cuda"), reason="no NVIDIA driver is here"),
]

CONVOLUTION = parse(
    """(float[n, 8, 32, 32] x) => (float[n, 16, 28, 28] y) {
    a = Conv(x, k1)  r = Relu(a)  y = Conv(r, k2) }""",
    k1=normal(16, 8, 3, 3) / 8,
    k2=normal(16, 16, 3, 3) / 12,
)
OVERFLOW = parse(
    """(float[n, 32] x) => (float[n, 32] y) {
    small = MatMul(x, w)  big = Mul(small, k)  y = Mul(big, big) }""",
    w=normal(32, 32),
    k=np.float32(200),
)
# NonZero makes the outputs' shape depend on the input, and Unique has no CUDA kernel.
RAGGED = parse(
    """(float[n, 32] x) => (int64[2, m] places, int64[k] rows) {
    r = Relu(x)  places = NonZero(r)  rows = Unique(places) }"""
)


def artifact(site, model, variant):
    row = site.results(model)[variant]
    assert row["status"] in ("passed", "published"), row["reason"]
    return site.load(model, "cuda" if row["status"] == "published" else f"variants/cuda/{variant}")


@pytest.fixture(scope="module")
def done(shared_site):
    site = shared_site
    site.configure(effort="standard", more='keep = "passed"\n[providers.cuda]\ndevice_id = 0')
    site.require("cuda")
    site.bert = bert(site.inbox / "bert")
    for name, model in {"conv": CONVOLUTION, "overflow": OVERFLOW, "ragged": RAGGED}.items():
        onnx.save(model, site.inbox / f"{name}.onnx")
    assert site.run_once().returncode == 0, site.rows("SELECT * FROM failures")
    return site


@pytest.fixture
def replayed(done):
    return artifact(done, "conv", "fp16+cuda-graph")


def test_the_winner_ran_on_the_gpu_and_its_costs_are_recorded(done):
    rows = {row["model"]: row for row in done.rows("SELECT * FROM best")}
    assert len(rows) == 4 and done.load("conv").provider == "cuda"
    for row in rows.values():
        assert json.loads(row["placement"])[CUDA]
        assert row["gpu_bytes"] > 0 and row["device_p50_ms"] > 0
    assert rows["conv"]["copies"] == 0 < rows["ragged"]["copies"]


def test_every_kept_convolution_gives_the_answers_at_changing_shapes(done):
    assert any("nhwc" in name for name in done.results("conv"))
    for name in done.manifest("conv")["artifacts"]:
        model = done.load("conv", name)
        inputs = [normal(1 + seed % 2, 8, 32, 32, seed=seed) for seed in range(10)]
        for x, answer in [(x, model.run({"x": x})["y"]) for x in inputs]:
            assert_close(answer, run(CONVOLUTION, x=x)[0], 1e-2)


def test_threads_share_a_bounded_set_of_graphs_and_keep_their_answers(replayed):
    rows = [*range(1, 12), 200]
    inputs = [normal(rows[seed % 12], 8, 32, 32, seed=seed) for seed in range(96)]
    with ThreadPoolExecutor(6) as pool:
        answers = pool.map(lambda x: replayed.run({"x": x})["y"], inputs)
        answers = [replayed.run({"x": x})["y"] for x in inputs] + list(answers)
    for x, answer in zip(inputs * 2, answers, strict=True):
        assert_close(answer, run(CONVOLUTION, x=x)[0], 1e-2)
    assert len(replayed.engine.transfers.graphs) == MAX_GRAPHS


def test_threads_that_come_and_go_take_no_more_memory(replayed):
    free = []
    for _ in range(30):
        thread = threading.Thread(target=replayed.run, args=[{"x": normal(1, 8, 32, 32)}])
        thread.start()
        thread.join()
        free.append(replayed.engine.transfers.gpu.free_bytes())
    assert free[5] - free[-1] < 50e6


@pytest.mark.parametrize("variant", ["baseline", "fp16+cuda-graph"])
def test_device_and_pinned_arrays_go_in_and_come_out(done, variant):
    model, inputs = (
        artifact(done, "conv", variant),
        [normal(4, 8, 32, 32, seed=s) for s in range(5)],
    )
    kept = [model.run({"x": torch.tensor(x).cuda()}, device_outputs=True)["y"] for x in inputs]
    staged = model.pinned(inputs[0].shape)
    for x, answer in zip(inputs, kept, strict=True):
        (expected,) = run(CONVOLUTION, x=x)
        assert_close(torch.as_tensor(answer, device="cuda").cpu().numpy(), expected, 1e-2)
        staged[:] = x
        assert_close(model.run({"x": staged})["y"], expected, 1e-2)


def test_fused_fp16_attention_replays_with_new_inputs_and_masks(done):
    assert done.results("bert")["fused+fp16+cuda-graph"]["attention_fused"] == 2
    names = [name for name in done.manifest("bert")["artifacts"] if name != "portable"]
    for model in (done.load("bert", name) for name in names):
        for turn in range(12):
            ids = torch.randint(0, 11, (2, 16 + turn % 2))
            mask = torch.ones_like(ids)
            mask[0, 1 + turn :], mask[1, 1 : 1 + turn] = 0, 0
            feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids % 2}
            answer = model.run({name: tensor.numpy() for name, tensor in feeds.items()})
            assert_close(answer["logits"], done.bert(**feeds).logits.detach(), 2e-2)


def test_only_what_would_overflow_stays_in_float32(done):
    facts = json.loads(done.results("overflow")["fp16+cuda-graph"]["recipe"])["facts"]
    assert facts["half_nodes"] >= 1 and facts["out_of_range_nodes"] == 1
    x = normal(3, 32)
    answer = artifact(done, "overflow", "fp16+cuda-graph").run({"x": x})["y"]
    assert answer.max() > 65504
    assert_close(answer, run(OVERFLOW, x=x)[0], 1e-2)


def test_outputs_whose_shape_depends_on_the_input_are_not_replayed(done):
    assert done.results("ragged")["cuda-graph"]["status"] == "skipped"
    model = artifact(done, "ragged", "pinned")
    for x in (normal(2, 32, seed=seed) for seed in range(5)):
        assert np.array_equal(model.run({"x": x})["places"], run(RAGGED, x=x)[0])


def test_running_out_of_gpu_memory_fails_only_that_candidate(site):
    limit = 'options = { gpu_mem_limit = 100_000_000, arena_extend_strategy = "kSameAsRequested" }'
    site.configure(effort="standard", more=f"[providers.cuda]\n{limit}")
    site.require("cuda")
    # Its activation takes 134 MB in float32, and half of that in float16.
    wide = parse(
        "(float[1024, 8] x) => (float[1024, 8] y) { a = MatMul(x, up)  y = MatMul(a, down) }",
        up=normal(8, 32768),
        down=normal(32768, 8) / 200,
    )
    onnx.save(wide, site.inbox / "wide.onnx")
    assert site.run_once().returncode == 0, site.rows("SELECT * FROM failures")
    assert "memory" in site.results("wide")["baseline"]["reason"]
    assert "fp16" in site.manifest("wide")["artifacts"]["cuda"]["variant"]


def test_tensorrt_publishes_an_engine_that_loads_without_a_build(site):
    site.configure(effort="standard", more="[providers.tensorrt]")
    site.require("tensorrt")
    onnx.save(CONVOLUTION, site.inbox / "conv.onnx")
    assert site.run_once().returncode == 0, site.rows("SELECT * FROM failures")
    (best,) = site.rows("SELECT * FROM best")
    assert TENSORRT in json.loads(best["placement"]) and "again" not in best["reason"]
    assert list(site.version("conv").glob("tensorrt/cache/*.engine"))
    assert list(site.state.glob("timing-cache/*.timing"))
    model, x = site.load("conv", "tensorrt"), normal(33, 8, 32, 32)
    assert_close(model.run({"x": x[:32]})["y"], run(CONVOLUTION, x=x[:32])[0], 1e-2)
    with pytest.warns(RuntimeWarning, match="run on CUDA instead"):
        assert_close(model.run({"x": x})["y"], run(CONVOLUTION, x=x)[0], 1e-2)
