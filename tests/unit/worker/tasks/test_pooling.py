import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from models import parse, run
from onnxd.messages import Port
from onnxd.worker.samples.context import ASSETS
from onnxd.worker.tasks.pooling import Pooling
from sites import assert_close, normal

MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


@pytest.mark.parametrize("opset", [11, 13, 20])
def test_the_nodes_pool_as_numpy_does(job_folder, opset):
    (ASSETS / "1_Pooling").mkdir(parents=True)
    (ASSETS / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode": MODES}))
    ports = "(float[n, s, 4] x, int64[n, s] mask) => (float[n, s, 4] y)"
    onnx.save(parse(ports + " { y = Identity(x) }", opset), "model.onnx")
    Pooling().append_to(Path("model.onnx"), Port("y", "float32", ("n", "s", 4)), "mask")
    x, mask = normal(3, 5, 4), np.array([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0], [0, 0, 1, 1, 1]])
    _, pooled = run(onnx.load("model.onnx"), x=x, mask=mask)
    assert_close(pooled, Pooling()(x, mask))
