import json

import pytest

from onnxd import messages as m
from onnxd.messages import wire

MODEL = m.Runnable(m.Bundle("work/a", companions=("encoder.onnx",)), m.Session(threads=2))


def test_a_request_comes_back_equal_and_names_its_outcome():
    request = m.Trial(MODEL, "work/b", m.Tolerance(1e-4), m.Benchmark((MODEL,), None, 2, "rough"))
    assert wire.loads(wire.dumps(request), m.Build, m.Trial) == request
    assert request.outcome is m.Tried


@pytest.mark.parametrize(
    "body", [{}, {"path": 1}, {"path": None}, {"path": ["a"]}, "path", {"other": "a"}]
)
def test_a_wrong_type_or_a_missing_key_is_refused(body):
    with pytest.raises(ValueError, match=r"Trained|expected"):
        wire.loads(json.dumps({"type": "Trained", "body": body}), m.Trained)


def test_a_bundle_holds_its_graphs_their_weights_and_its_cache_alone():
    held = ["model.onnx", "encoder.onnx.data", "cache/a/b.blob"]
    other = ["model.ort", "decoder.onnx", "profile.json", "../b/model.onnx", "model.onnx.py"]
    assert [name for name in held + other if MODEL.bundle.holds(f"work/a/{name}")] == held
