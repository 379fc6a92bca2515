"""run.py by itself."""

import json
import platform
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import onnx
import pytest

from models import perceptron, run
from onnxd import runtime
from onnxd.messages import Session
from sites import assert_close, normal


def publish(folder, **sessions):
    onnx.save(perceptron(), folder / "model.onnx")
    artifacts = {
        n: {"files": {"onnx": "model.onnx"}, "session": asdict(s)} for n, s in sessions.items()
    }
    (folder / "manifest.json").write_text(
        json.dumps({"preference": list(sessions), "artifacts": artifacts})
    )


@pytest.mark.parametrize(
    "foreign",
    [
        Session(requires={"machine": platform.machine() + "x"}),
        Session(requires={"cpu_features": {"avx512f": "avx512f" not in runtime.cpu_features()}}),
        Session("CUDAExecutionProvider", {"device_id": "999"}),
    ],
)
def test_missing_hardware_raises_or_warns_and_is_never_silent(tmp_path, foreign):
    publish(tmp_path, fast=foreign, portable=Session())
    with pytest.raises(runtime.UnavailableError):
        runtime.load("fast", folder=tmp_path)
    with pytest.warns(RuntimeWarning, match='Not using "fast"'):
        assert runtime.load(folder=tmp_path).provider == "portable"


def test_bound_buffers_take_any_shape_from_any_thread_and_keep_earlier_answers(tmp_path):
    publish(tmp_path, bound=Session(bind_buffers=True))
    model = runtime.load(folder=tmp_path)
    inputs = [normal(32, 1 + seed % 12, seed=seed).T for seed in range(100)]
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda x: model.run({"features": x})["logits"], inputs))
    for x, answer in zip(inputs, answers, strict=True):
        assert_close(answer, run(perceptron(), features=x)[0])
    assert len(model._bound) == runtime.MOST_BOUND_SHAPES
