"""Quantize with NNCF at its defaults: MODEL CALIBRATION_PICKLE OUTPUT_XML."""

import os
import pickle
import sys
from pathlib import Path

# No telemetry.
os.environ |= {"CI": "true", "NNCF_CI": "1"}
sys.modules["openvino_telemetry"] = None

import nncf  # noqa: E402
import openvino  # noqa: E402

model = openvino.Core().read_model(sys.argv[1])
samples = pickle.loads(Path(sys.argv[2]).read_bytes())
has_layer_norm = any(op.type_info.name == "MVN" for op in model.get_ops())
kind = nncf.ModelType.TRANSFORMER if has_layer_norm else None
model = nncf.quantize(model, nncf.Dataset(samples), model_type=kind, subset_size=len(samples))
openvino.save_model(model, sys.argv[3], compress_to_fp16=False)
