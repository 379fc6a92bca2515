"""Run this model with the settings that it was verified and timed with.

    import run
    model = run.load()                     # or load("cpu"), load("cuda"), load("portable")
    outputs = model.run({"input": array})  # a dict of outputs by name

Needs only numpy and onnxruntime. `python run.py` lists the inputs, outputs and artifacts.
"""

from __future__ import annotations

import json
import os
import platform
import threading
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime as ort

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
MOST_BOUND_SHAPES = 8
_LEVELS = {
    "disabled": ort.GraphOptimizationLevel.ORT_DISABLE_ALL,
    "basic": ort.GraphOptimizationLevel.ORT_ENABLE_BASIC,
    "extended": ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
    "all": ort.GraphOptimizationLevel.ORT_ENABLE_ALL,
}


class UnavailableError(RuntimeError):
    """The artifact does not exist, or this machine cannot run it as it was verified."""


def cpu_features() -> set[str]:
    """The instruction sets that Linux reports; empty elsewhere."""
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else ():
        if line.startswith(("flags", "Features")):
            return set(line.partition(":")[2].split())
    return set()


def _check_hardware(requires: Mapping[str, Any]) -> None:
    mend = 'Run onnxd on this hardware, or use load("portable").'
    if requires.get("machine", platform.machine()) != platform.machine():
        raise UnavailableError(f"The artifact is for {requires['machine']} processors. {mend}")
    for feature, needed in requires.get("cpu_features", {}).items():
        if (feature in cpu_features()) != needed:
            kind = "with" if needed else "without"
            raise UnavailableError(f"The artifact is for a processor {kind} {feature}. {mend}")


def open_session(path: Path, settings: Mapping[str, Any], options: Any = None) -> Any:
    """Create a session on the provider in `settings`, or raise. It never falls back."""
    _check_hardware(settings["requires"])
    provider = settings["provider"]
    if provider not in ort.get_available_providers():
        raise UnavailableError(f"This build of ONNX Runtime has no {provider}.")
    if provider == CUDA:
        ort.preload_dlls()  # Finds the CUDA and cuDNN libraries that pip installed.
    options = options or ort.SessionOptions()
    options.log_severity_level = 3
    options.graph_optimization_level = _LEVELS[settings["optimization"]]
    options.intra_op_num_threads = settings["threads"]
    for key, value in settings["config"].items():
        options.add_session_config_entry(key, value)
    for library in settings["libraries"]:
        options.register_custom_ops_library(str(Path(library).absolute()))
    providers = [(provider, dict(settings["provider_options"]))]
    session = ort.InferenceSession(str(path), options, providers, enable_fallback=False)
    # A provider whose libraries are missing is dropped with only a log line.
    if session.get_providers()[0] != provider:
        raise UnavailableError(f"{provider} did not start: its libraries or device are missing.")
    return session


class _Buffers:
    """Fixed buffers for one set of input shapes, which a CUDA graph needs in order to replay."""

    def __init__(
        self, model: Model, inputs: Mapping[str, Any], outputs: Mapping[str, Any], graph: int
    ) -> None:
        def on_device(arrays: Mapping[str, Any]) -> dict[str, Any]:
            copy = ort.OrtValue.ortvalue_from_numpy
            return {name: copy(np.array(a, order="C"), *model.device) for name, a in arrays.items()}

        self.session = model.session
        self.inputs, self.outputs = on_device(inputs), on_device(outputs)
        self.binding = self.session.io_binding()
        for name, value in self.inputs.items():
            self.binding.bind_ortvalue_input(name, value)
        for name, value in self.outputs.items():
            self.binding.bind_ortvalue_output(name, value)
        self.options = _graph_options(graph)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        for name, value in self.inputs.items():
            value.update_inplace(np.asarray(inputs[name], order="C"))
        self.session.run_with_iobinding(self.binding, self.options)
        # From a device numpy() is a copy; on the host it is a view that the next call overwrites.
        return {
            name: value.numpy().copy() if value.device_name() == "cpu" else value.numpy()
            for name, value in self.outputs.items()
        }


def _graph_options(graph: int) -> Any:
    options = ort.RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(graph))
    return options


class Model:
    """A loaded artifact. `inputs` and `outputs` are names; `provider` is the artifact's name."""

    def __init__(
        self, path: Path, settings: Mapping[str, Any], provider: str = "", options: Any = None
    ) -> None:
        self.path, self.settings, self.provider = path, settings, provider
        self.session = open_session(path, settings, options)
        self.inputs = [port.name for port in self.session.get_inputs()]
        self.outputs = [port.name for port in self.session.get_outputs()]
        index = int(settings["provider_options"].get("device_id", 0))
        self.device = ("cuda" if settings["provider"] == CUDA else "cpu", index)
        self._bind = settings["bind_buffers"]
        self._bound: dict[object, _Buffers] = {}
        self._lock = threading.Lock()

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        if not self._bind:
            return dict(zip(self.outputs, self.session.run(self.outputs, inputs), strict=True))
        arrays = {name: np.asarray(value) for name, value in inputs.items()}
        key = tuple((name, a.dtype, a.shape) for name, a in sorted(arrays.items()))
        with self._lock:
            if key in self._bound:
                return self._bound[key].run(arrays)
            # Graph -1 is an ordinary run, which also shows the shapes of the outputs.
            values = self.session.run(self.outputs, arrays, _graph_options(-1))
            outputs = dict(zip(self.outputs, values, strict=True))
            if len(self._bound) < MOST_BOUND_SHAPES:
                self._bound[key] = _Buffers(self, arrays, outputs, len(self._bound) + 1)
            return outputs


def load(
    provider: str | None = None,
    *,
    folder: str | os.PathLike[str] | None = None,
    format: str = "onnx",
) -> Model:
    """Load a provider's artifact, or with no provider the fastest one that works here.

    `format="ort"` loads model.ort. A kept variant is named as its folder: "variants/cpu/fused".
    """
    # Resolved once, so that a `latest` link that moves cannot mix two versions.
    root = Path(folder).resolve() if folder else _FOLDER
    manifest = json.loads((root / "manifest.json").read_bytes())
    if provider is None:
        *faster, last = manifest["preference"]
        for name in faster:
            try:
                return load(name, folder=root, format=format)
            except UnavailableError as error:
                warnings.warn(f'Not using "{name}": {error}', RuntimeWarning, stacklevel=2)
        return load(last, folder=root, format=format)
    artifacts = manifest["artifacts"]
    if provider not in artifacts:
        raise UnavailableError(f'No "{provider}" artifact here; there is {", ".join(artifacts)}.')
    files, settings = artifacts[provider]["files"], artifacts[provider]["session"]
    if format not in files:
        raise UnavailableError(f'The "{provider}" artifact has no .{format} file.')
    libraries = [root / library for library in settings["libraries"]]
    return Model(root / files[format], {**settings, "libraries": libraries}, provider)


_FOLDER = Path(__file__).resolve().parent

if __name__ == "__main__":
    _manifest = json.loads((_FOLDER / "manifest.json").read_bytes())
    print(f"{_manifest['model']}, version {_manifest['version']}")
    for _side in ("inputs", "outputs"):
        for _port in _manifest[_side]:
            print(f"{_side[:-1]:9}{_port['name']}: {_port['type']} {_port['shape']}")
    for _name, _artifact in _manifest["artifacts"].items():
        print(f"artifact {_name}: {_artifact['variant']}")
