"""The cache of kernels that OpenVINO's models share, which lives as long as the process."""

import pytest

from models import parse, publish
from onnxd.messages import Session
from sites import normal, run_python

STREAMS = Session("OpenVINO", {"device_type": "CPU"}, threads=2, piece=32)
MODEL = parse("(float[n, 8, 6, 6] x) => (float[] y) { y = Conv(x, w) }", w=normal(8, 8, 3, 3))
IMPORT = "sys.modules['openvino_telemetry'] = None; import openvino"
USE = f"{IMPORT}; openvino.compile_model(folder + '/model.onnx')(x)"


@pytest.mark.parametrize("first", ["", IMPORT, USE], ids=["fresh", "imported", "used"])
def test_models_share_no_kernels_or_else_take_turns(tmp_path, first):
    folder = str(publish(tmp_path, MODEL, openvino=STREAMS))
    printed = run_python(f"""
        import os, sys, threading, numpy, onnxd
        os.environ["ONEDNN_VERBOSE"] = "profile_create"
        folder, x = {folder!r}, numpy.ones((2, 8, 6, 6), "f")
        {first}
        models = [onnxd.load(folder, "openvino") for _ in range(2)]
        for model in models:
            model.run({{"x": x}})

        from onnxd.runtime.openvino_threads import turns
        with turns():
            thread = threading.Thread(target=models[0].run, args=[{{"x": x}}])
            thread.start()
            thread.join({0.3 if first else 30})
            has_waited = thread.is_alive()
        thread.join()
        print("waited:", has_waited, "left:", os.environ.get("ONEDNN_PRIMITIVE_CACHE_CAPACITY"))""")
    assert any("create:cache_miss" in line for line in printed)
    assert any("create:cache_hit" in line for line in printed) == (first == USE)
    assert f"waited: {bool(first)} left: None" in printed
