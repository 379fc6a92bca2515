"""Native OpenVINO at its defaults: MODEL [CALIBRATION]. With that pickle, NNCF quantizes it first.

Each pickle on standard input is a key, with the feeds unless they were sent under that key before.
"""

import os
import pickle
import sys
from pathlib import Path

os.environ |= {"CI": "true", "NNCF_CI": "1"}  # No telemetry.
answers = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)

import nncf  # noqa: E402
import openvino  # noqa: E402

model = openvino.Core().read_model(sys.argv[1])
if sys.argv[2:]:
    samples = pickle.loads(Path(sys.argv[2]).read_bytes())
    has_layer_norm = any(op.type_info.name == "MVN" for op in model.get_ops())
    kind = nncf.ModelType.TRANSFORMER if has_layer_norm else None
    model = nncf.quantize(model, nncf.Dataset(samples), model_type=kind, subset_size=len(samples))
compiled, known = openvino.compile_model(model, "CPU", {"PERFORMANCE_HINT": "LATENCY"}), {}
while sys.stdin.buffer.peek():
    key, feeds = pickle.load(sys.stdin.buffer)
    known[key] = feeds or known[key]
    outputs = compiled(known[key], share_inputs=True, share_outputs=True)
    pickle.dump({"output": outputs[0]} if feeds else None, answers)
    answers.flush()
