"""Prove that a provider computes here. Being listed as available proves nothing."""

import os
import pkgutil
import platform
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

from onnxd import runtime
from onnxd.catalog.providers import provider_of, runs_on_cpu
from onnxd.messages import CheckProvider, ProviderFacts, Session, StageError
from onnxd.runtime.openvino_library import import_openvino
from onnxd.worker import sessions
from onnxd.worker.errors import explained

# The hardware, and the versions of libraries.
Description = tuple[dict[str, Any], dict[str, str]]
# A node each for cuDNN, for cuBLAS and for the runtime's own kernels, which not every GPU can run.
_TEST_GRAPH = """
<ir_version: 8, opset_import: ["": 17]>
probe (float[1,1,4,4] x) => (float[1,1,4,4] y) <float[1,1,1,1] w = {2}> {
    doubled = Conv(x, w)
    product = MatMul(doubled, x)
    y = Sub(product, x)
}
"""
_NO_GPU_HINT = (
    "On a machine with an NVIDIA GPU, install a driver for CUDA 13. Check `nvidia-smi`, "
    "CUDA_VISIBLE_DEVICES, and that this user may open /dev/nvidia*."
)


def describe_cpu(session: Session) -> Description:
    relevant = {"avx2", "avx512f", "avx512_vnni", "avx_vnni", "amx_int8", "asimddp", "i8mm"}
    return {
        "name": runtime.hardware_name(asdict(session)),
        "machine": platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "features": sorted(runtime.cpu_features() & relevant),
    }, {}


def describe_openvino(session: Session) -> Description:
    try:
        release = import_openvino().__version__.partition("-")[0]
        hardware, _ = describe_cpu(session)
    except runtime.UnavailableError as error:
        message = str(error).removesuffix(".")
        raise StageError("provider-unavailable", message, provider_of(session).hint) from None
    if not runs_on_cpu(session):
        return {"name": hardware["name"]}, {"openvino": release}
    # Not among the CPU provider's features, where it would make every version stale.
    hardware["features"] += sorted(runtime.cpu_features() & {"avx512_bf16"})
    return hardware, {"openvino": release}


def describe_gpu(session: Session) -> Description:
    try:
        gpu = sessions.gpu_of(session)
    except runtime.UnavailableError as error:
        raise StageError("provider-unavailable", str(error), _NO_GPU_HINT) from None
    return {"name": gpu.name(), "driver_cuda_version": gpu.driver_version()}, {}


def describe(session: Session) -> Description:
    probe = pkgutil.resolve_name(f"{__package__}.{provider_of(session).probe}")
    hardware, versions = probe(session)
    return hardware, sessions.versions() | versions


def check_provider(request: CheckProvider) -> ProviderFacts:
    provider, name = provider_of(request.session), request.session.provider
    available = ort.get_available_providers()
    if provider.on_onnxruntime and name not in available:
        message = f"its runtime has no {name}, only {', '.join(available)}"
        raise StageError("provider-unavailable", message, provider.hint)
    hardware, versions = describe(request.session)
    with (
        explained("provider-unavailable", "it cannot run a test graph", provider.hint),
        tempfile.TemporaryDirectory() as scratch,
    ):
        path = Path(scratch, "probe.onnx")
        onnx.save(onnx.parser.parse_model(_TEST_GRAPH), path)
        model = sessions.open_model(
            path, request.session, runtime.OpenOptions(record_placement=True)
        )
        # The CPU and CUDA must take every node, and any other provider at least one node.
        placed = set(model.placement())
        if name not in placed or (not provider.compiles and len(placed) > 1):
            raise RuntimeError(f"the nodes ran on {', '.join(placed)}")
        x = np.arange(16, dtype=np.float32).reshape(1, 1, 4, 4)
        np.testing.assert_allclose(model.run({"x": x})["y"], 2 * x @ x - x, rtol=1e-2)
    return ProviderFacts(hardware, versions, *sessions.runtime_limits())
