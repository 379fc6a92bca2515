"""The engine on OpenVINO's own runtime."""

import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnx
import pytest

import onnxd
from models import parse, perceptron, publish, run, save_with_data
from onnxd.messages import Session
from onnxd.runtime import OpenOptions, UnavailableError
from onnxd.worker import sessions
from sites import assert_close, normal, run_python

OPENVINO = Session("OpenVINO", {"device_type": "CPU"}, threads=1)
STREAMS = replace(OPENVINO, threads=2, piece=32)
X = normal(8, 32)
MANY_TYPES = parse(
    """(int64[n, length] ids, int64[n, length] mask, bool[?] flags, float16[2] half, float scalar,
        float[1] unused, float[1] weight)
    => (int64[n, length] masked, bool[?] opposite, float16[2] negative, float twice, float scalar) {
    masked = Mul(ids, mask)  opposite = Not(flags)  negative = Neg(half)
    twice = Add(scalar, scalar) }""",
    weight=np.ones(1, np.float32),
)
onnx.helper.set_model_props(MANY_TYPES, {"onnxd.defaults": '{"mask": 1}', "author": "Zoë"})
FEEDS = {
    "ids": np.arange(-3, 3).reshape(2, 3),
    "flags": np.array([True, False]),
    "half": np.array([1, 2], np.float16),
    "scalar": np.array(1.5, np.float32),
    "unused": np.zeros(1, np.float32),
}


def opened(folder, graph, session=OPENVINO, **options):
    onnx.save(graph, folder / "model.onnx")
    return sessions.open_model(folder / "model.onnx", session, OpenOptions(**options))


def test_ports_metadata_and_answers_are_those_of_onnx_runtime(tmp_path):
    model, usual = opened(tmp_path, MANY_TYPES), opened(tmp_path, MANY_TYPES, Session())
    assert model.input_ports == usual.input_ports and model.output_ports == usual.output_ports
    assert model.metadata == usual.metadata
    found, expected = model.run(FEEDS), usual.run(FEEDS)
    assert list(found) == list(expected)
    for name, array in found.items():
        np.testing.assert_array_equal(array, expected[name], strict=True)
        assert array.flags.writeable and not np.shares_memory(array, FEEDS["scalar"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"flags": None}, "inputs are ids, mask, flags"),
        ({"typo": X}, "It got .*typo"),
        ({"half": np.ones(2)}, "must be float16, and is float64"),
        ({"ids": np.array([[1 << 31]])}, "beyond 32 bits"),
        ({"ids": np.array([[-(1 << 40)]])}, "beyond 32 bits"),
    ],
)
def test_bad_inputs_are_refused_after_a_good_run(tmp_path, changes, message):
    model = opened(tmp_path, MANY_TYPES)
    model.run(FEEDS)
    feeds = {name: value for name, value in (FEEDS | changes).items() if value is not None}
    with pytest.raises(ValueError, match=message):
        model.run(feeds)


@pytest.mark.parametrize("callers", [1, 4])
@pytest.mark.parametrize("threads", [1, 2])
def test_a_run_that_fails_raises_and_spoils_no_other(tmp_path, threads, callers):
    graph = parse(
        """(float[n, 3, h, w] x) => (float[] y) {
        a = AveragePool<kernel_shape = [2, 2], strides = [2, 2]>(x)  b = Conv(a, kernel)
        c = GlobalAveragePool(b)  d = Flatten(c)  y = MatMul(d, head) }""",
        kernel=normal(32, 3, 3, 3),
        head=normal(32, 4),
    )
    model = opened(tmp_path, graph, replace(OPENVINO, threads=threads))

    def call(seed):
        if seed % 3 == 1:
            with pytest.raises(RuntimeError):
                model.run({"x": normal(1, 3, 1, 1)})
        else:
            x = normal(1, 3, 8, 8, seed=seed)
            assert_close(model.run({"x": x})["y"], run(graph, x=x)[0])

    with ThreadPoolExecutor(callers) as pool:
        list(pool.map(call, range(12)))


def test_an_index_outside_its_table_is_an_error_as_on_onnx_runtime(tmp_path):
    lookup = parse(
        """(int64[n, 1] ids) => (float[n, 4] y) <int64[1] last = {1}> {
        flat = Squeeze(ids, last)  y = Gather(table, flat) }""",
        table=normal(6, 4),
    )
    model = opened(tmp_path, lookup)
    assert np.array_equal(model.run({"ids": [[5], [2], [-6]]})["y"], normal(6, 4)[[5, 2, 0]])
    for index in (6, -7):
        with pytest.raises(ValueError, match="outside its table of 6 rows"):
            model.run({"ids": [[0], [index]]})


def test_any_layout_of_an_array_will_do(tmp_path):
    model, frozen = opened(tmp_path, perceptron()), X.copy()
    frozen.flags.writeable = False
    for features in (np.asfortranarray(X), X[::2], frozen, X.tolist(), X[:0]):
        (expected,) = run(perceptron(), features=np.array(features, np.float32))
        found = model.run({"features": features})["logits"]
        np.testing.assert_allclose(found, expected, atol=1e-5, strict=True)


@pytest.mark.parametrize("session", [OPENVINO, STREAMS])
def test_each_thread_keeps_the_answer_to_its_own_input(tmp_path, session):
    model = opened(tmp_path, perceptron(), session)
    batches = [normal(1 + seed % 9, 32, seed=seed) for seed in range(200)]
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda x: model.run({"features": x})["logits"], batches))
    (expected,) = run(perceptron(), features=np.concatenate(batches))
    assert_close(np.concatenate(answers), expected)


def test_it_follows_threads_and_computes_in_float32(tmp_path, monkeypatch):
    monkeypatch.setattr("onnxd.runtime.hardware.default_threads", lambda: 1)
    for session in (OPENVINO, replace(OPENVINO, threads=0)):
        compiled = opened(tmp_path, perceptron(), session).engine.compiled_model
        assert compiled.get_property("INFERENCE_NUM_THREADS") == 1
        assert compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name() == "f32"


def test_placement_and_profile(tmp_path):
    model = opened(tmp_path, perceptron(), profile_path=tmp_path / "profile.json")
    for _ in range(3):
        model.run({"features": X})
    assert list(model.placement()) == ["OpenVINO"]
    runs = model.end_profile()
    assert [node.operator for node in runs].count("FullyConnected") == 6
    assert len(json.loads((tmp_path / "profile.json").read_text())) == len(runs)


def test_what_it_cannot_run_is_unavailable(tmp_path):
    other_processor = replace(OPENVINO, requires={"cpu_features": {"teleportation": True}})
    with pytest.raises(UnavailableError, match="a processor with teleportation"):
        opened(tmp_path, perceptron(), other_processor)
    unknown = parse("(float[n] x) => (float[n] y) { y = org.example.Twice(x) }")
    with pytest.raises(UnavailableError, match=r"lacks the operators org\.example\.Twice$"):
        opened(tmp_path, unknown)


@pytest.mark.parametrize("has_data_file", [False, True])
def test_it_opens_again_after_the_folder_is_gone(tmp_path, has_data_file):
    folder = publish(tmp_path / "1", openvino=STREAMS)
    if has_data_file:
        save_with_data(perceptron(), folder / "model.onnx", "model.onnx.data")
    model = onnxd.load(folder, "openvino")
    shutil.rmtree(folder)
    assert_close(model.run({"features": X})["logits"], run(perceptron(), features=X)[0])


def test_forked_workers_answer_and_exit(tmp_path):
    publish(tmp_path, openvino=STREAMS)
    printed = run_python(f"""
        import os, signal, sys, numpy, onnxd
        x = numpy.ones((8, 32), "float32")
        answer = lambda model, rows: model.run({{"features": x[:rows]}})["logits"][0]
        model, freed = (onnxd.load({str(tmp_path)!r}, "openvino") for _ in range(2))
        expected = answer(freed, 8)
        del freed
        for has_run in (False, True):
            if not os.fork():
                signal.alarm(30)
                models = model, onnxd.load({str(tmp_path)!r}, "openvino")
                answers = [answer(loaded, rows) for loaded in models for rows in (1, 8)]
                sys.exit(not numpy.allclose(answers, expected, atol=1e-5))
            print(os.wait()[1], flush=True)
            answer(model, 8)""")
    assert printed == ["0", "0"]


def test_its_telemetry_never_loads_and_the_home_folder_stays_empty(tmp_path):
    folder, home = publish(tmp_path / "1", openvino=OPENVINO), tmp_path / "home"
    home.mkdir()
    printed = run_python(f"""
        import importlib.util, os, sys, numpy
        os.environ["HOME"] = {str(home)!r}
        os.environ.pop("XDG_CACHE_HOME", None)

        class Watch:
            "It ends the process before the telemetry could send anything."
            def find_spec(self, name, *_):
                if name.startswith("openvino_telemetry"):
                    os._exit(9)

        sys.meta_path.insert(0, Watch())
        import onnxd
        model = onnxd.load({str(folder)!r}, "openvino")
        model.run({{"features": numpy.ones((1, 32), "float32")}})
        import openvino
        print(len(openvino.convert_model({str(folder / "model.onnx")!r}).inputs))
        del sys.meta_path[0]
        print("openvino_telemetry" in sys.modules)
        print(importlib.util.find_spec("openvino_telemetry") is not None)""")
    assert printed == ["1", "False", "True"] and not list(home.iterdir())


def test_without_the_package_load_warns_and_goes_on(tmp_path, monkeypatch):
    folder = publish(tmp_path, openvino=OPENVINO, cpu=Session())
    monkeypatch.setitem(sys.modules, "openvino", None)
    with pytest.warns(RuntimeWarning, match='Not using "openvino": OpenVINO does not import'):
        assert onnxd.load(folder).provider == "cpu"
