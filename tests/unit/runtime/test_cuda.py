"""Pinned transfers and replays, on a driver that keeps everything in host memory."""

import ctypes
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

from models import parse, perceptron, publish, run
from onnxd.messages import Session
from onnxd.runtime import Version, cuda, cuda_driver, cuda_transfers, engines
from onnxd.runtime.cuda import CudaEngine
from sites import assert_close, normal


@pytest.fixture(scope="module")
def host_driver(tmp_path_factory):
    library = tmp_path_factory.mktemp("driver") / "driver.so"
    source = Path(__file__).with_name("host_driver.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    return ctypes.CDLL(library)


@pytest.fixture
def pinned(tmp_path, monkeypatch, host_driver):
    monkeypatch.setattr(ctypes, "CDLL", lambda _: host_driver)
    monkeypatch.setattr(cuda_driver.Gpu, "kind", "cpu")
    monkeypatch.setattr(onnxruntime, "preload_dlls", int)
    monkeypatch.setattr(engines, "engine_class", lambda _: CudaEngine)

    def load(model=None, replay="1", **more):
        session = Session(provider_options={"enable_cuda_graph": replay}, pinned=True, **more)
        return Version(publish(tmp_path, model, pinned=session)).load()

    return load


def test_transfers_take_any_shape_from_any_thread_and_keep_earlier_answers(pinned):
    model = pinned()
    rows = [0, *range(1, 11), 600, 40_000]
    inputs = [normal(32, rows[seed % len(rows)], seed=seed).T for seed in range(78)]
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda x: model.run({"features": x})["logits"], inputs))
    for x, answer in zip(inputs, answers, strict=True):
        assert_close(answer, run(perceptron(), features=x)[0])
    assert len(model.engine.transfers.graphs) == cuda_transfers.MAX_GRAPHS


def test_a_view_keeps_its_pinned_block_and_hoarding_is_bounded(pinned, monkeypatch):
    monkeypatch.setattr(cuda_driver, "MAX_PINNED_BYTES", 2048)
    model, inputs = pinned(), [normal(2, 32, seed=seed) for seed in range(20)]
    for x in inputs:
        model.run({"features": x})
    assert model.engine.transfers.host.total == 256
    views = [model.run({"features": x})["logits"][1] for x in inputs]
    assert model.engine.transfers.host.total == 2048
    for x, view in zip(inputs, views, strict=True):
        assert_close(view, run(perceptron(), features=x)[0][1])


def test_pinned_and_device_arrays_go_in_and_come_out(pinned):
    graph = parse("(float[n, 32] x) => (float[n, 32] y) { y = Neg(x) }")
    model = pinned(graph)
    x = model.pinned((1000, 32))
    x[:] = normal(1000, 32)
    once = model.run({"x": x}, device_outputs=True)["y"]
    assert_close(model.run({"x": model.to_device(x)})["y"], -x)
    assert_close(model.run({"x": once})["y"], x)
    assert_close(once.numpy(), -x)


def test_without_replay_outputs_may_change_their_shape(pinned):
    model = pinned(parse("(float[3] x) => (int64[1, n] y) { y = NonZero(x) }"), replay="0")
    answers = [model.run({"x": np.float32(x)})["y"] for x in ([1, 0, 1], [0, 0, 0], [0, 2, 0])]
    assert [answer.tolist() for answer in answers] == [[[0, 2]], [[]], [[1]]]


def test_a_wrong_input_is_refused_and_spoils_nothing(pinned):
    model, x = pinned(), normal(2, 32)
    for wrong in ({"features": x.astype(np.float64)}, {"other": x}, {"features": x[:, :5]}):
        with pytest.raises(Exception, match=r"(?i)invalid|failed to find|data type"):
            model.run(wrong)
    assert_close(model.run({"features": x})["logits"], run(perceptron(), features=x)[0])


def test_a_shape_whose_capture_fails_goes_on_without_a_graph(pinned, monkeypatch):
    model, inputs = pinned(), [normal(2, 32, seed=seed) for seed in range(3)]
    plainly = model.engine.session.run_with_iobinding

    def no_capture(binding, options):
        if options.get_run_config_entry("gpu_graph_id") != "-1":
            raise RuntimeError("operation failed due to a previous error during capture")
        plainly(binding, options)

    monkeypatch.setattr(model.engine.session, "run_with_iobinding", no_capture)
    with pytest.warns(RuntimeWarning, match="without a CUDA graph") as warned:
        for x in inputs:
            assert_close(model.run({"features": x})["logits"], run(perceptron(), features=x)[0])
    assert len(warned) == 1 and warned[0].filename == __file__
    assert model.engine.has_failed_capture()


def test_a_mask_padded_on_the_left_runs_the_portable_graph_of_a_deleted_version(
    pinned, tmp_path, monkeypatch
):
    monkeypatch.setattr(cuda, "CUDA", "CPUExecutionProvider")
    ports = "(int64[n, s] mask) => (int64[n, s] y)"
    (tmp_path / "portable").mkdir()
    onnx.save(parse(ports + "{ y = Neg(mask) }"), tmp_path / "portable/model.onnx")
    model = pinned(parse(ports + "{ y = Abs(mask) }"), requires={"right_padded": "mask"})
    shutil.rmtree(tmp_path)
    assert model.run({"mask": np.array([[1, 0]])})["y"].tolist() == [[1, 0]]
    with pytest.warns(RuntimeWarning, match="not padded on the right") as warned:
        assert model.run({"mask": np.array([[0, 1]])})["y"].tolist() == [[0, -1]]
    assert warned[0].filename == __file__
