import json

import numpy as np
import pytest

from models import parse, run
from onnxd.messages import Port
from onnxd.worker.samples.context import ASSETS
from onnxd.worker.tasks.modules import UnsupportedError, describes_pooling
from onnxd.worker.tasks.pooling import Pooling
from sites import assert_close, normal

MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


@pytest.mark.parametrize("opset", [11, 13, 20])
def test_the_nodes_pool_as_numpy_does(job_folder, opset):
    (ASSETS / "1_Pooling").mkdir(parents=True)
    (ASSETS / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode": MODES}))
    ports = "(float[n, s, 4] x, int64[n, s] mask) => (float[n, s, 4] y)"
    model = parse(ports + " { y = Identity(x) }", opset)
    Pooling().append_to(model, Port("y", "float32", ("n", "s", 4)), "mask")
    x, mask = normal(3, 5, 4), np.array([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0], [0, 0, 1, 1, 1]])
    _, pooled = run(model, x=x, mask=mask)
    assert_close(pooled, Pooling()(x, mask))
    # As in sentence-transformers, a text with no token gets zeros where tokens are weighted.
    _, empty = run(model, x=x, mask=0 * mask)
    by_mode = dict(zip(MODES, np.split(empty, len(MODES), 1), strict=True))
    assert not any(by_mode[mode].any() for mode in {*MODES} - {"cls", "max"})


@pytest.mark.parametrize(
    ("folders", "cause"),
    [
        (["1_Pooling", "2_Dense"], "2_Dense/config.json is not in the drop"),
        (["1_WeightedLayerPooling", "2_Pooling"], "does not know its module WeightedLayerPooling"),
        (["1_Dense", "2_Pooling"], "1_Dense/config.json is not in the drop"),
    ],
)
def test_modules_that_cannot_be_repeated_are_never_guessed(job_folder, folders, cause):
    pooled = next(folder for folder in folders if folder.endswith("_Pooling"))
    (ASSETS / pooled).mkdir(parents=True)
    (ASSETS / pooled / "config.json").write_text('{"pooling_mode": "mean"}')
    modules = [{"type": f"sentence_transformers.{path[2:]}", "path": path} for path in folders]
    (ASSETS / "modules.json").write_text(json.dumps(modules))
    assert describes_pooling()
    with pytest.raises(UnsupportedError, match=cause):
        Pooling()


def test_a_module_of_the_drops_own_is_not_taken_for_its_namesake(job_folder):
    ASSETS.mkdir(parents=True)
    (ASSETS / "modules.json").write_text('[{"type": "custom_st.Transformer", "path": ""}]')
    with pytest.raises(UnsupportedError, match=r"does not know its module custom_st\.Transformer"):
        Pooling()
