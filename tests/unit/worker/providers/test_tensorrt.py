"""What of the TensorRT path runs without its libraries: profiles and subgraphs."""

import re
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

from models import parse
from onnxd.messages import ShapeRange, StageError
from onnxd.worker.providers import tensorrt
from onnxd.worker.providers.profiles import Profile
from onnxd.worker.reference.probes import Probe, Reference
from onnxd.worker.reference.tolerance import Rules
from onnxd.worker.samples.batches import Batch, write_batch
from sites import normal

pytestmark = pytest.mark.usefixtures("job_folder")
LIBRARY = Path(onnxruntime.__path__[0], "capi/libonnxruntime_providers_tensorrt.so")
MARKER = "Following input(s) has no associated shape profiles provided: "


def profile(positions=512, **wanted):
    model = parse(
        """(int64[batch, tokens] ids, float[4] gain) => (float[rows, 4] y) {
        shape = Shape(ids)  length = Gather(shape, one)  steps = Range(zero, length, one)
        placed = Gather(positions, steps)  words = Gather(table, ids)  x1 = Add(words, placed)
        flat = Reshape(x1, columns)  y = Mul(flat, gain) }""",
        table=normal(10, 4),
        positions=normal(positions, 4),
        zero=np.int64(0),
        one=np.int64(1),
        columns=np.int64([-1, 4]),
    )
    onnx.save(model, "model.onnx")
    shapes = [(1, 16), (3, 5), (2, 18)]
    probes = [Probe({"ids": np.ones(s, np.int64), "gain": normal(4)}, {}) for s in shapes]
    Reference(probes, Rules()).save()
    return Profile(Path("model.onnx"), wanted, ())


def test_only_dynamic_inputs_get_a_range_and_it_reaches_the_defaults():
    assert profile().inputs == {"ids": ShapeRange((1, 5), (1, 16), (32, 512))}


def test_the_samples_set_the_range_where_the_default_does_not_run():
    write_batch("judge", 0, Batch({"ids": np.ones((1, 40), np.int64), "gain": normal(4)}, None, 1))
    assert profile(positions=64).inputs["ids"].max == (32, 40)


def test_the_options_win():
    wanted = ShapeRange((1, 2), (1, 16), (4, 100))
    assert profile(ids=wanted).inputs == {"ids": wanted}


def test_the_administrators_own_profile_is_the_range_that_run_py_checks():
    given = {"trt_profile_min_shapes": "ids:2x3", "trt_profile_max_shapes": "ids:4x50"}
    options = tensorrt.profile_options(profile().inputs, given)
    assert tensorrt.limits(options, ["ids"]) == {"ids": [[2, 3], [4, 50]]}


def partitioned(*subgraphs):
    """A build that stops at the first subgraph with an input that has no profile."""
    calls = []

    def build(options):
        calls.append(options)
        known = {entry.split(":")[0] for entry in options["trt_profile_min_shapes"].split(",")}
        for names in subgraphs:
            if missing := [name for name in names if name not in known]:
                raise RuntimeError(f"EP_FAIL : User needs …\n{MARKER}{','.join(missing)}\nMore.")

    return build, calls


def test_the_inputs_of_subgraphs_are_measured_and_added():
    build, calls = partitioned(["ids"], ["x1", "steps"], ["flat", "shape", "length"])
    tensorrt.cover(profile(), {}, build)
    assert len(calls) == 3
    assert calls[-1] == {
        "trt_profile_min_shapes": "ids:1x5,x1:1x5x4,steps:5,flat:5x4,shape:1x5,length:5",
        "trt_profile_opt_shapes": "ids:1x16,x1:1x16x4,steps:16,flat:16x4,shape:1x16,length:16",
        "trt_profile_max_shapes": "ids:32x512,x1:32x512x4,steps:512,flat:16384x4,shape:32x512,"
        "length:512",
    }


def test_a_tensor_that_cannot_be_measured_is_named_with_the_option_that_mends_it():
    build, calls = partitioned(["made_by_the_runtime"])
    with pytest.raises(StageError, match="made_by_the_runtime") as raised:
        tensorrt.cover(profile(), {}, build)
    given = dict.fromkeys(re.findall(r"trt_profile_\w+", raised.value.failure.hint))
    tensorrt.cover(profile(), dict.fromkeys(given, "made_by_the_runtime:3"), build)
    assert calls[-1]["trt_profile_max_shapes"] == "made_by_the_runtime:3,ids:32x512"


def test_a_provider_that_keeps_asking_ends_the_retries():
    def build(_):
        raise RuntimeError(f"{MARKER}x1")

    with pytest.raises(StageError, match="x1, but it does not accept"):
        tensorrt.cover(profile(), {}, build)


@pytest.mark.skipif(not LIBRARY.exists(), reason="this runtime has no TensorRT provider")
def test_every_option_and_the_error_text_are_the_runtimes_own():
    source = Path(tensorrt.__file__).parents[2]
    text = "".join(path.read_text() for path in source.rglob("*.py"))
    options = {*re.findall(r"\btrt_\w+\b(?!\{)", text), *tensorrt._PROFILE_OPTIONS.values()} - {
        "trt_profile_"
    }
    binary = LIBRARY.read_bytes()
    assert len(options) > 10 and MARKER.encode() in binary
    assert [name for name in options if f"{name}\0".encode() not in binary] == []
