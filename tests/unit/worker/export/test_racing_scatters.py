"""An ONNX file whose ScatterND sends many updates to one place, against numpy."""

import types
from pathlib import Path

import numpy as np
import onnx
import pytest

from models import run
from onnxd.messages import SNAPSHOT
from onnxd.worker.export.sources.onnx_file import OnnxFile

pytestmark = pytest.mark.usefixtures("job_folder")
GRAPH = Path("model.onnx")
HEADER = '<ir_version: 9, opset_import: ["": 18, "own": 1]>'
PORTS = "(float[4, 3, 8] x, int64[n, k] places, float[] updates) => (float[4, 3, 8] y)"
REDUCERS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def exported(reduction, in_function=False):
    body = f'{{y = ScatterND<reduction="{reduction}">(x, places, updates)}}'
    if in_function:
        function = '<domain: "own", opset_import: ["": 18]> put (x, places, updates) => (y)'
        body = f"{{y = own.put(x, places, updates)}} {function} {body}"
    onnx.save(onnx.parser.parse_model(f"{HEADER} g {PORTS} {body}"), Path(SNAPSHOT, "net.onnx"))
    request = types.SimpleNamespace(opset=None, custom_ops=None)
    source = OnnxFile(request, Path(SNAPSHOT, "net.onnx"))
    _, write = next(source.strategies())
    write(GRAPH)
    return source, onnx.load(GRAPH)


def assert_reduces(reduction, source, graph, count, axes, seed):
    random, shape = np.random.default_rng(seed), np.array([4, 3, 8])
    x = random.integers(-9, 9, shape).astype("f")
    places = random.integers(-shape[:axes], shape[:axes], (count, axes))
    updates = random.choice(np.float32([-1, 1]), (count, *shape[axes:]))
    expected, feeds = x.copy(), {"x": x, "places": places, "updates": updates}
    REDUCERS[reduction].at(expected, tuple(places.T), updates)
    np.testing.assert_array_equal(run(graph, **feeds)[0], expected)
    np.testing.assert_array_equal(source.run(feeds)["y"], expected)


@pytest.mark.parametrize("reduction", REDUCERS)
def test_any_indices_give_numpys_answer(reduction):
    source, graph = exported(reduction)
    for seed in range(24):
        assert_reduces(reduction, source, graph, count=seed // 3, axes=1 + seed % 3, seed=seed)


@pytest.mark.parametrize("in_function", [False, True])
def test_no_update_is_lost_among_many(in_function):
    source, graph = exported("add", in_function)
    assert "ScatterND" not in onnx.printer.to_text(graph)  # One core alone would hide the race.
    assert_reduces("add", source, graph, count=400_000, axes=1, seed=0)


def test_an_index_out_of_range_is_still_an_error():
    _, graph = exported("add")
    with pytest.raises(Exception, match="invalid index"):
        run(
            graph,
            x=np.ones((4, 3, 8), "f"),
            places=np.array([[0, 3]]),
            updates=np.ones((1, 8), "f"),
        )
