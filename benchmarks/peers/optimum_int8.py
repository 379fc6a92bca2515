"""Optimum's export and its documented dynamic int8: MODEL_FOLDER TASK OUTPUT_FOLDER."""

import platform
import shutil
import sys
from pathlib import Path

from optimum.exporters.onnx import main_export
from optimum.onnxruntime import AutoQuantizationConfig, ORTQuantizer

source, task, output = sys.argv[1], sys.argv[2], Path(sys.argv[3])
main_export(source, output / "float", task, library_name="transformers", do_validation=False)
preset = (
    AutoQuantizationConfig.arm64 if "arm" in platform.machine() else AutoQuantizationConfig.avx2
)
quantizer = ORTQuantizer.from_pretrained(output / "float")
quantizer.quantize(preset(is_static=False, per_channel=False), output / "int8")
shutil.move(output / "int8/model_quantized.onnx", output / "model.onnx")
