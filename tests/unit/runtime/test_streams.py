import numpy as np
import onnx
import pytest

from models import parse
from onnxd.messages import Session
from onnxd.worker import sessions
from sites import normal

# Its second output tells how many rows were run together.
MODEL = parse(
    """(float[n, 4] x, float[n, 1] shift) => (float[n, 4] y, float[n, 1] rows) <float zero = {0}> {
    y = Add(x, shift)  n = Shape<end = 1>(x)  count = Cast<to = 1>(n)
    none = Mul(shift, zero)  rows = Add(none, count) }"""
)


@pytest.mark.parametrize(
    ("rows", "together"), [(1, {1}), (3, {3}), (4, {2}), (9, {4, 5}), (256, {128}), (700, {175})]
)
def test_pieces_fill_every_core_and_keep_their_order(tmp_path, rows, together):
    onnx.save(MODEL, tmp_path / "model.onnx")
    model = sessions.open_model(tmp_path / "model.onnx", Session(threads=2, piece=8))
    x, shift = normal(rows, 4), normal(rows, 1, seed=1)
    found = model.run({"shift": shift, "x": x})
    assert np.array_equal(found["y"], x + shift) and {*found["rows"].flat} == together
