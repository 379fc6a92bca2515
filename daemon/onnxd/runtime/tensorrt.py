"""Run a TensorRT engine, and on CUDA the shapes that it was not built for."""

import ctypes
import importlib.util
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .cuda import CUDA, CudaEngine, device_id
from .engine import UnavailableError
from .ort_engine import Providers

TENSORRT = "TensorrtExecutionProvider"


def tensorrt_version() -> int:
    """Load TensorRT 10, from pip's package or else from the system."""
    package = importlib.util.find_spec("tensorrt_libs")
    folder = Path(package.origin).parent if package and package.origin else Path()
    try:
        core = ctypes.CDLL(str(folder / "libnvinfer.so.10"))
        ctypes.CDLL(str(folder / "libnvonnxparser.so.10"))
        # The provider opens the plugins by name alone, and would go on without them.
        ctypes.CDLL(str(folder / "libnvinfer_plugin.so.10"))
    except OSError as error:
        raise UnavailableError(f"TensorRT 10 is not installed ({error})") from None
    return int(core.getInferLibVersion())


def _fits(inputs: Mapping[str, Any], ranges: Mapping[str, Any]) -> bool:
    """`ranges` has the least and the greatest shape of each input."""
    for name, (least, greatest) in ranges.items():
        shape = np.shape(inputs.get(name, ()))
        if not all(low <= n <= high for low, n, high in zip(least, shape, greatest, strict=False)):
            return False
    return True


class TensorrtEngine(CudaEngine):
    def _unmet_requirement(self) -> str | None:
        requires = self._requires
        if "tensorrt" in requires and requires["tensorrt"] != tensorrt_version():
            return f"TensorRT {requires['tensorrt']}"
        if "gpu" in requires and requires["gpu"] != self.hardware_name(self.settings):
            return f"an {requires['gpu']}"
        return super()._unmet_requirement()

    def _providers(self) -> Providers:
        providers = super()._providers()
        tensorrt_version()  # Loads the libraries.
        return [*providers, (CUDA, {"device_id": str(device_id(self.settings))})]

    def _engine_for(self, inputs: Mapping[str, Any]) -> CudaEngine:
        ranges = self._requires.get("shapes", {})
        if _fits(inputs, ranges):
            return super()._engine_for(inputs)
        return self._fall_back(self.graph, f"Shapes outside the TensorRT engine's {ranges}")
