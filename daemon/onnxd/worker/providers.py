"""Prove that a provider computes here. Being listed as available proves nothing."""

from __future__ import annotations

import ctypes
import os
import platform
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

from onnxd import runtime
from onnxd.messages import CheckProvider, ProviderFacts, Session, StageError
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
}


def _cpu(_: Session) -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    relevant = {"avx2", "avx512f", "avx512_vnni", "avx_vnni", "amx_int8", "asimddp", "i8mm"}
    return {
        "name": names[0] if names else platform.processor(),
        "machine": platform.machine(),
        "cores": len(os.sched_getaffinity(0)) if lines else os.cpu_count(),
        "features": sorted(runtime.cpu_features() & relevant),
    }


def _gpu(session: Session) -> dict[str, Any]:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise StageError(
            "provider-unavailable",
            "no NVIDIA driver is installed (libcuda.so.1 was not found)",
            "On a machine with an NVIDIA GPU, install a driver for CUDA 13 and check `nvidia-smi`.",
        ) from None
    device, version = ctypes.c_int(), ctypes.c_int()
    index = int(session.provider_options.get("device_id", 0))
    if status := driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), index):
        raise StageError(
            "provider-unavailable",
            f"the NVIDIA driver finds no GPU {index} (CUDA error {status})",
            "Check `nvidia-smi`, CUDA_VISIBLE_DEVICES, and that this user may open /dev/nvidia*.",
        )
    name = ctypes.create_string_buffer(256)
    driver.cuDeviceGetName(name, len(name), device)
    driver.cuDriverGetVersion(ctypes.byref(version))
    return {"name": name.value.decode(), "driver_cuda_version": version.value}


_HARDWARE: dict[str, Callable[[Session], dict[str, Any]]] = {runtime.CPU: _cpu, runtime.CUDA: _gpu}


def check_provider(request: CheckProvider) -> ProviderFacts:
    name = request.session.provider
    if name not in ort.get_available_providers():
        raise StageError("provider-unavailable", f"this runtime has no {name}", _MENDS[name])
    hardware = _HARDWARE[name](request.session)
    with (
        explained("provider-unavailable", "it cannot run a test graph", _MENDS[name]),
        tempfile.TemporaryDirectory() as scratch,
    ):
        path = Path(scratch, "probe.onnx")
        onnx.save(onnx.parser.parse_model(_GRAPH), path)
        model = sessions.open_model(path, request.session, sessions.recording_placement())
        if set(sessions.placement(model)) != {name}:
            raise RuntimeError(f"the nodes ran on {', '.join(sessions.placement(model))}")
        x = np.arange(16, dtype=np.float32).reshape(1, 1, 4, 4)
        np.testing.assert_allclose(model.run({"x": x})["y"], 2 * x @ x, rtol=1e-2)
    return ProviderFacts(hardware, sessions.versions())
