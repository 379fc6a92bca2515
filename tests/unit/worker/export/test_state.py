"""Streaming models, whose errors add up as their state is passed back in."""

import numpy as np
import pytest

from jobs import Job
from models import parse
from onnxd.worker.export.state import state_output
from onnxd.worker.reference.probes import Probe
from sites import normal

X, OLD, NEW = (normal(2, 8, seed=seed) for seed in range(3))


@pytest.mark.parametrize(
    ("feeds", "outputs", "state"),
    [
        ({"a": X, "b": OLD}, {"c": -X, "d": NEW}, "d"),
        ({"a": X, "b": 0 * OLD}, {"c": X[:, :1], "d": NEW.clip(0)}, "d"),
        ({"x": X[:, :3], "hx": OLD}, {"y": NEW}, "y"),
        ({"rnn_state": OLD, "x": X[:, :3]}, {"next": NEW, "y": X[:, :2]}, "next"),
        ({"hidden_in": OLD, "x": X[:, :3]}, {"y": X[:, :2], "hidden_out": NEW}, "hidden_out"),
        ({"x": X}, {"next": X + NEW / 50}, "next"),
        ({"x": X + np.arange(8) * 1000}, {"forecast": NEW + np.arange(8) * 1000}, ""),
        ({"x": X}, {"denoised": X + NEW / 4}, ""),
        ({"noisy": X, "step": X[:, :1]}, {"clean": NEW, "score": NEW[:, :1]}, ""),
        ({"image": X, "mask": OLD}, {"filled": NEW, "edges": -NEW}, ""),
        ({"left": X, "right": OLD}, {"depth": NEW}, ""),
        ({"x": X[:, :3], "cache": OLD}, {"y": X[:, :2], "kept": np.c_[OLD[:, :7], X[:, 0]]}, ""),
    ],
)
def test_which_output_is_state(feeds, outputs, state):
    assert state_output([Probe(feeds, outputs)]) == state


def test_a_model_with_state_stays_in_float32(tmp_path):
    model = parse(
        """(float[n, 256] x, float[n, 256] old) => (float[n, 2] y, float[n, 256] new)
        { kept = MatMul(old, decay)  new = Add(kept, x)  y = MatMul(new, w) }""",
        decay=normal(256, 256) / 17,
        w=normal(256, 2),
    )
    samples = {"x": normal(400, 256, seed=1), "old": normal(400, 256, seed=2)}
    job = Job(tmp_path, model, samples, speeds={"int8": 3}, task="regress")
    assert "fed back in" in job.optimize()["int8"].reason
    assert "int8" not in job.winner.variant
