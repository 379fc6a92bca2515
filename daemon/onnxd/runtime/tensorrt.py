"""Run a TensorRT engine, and on CUDA the shapes that it was not built for."""

import ctypes
import importlib.util
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from onnxd.runtime.cuda import CUDA, CudaDevice, device_id
from onnxd.runtime.session import DEVICES, Model, UnavailableError

TENSORRT = "TensorrtExecutionProvider"


def tensorrt_version() -> int:
    """Load TensorRT 10, from pip's package or else from the system."""
    package = importlib.util.find_spec("tensorrt_libs")
    folder = Path(package.origin).parent if package and package.origin else Path()
    try:
        # The provider opens the plugins by name alone, and would go on without them.
        parts = ("infer", "onnxparser", "infer_plugin")
        core, *_ = (ctypes.CDLL(str(folder / f"libnv{n}.so.10")) for n in parts)
    except OSError as error:
        raise UnavailableError(f"TensorRT 10 is not installed ({error})") from None
    return int(core.getInferLibVersion())


class TensorrtDevice(CudaDevice):
    def mismatch(self) -> str | None:
        if "tensorrt" in self.requires and self.requires["tensorrt"] != tensorrt_version():
            return f"TensorRT {self.requires['tensorrt']}"
        if "gpu" in self.requires and self.requires["gpu"] != self.name():
            return f"an {self.requires['gpu']}"
        return super().mismatch()

    def providers(self, options: dict[str, str]) -> list[tuple[str, dict[str, str]]]:
        own = super().providers(options)
        tensorrt_version()
        return [*own, (CUDA, {"device_id": str(device_id(self.settings))})]

    def run(self, model: Model, inputs: Mapping[str, Any], device_outputs: bool) -> dict[str, Any]:
        ranges = self.requires.get("shapes", {})
        if all(
            low <= size <= high
            for name, (lows, highs) in ranges.items()
            for low, size, high in zip(lows, np.shape(inputs.get(name, ())), highs, strict=False)
        ):
            return super().run(model, inputs, device_outputs)
        why = f"Shapes outside the TensorRT engine's {ranges}"
        return self.fallback(model.path, why).run(inputs, device_outputs)


DEVICES[TENSORRT] = TensorrtDevice
