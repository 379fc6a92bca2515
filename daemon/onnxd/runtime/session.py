"""Open one graph with the settings that it was verified with."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import platform
import shutil
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

CPU = "CPUExecutionProvider"
# The key of the ONNX metadata that names the optional inputs, each with the number that fills it.
DEFAULTS = "onnxd.defaults"
Settings = Mapping[str, Any]
_LEVELS = {
    "disabled": ort.GraphOptimizationLevel.ORT_DISABLE_ALL,
    "basic": ort.GraphOptimizationLevel.ORT_ENABLE_BASIC,
    "extended": ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
    "all": ort.GraphOptimizationLevel.ORT_ENABLE_ALL,
}


class UnavailableError(RuntimeError):
    """The artifact does not exist, or this machine cannot run it as it was verified."""


def _cpu_info(*keys: str) -> str:
    """What Linux reports; empty elsewhere."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else ()
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(keys)), "")


def cpu_features() -> set[str]:
    return set(_cpu_info("flags", "Features").split())


def _release(version: str) -> list[int]:
    return [int(own) for own in version.split(".")[:2]]


def usual_threads() -> int:
    """The runtime's own choice, 0, is the host's cores, whatever a quota or affinity allows."""
    if "ORT_INTRA_OP_NUM_THREADS" in os.environ or not (own := Path("/proc/self/cgroup")).exists():
        return 0
    limits, group = (
        [len(os.sched_getaffinity(0))],
        Path(own.read_text().rpartition("::")[2].strip()),
    )
    for folder in (group, *group.parents):
        with contextlib.suppress(OSError, ValueError):  # No file, or "max".
            quota, period = Path(f"/sys/fs/cgroup{folder}/cpu.max").read_text().split()
            limits.append(-(-int(quota) // int(period)))
    return min(limits) * (min(limits) < (os.cpu_count() or 0))


class Device:
    """What a provider computes on: the processor, unless DEVICES has a class for it."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.requires = settings, settings["requires"]

    def name(self) -> str:
        return _cpu_info("model name") or platform.processor()

    def mismatch(self) -> str | None:
        """What the artifact was built for, if this hardware is not that."""
        if self.requires.get("machine", platform.machine()) != platform.machine():
            return f"{self.requires['machine']} processors"
        least, own = self.requires.get("min_onnxruntime", "0"), ort.__version__
        if _release(own) < _release(least):
            return f"ONNX Runtime {least} or later"
        if self.requires.get("onnxruntime", own) != own:
            return f"ONNX Runtime {self.requires['onnxruntime']}"
        for feature, needed in self.requires.get("cpu_features", {}).items():
            if (feature in cpu_features()) != needed:
                return f"a processor {'with' if needed else 'without'} {feature}"
        return None

    def place(self) -> tuple[str, int]:
        """Where its arrays lie, as the runtime names it."""
        return "cpu", 0

    def providers(self, options: dict[str, str]) -> list[tuple[str, dict[str, str]]]:
        return [(self.settings["provider"], options)]

    def run(self, model: Model, inputs: Mapping[str, Any], device_outputs: bool) -> dict[str, Any]:
        if device_outputs:
            self.transfers()
        return dict(zip(model.outputs, model.session.run(model.outputs, inputs), strict=True))

    def transfers(self) -> Any:
        raise UnavailableError("Device arrays and pinned memory need a GPU's artifact.")

    def open(self, path: Path, options: Any, more: Mapping[str, str]) -> Any:
        settings = self.settings
        if built_for := self.mismatch():
            mend = 'Run onnxd on this hardware, or use load("portable").'
            raise UnavailableError(f"The artifact is for {built_for}. {mend}")
        if settings["provider"] not in ort.get_available_providers():
            raise UnavailableError(f"This build of ONNX Runtime has no {settings['provider']}.")
        providers = self.providers({**settings["provider_options"], **more})
        options = options or ort.SessionOptions()
        options.log_severity_level = 3
        options.graph_optimization_level = _LEVELS[settings["optimization"]]
        options.intra_op_num_threads = settings["threads"] or usual_threads()
        for key, value in settings["config"].items():
            options.add_session_config_entry(key, value)
        for library in settings["libraries"]:
            options.register_custom_ops_library(str(Path(library).absolute()))
        session = ort.InferenceSession(str(path), options, providers, enable_fallback=False)
        # A provider whose libraries are missing is dropped with only a log line.
        for name, _ in providers:
            if name not in session.get_providers():
                raise UnavailableError(
                    f"{name} did not start: its libraries or device are missing."
                )
        return session


DEVICES: dict[str, type[Device]] = {}


def _device(settings: Settings) -> Device:
    return DEVICES.get(settings["provider"], Device)(settings)


def hardware_name(settings: Settings) -> str:
    return _device(settings).name()


def open_session(path: Path, settings: Settings, options: Any = None, **more: str) -> Any:
    """Create a session on the provider in `settings`, or raise. It never falls back."""
    return _device(settings).open(path, options, more)


def with_defaults(
    inputs: Mapping[str, Any], ports: Sequence[Any], defaults: Mapping[str, int]
) -> dict[str, Any]:
    """An optional input that is left out takes its sizes from the inputs that were given."""
    given = [port for port in ports if port.name in inputs]
    sizes = {d: n for p in given for d, n in zip(p.shape, np.shape(inputs[p.name]), strict=False)}
    return dict(inputs) | {
        port.name: np.full([sizes.get(d, d) for d in port.shape], defaults[port.name], np.int64)
        for port in ports
        if given and port.name in defaults and port.name not in inputs
    }


class Model:
    """A loaded artifact. `inputs` and `outputs` are names; `provider` is the artifact's name."""

    def __init__(
        self, path: Path, settings: Settings, provider: str = "", options: Any = None
    ) -> None:
        self.path, self.settings, self.provider = path, settings, provider
        self.cache: Path | None = None
        # The version's folder, and what its manifest says of the task's method.
        self.root, self.serving = path.parent.parent, dict[str, Any]()
        self.device, self._options = _device(settings), options
        self._graphs: dict[str, Model] = {}
        self.open()

    def open(self) -> None:
        """Start the sessions whose failure `load` must see."""
        _ = self.session

    @functools.cached_property
    def session(self) -> Any:
        more = {}
        if option := self.settings["cache_option"]:
            # A copy, because a provider may write to its cache, and a version never changes.
            scratch = tempfile.mkdtemp(prefix="onnxd-")
            weakref.finalize(self, shutil.rmtree, scratch)
            self.cache = Path(shutil.copytree(self.path.parent / "cache", Path(scratch, "cache")))
            more[option] = str(self.cache)
        return self.device.open(self.path, self._options, more)

    @functools.cached_property
    def inputs(self) -> list[str]:
        return [port.name for port in self.session.get_inputs()]

    @functools.cached_property
    def outputs(self) -> list[str]:
        return [port.name for port in self.session.get_outputs()]

    @functools.cached_property
    def metadata(self) -> dict[str, str]:
        return dict(self.session.get_modelmeta().custom_metadata_map)

    @functools.cached_property
    def defaults(self) -> dict[str, int]:
        return dict(json.loads(self.metadata.get(DEFAULTS, "{}")))

    @functools.cached_property
    def _doubles(self) -> list[str]:
        return [port.name for port in self.session.get_inputs() if port.type == "tensor(double)"]

    def run(self, inputs: Mapping[str, Any], device_outputs: bool = False) -> dict[str, Any]:
        """Outputs by name. On a GPU, inputs may be device arrays, and on request outputs are."""
        if self.defaults:
            inputs = with_defaults(inputs, self.session.get_inputs(), self.defaults)
        for name in self._doubles:
            if getattr(inputs.get(name), "dtype", None) == np.float32:
                inputs = {**inputs, name: inputs[name].astype(np.float64)}
        return self.device.run(self, inputs, device_outputs)

    def graph(self, role: str) -> Model:
        """A graph of the same artifact, such as "encoder", opened on first use."""
        if role == self.path.stem:
            return self
        if role not in self._graphs:
            path = self.path.with_stem(role)
            path = path if path.exists() else path.with_suffix(".onnx")
            self._graphs[role] = Model(path, self.settings, self.provider)
        return self._graphs[role]

    def pinned(self, shape: Sequence[int], dtype: Any = np.float32) -> Any:
        """An empty array in pinned memory. Filled and passed to `run`, it saves a copy."""
        return self.device.transfers().pinned(shape, dtype)

    def to_device(self, array: Any) -> Any:
        """A copy of a host array on the model's GPU."""
        return self.device.transfers().to_device(array)


# By task, the class with its methods.
MODELS: dict[str, type[Model]] = {}
