"""An Olive workflow on a plain export: MODEL.onnx OUTPUT_FOLDER [CALIBRATION.npz].

Dynamic int8 for products; with calibration data, static int8. Both use 7-bit weights per channel,
the setting that keeps them from saturating.
"""

import sys
from pathlib import Path

import numpy as np
from olive.data.registry import Registry
from olive.workflows import run

source, output, *calibration = sys.argv[1:]
quantize = {"per_channel": True, "reduce_range": True, "quant_preprocess": False}
workflow = {
    "input_model": {"type": "ONNXModel", "model_path": source},
    "output_dir": output,
    "cache_dir": str(Path(output, "cache")),
    "log_severity_level": 3,
}
if calibration:

    @Registry.register_dataloader()
    def rows(dataset, batch_size, **_):
        ((name, array),) = np.load(calibration[0]).items()
        return [({name: row[None]}, 0) for row in array]

    workflow["data_configs"] = [
        {"name": "rows", "dataloader_config": {"type": "rows", "batch_size": 1}}
    ]
    quantize |= {
        "type": "OnnxStaticQuantization",
        "data_config": "rows",
        "activation_type": "uint8",
    }
else:
    quantize |= {"type": "OnnxDynamicQuantization", "op_types_to_quantize": ["MatMul"]}
run(workflow | {"passes": {"quantize": quantize}})
