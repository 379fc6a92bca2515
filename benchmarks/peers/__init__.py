"""Other tools' versions of a model, each as a function from feeds to outputs."""

import os
import pickle
import subprocess
from types import SimpleNamespace

from harness import PEERS, peer_python
from onnxd.messages import Session
from onnxd.runtime.openvino_library import import_openvino
from onnxd.worker import sessions


def _opened(path):
    """In a bare session, so that none of onnxd's code is timed."""
    model = sessions.open_model(path, Session())
    call = model.engine.bare_call()
    return lambda feeds: dict(zip(model.outputs, call(feeds), strict=True))


def exported_by(name, output, *arguments):
    """Export and quantize with Olive or Optimum, in that tool's environment."""
    quiet = {"OLIVE_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1"}
    command = [peer_python(name), PEERS / f"{name}_int8.py", *arguments]
    subprocess.run(command, env=os.environ | quiet, capture_output=True, check=True)
    model = sessions.open_model(output / "model.onnx", Session())
    return lambda feeds: model.run({key: feeds[key] for key in model.inputs})


def runtime_int8(plain, scratch, calibration, is_static):
    """ONNX Runtime's own quantizer, per channel and with a reduced range."""
    from onnxruntime import quantization

    prepared, made = scratch / "prepared.onnx", scratch / "int8.onnx"
    if made.exists():
        return _opened(made)
    quantization.quant_pre_process(plain, prepared, skip_symbolic_shape=True)
    options = {"per_channel": True, "reduce_range": True}
    if is_static:
        reader = SimpleNamespace(get_next=iter([*calibration, None]).__next__)
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(prepared, made, reader, activation_type=unsigned, **options)
    else:
        quantization.quantize_dynamic(prepared, made, **options)
    return _opened(made)


def openvino(path):
    """OpenVINO's own runtime at its defaults, with no copy of the inputs or the outputs."""
    compiled = import_openvino().Core().compile_model(path, "CPU", {"PERFORMANCE_HINT": "LATENCY"})
    request, name = compiled.create_infer_request(), compiled.outputs[0].any_name
    return lambda feeds: {name: request.infer(feeds, share_inputs=True, share_outputs=True)[0]}


def nncf(plain, scratch, calibration):
    samples, made = scratch / "calibration.pickle", scratch / "nncf.xml"
    if not made.exists():
        samples.write_bytes(pickle.dumps(calibration))
        command = [peer_python("openvino"), PEERS / "nncf_int8.py", plain, samples, made]
        subprocess.run(command, capture_output=True, check=True)
    return openvino(made)
