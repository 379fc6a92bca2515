"""Other tools' versions of a model, each as a function from feeds to outputs."""

import os
import pickle
import subprocess
from types import SimpleNamespace

from harness import PEERS, peer_python
from onnxd.messages import Session
from onnxd.worker import sessions


def _opened(path):
    model = sessions.open_model(path, Session())
    return lambda feeds: model.run({key: feeds[key] for key in model.inputs})


def exported_by(name, output, *arguments):
    """Export and quantize with Olive or Optimum, in that tool's environment."""
    quiet = {"OLIVE_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1"}
    command = [peer_python(name), PEERS / f"{name}_int8.py", *arguments]
    subprocess.run(command, env=os.environ | quiet, capture_output=True, check=True)
    return _opened(output / "model.onnx")


def runtime_int8(plain, scratch, calibration, is_static):
    """ONNX Runtime's own quantizer, per channel and with a reduced range."""
    from onnxruntime import quantization

    prepared, made = scratch / "prepared.onnx", scratch / "int8.onnx"
    quantization.quant_pre_process(plain, prepared, skip_symbolic_shape=True)
    options = {"per_channel": True, "reduce_range": True}
    if is_static:
        reader = SimpleNamespace(get_next=iter([*calibration, None]).__next__)
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(prepared, made, reader, activation_type=unsigned, **options)
    else:
        quantization.quantize_dynamic(prepared, made, **options)
    return _opened(made)


def openvino(plain, scratch, calibration=None):
    """Native OpenVINO in a subprocess. Repeated feeds, and their outputs, skip the pipe."""
    command, seen = [peer_python("openvino"), PEERS / "openvino_serve.py", plain], {}
    if calibration:
        command.append(scratch / "calibration.pickle")
        command[-1].write_bytes(pickle.dumps(calibration))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    server = subprocess.Popen(command, **pipes)

    def run(feeds):
        pickle.dump((id(feeds), None if id(feeds) in seen else feeds), server.stdin)
        seen[id(feeds)] = feeds
        server.stdin.flush()
        return pickle.load(server.stdout)

    return run
