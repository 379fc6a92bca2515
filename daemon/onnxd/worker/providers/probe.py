"""Prove that a provider computes here. Being listed as available proves nothing."""

from __future__ import annotations

import os
import platform
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

from onnxd import runtime
from onnxd.messages import OPENVINO, CheckProvider, ProviderFacts, Session, StageError
from onnxd.worker import sessions
from onnxd.worker.errors import explained

# A convolution and a product, so that cuDNN and cuBLAS both have to load.
_GRAPH = """
<ir_version: 8, opset_import: ["": 17]>
probe (float[1,1,4,4] x) => (float[1,1,4,4] y) <float[1,1,1,1] w = {2}> {
    doubled = Conv(x, w)
    y = MatMul(doubled, x)
}
"""
_MENDS = {
    runtime.CPU: "Reinstall ONNX Runtime: only one onnxruntime package may be installed.",
    runtime.CUDA: "CUDA needs onnxruntime-gpu, a driver for CUDA 13, and CUDA 13 with cuDNN 9 "
    "(PyTorch's Linux wheels bring both). Check `nvidia-smi` and [providers.cuda] options.",
    runtime.TENSORRT: 'TensorRT needs working CUDA and TensorRT 10: install onnxd\'s "tensorrt" '
    "extra, or put libnvinfer.so.10 on the library path.",
    OPENVINO: "Make an environment with `pip install onnx onnxruntime-openvino`, and name its "
    "interpreter as `python` in the provider's table.",
}
_MEND = "Check `name` and `options` in its table, and set `python` to an environment that has it."
_NO_GPU = (
    "On a machine with an NVIDIA GPU, install a driver for CUDA 13. Check `nvidia-smi`, "
    "CUDA_VISIBLE_DEVICES, and that this user may open /dev/nvidia*."
)


def _cpu(session: Session) -> dict[str, Any]:
    relevant = {"avx2", "avx512f", "avx512_vnni", "avx_vnni", "amx_int8", "asimddp", "i8mm"}
    return {
        "name": runtime.hardware_name(asdict(session)),
        "machine": platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "features": sorted(runtime.cpu_features() & relevant),
    }


def hardware(session: Session) -> dict[str, Any]:
    if not session.on_gpu:
        return _cpu(session)
    try:
        gpu = sessions.gpu_of(session)
    except runtime.UnavailableError as error:
        raise StageError("provider-unavailable", str(error), _NO_GPU) from None
    return {"name": gpu.name(), "driver_cuda_version": gpu.driver_version()}


def check_provider(request: CheckProvider) -> ProviderFacts:
    name, versions = request.session.provider, sessions.versions()
    mend = _MENDS.get(name, _MEND)
    if name not in (available := ort.get_available_providers()):
        message = f"its runtime has no {name}, only {', '.join(available)}"
        raise StageError("provider-unavailable", message, mend)
    if name == runtime.TENSORRT:
        try:
            versions["tensorrt"] = str(runtime.tensorrt_version())
        except runtime.UnavailableError as error:
            raise StageError("provider-unavailable", str(error), mend) from None
    found = hardware(request.session)
    with (
        explained("provider-unavailable", "it cannot run a test graph", mend),
        tempfile.TemporaryDirectory() as scratch,
    ):
        path = Path(scratch, "probe.onnx")
        onnx.save(onnx.parser.parse_model(_GRAPH), path)
        model = sessions.open_model(path, request.session, sessions.recording_placement())
        # The CPU and CUDA take every operator; any other must take at least one.
        placed = set(sessions.placement(model))
        if name not in placed or (name == runtime.CUDA and len(placed) > 1):
            raise RuntimeError(f"the nodes ran on {', '.join(placed)}")
        x = np.arange(16, dtype=np.float32).reshape(1, 1, 4, 4)
        np.testing.assert_allclose(model.run({"x": x})["y"], 2 * x @ x, rtol=1e-2)
    return ProviderFacts(found, versions, *sessions.runtime_limits())
