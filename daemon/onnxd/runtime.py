"""Run this model with the settings that it was verified and timed with.

    import run
    model = run.load()                     # or load("cpu"), load("cuda"), load("portable")
    outputs = model.run({"input": array})  # a dict of outputs by name

Needs only numpy and onnxruntime. `python run.py` lists the inputs, outputs and artifacts.
"""

from __future__ import annotations

import contextlib
import ctypes
import importlib.util
import json
import math
import os
import platform
import shutil
import tempfile
import threading
import warnings
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime as ort

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
TENSORRT = "TensorrtExecutionProvider"
MAX_GRAPHS = 8
MAX_PINNED_BYTES = 1 << 30
# Below this, the driver's own staging of a pageable array is as quick as ours.
_SMALL_BYTES = 1 << 16
_CHUNK_BYTES = 1 << 21
_COPY_THREADS = 4
# By GPU. A graph's capture is spoilt by almost any other call on that GPU.
_LOCKS: dict[int, threading.RLock] = {}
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


def hardware_name(settings: Mapping[str, Any]) -> str:
    if settings["provider"] in (CUDA, TENSORRT):
        return Gpu(device_id(settings)).name()
    return _cpu_info("model name") or platform.processor()


def tensorrt_version() -> int:
    """Load TensorRT 10, from pip's package or else from the system."""
    package = importlib.util.find_spec("tensorrt_libs")
    folder = Path(package.origin).parent if package and package.origin else Path()
    try:
        core, _ = (ctypes.CDLL(str(folder / f"libnv{n}.so.10")) for n in ("infer", "onnxparser"))
    except OSError as error:
        raise UnavailableError(f"TensorRT 10 is not installed ({error})") from None
    return int(core.getInferLibVersion())


def device_id(settings: Mapping[str, Any]) -> int:
    return int(settings["provider_options"].get("device_id", 0))


def _check_hardware(settings: Mapping[str, Any]) -> None:
    requires, mend = settings["requires"], 'Run onnxd on this hardware, or use load("portable").'
    if requires.get("machine", platform.machine()) != platform.machine():
        raise UnavailableError(f"The artifact is for {requires['machine']} processors. {mend}")
    for feature, needed in requires.get("cpu_features", {}).items():
        if (feature in cpu_features()) != needed:
            kind = "with" if needed else "without"
            raise UnavailableError(f"The artifact is for a processor {kind} {feature}. {mend}")
    if "tensorrt" in requires and requires["tensorrt"] != tensorrt_version():
        raise UnavailableError(f"The engine is for TensorRT {requires['tensorrt']}. {mend}")
    if "gpu" in requires and requires["gpu"] != Gpu(device_id(settings)).name():
        raise UnavailableError(f"The engine is for an {requires['gpu']}. {mend}")


def open_session(path: Path, settings: Mapping[str, Any], options: Any = None, **more: str) -> Any:
    """Create a session on the provider in `settings`, or raise. It never falls back."""
    _check_hardware(settings)
    provider = settings["provider"]
    if provider not in ort.get_available_providers():
        raise UnavailableError(f"This build of ONNX Runtime has no {provider}.")
    providers = [(provider, {**settings["provider_options"], **more})]
    if provider in (CUDA, TENSORRT):
        ort.preload_dlls()  # Finds the CUDA and cuDNN libraries that pip installed.
    if provider == TENSORRT:
        tensorrt_version()
        providers.append((CUDA, {"device_id": str(device_id(settings))}))
    options = options or ort.SessionOptions()
    options.log_severity_level = 3
    options.graph_optimization_level = _LEVELS[settings["optimization"]]
    options.intra_op_num_threads = settings["threads"]
    for key, value in settings["config"].items():
        options.add_session_config_entry(key, value)
    for library in settings["libraries"]:
        options.register_custom_ops_library(str(Path(library).absolute()))
    session = ort.InferenceSession(str(path), options, providers, enable_fallback=False)
    # A provider whose libraries are missing is dropped with only a log line.
    for name, _ in providers:
        if name not in session.get_providers():
            raise UnavailableError(f"{name} did not start: its libraries or device are missing.")
    return session


class Gpu:
    """The CUDA driver, for what the runtime's Python API lacks: pinned memory and queued copies."""

    kind = "cuda"

    def __init__(self, index: int) -> None:
        try:
            self._driver = ctypes.CDLL("libcuda.so.1")
        except OSError:
            raise UnavailableError("no NVIDIA driver is installed (no libcuda.so.1)") from None
        self.index, self._device, self._context = index, ctypes.c_int(), ctypes.c_void_p()
        find = self._driver.cuDeviceGet
        if status := self._driver.cuInit(0) or find(ctypes.byref(self._device), index):
            raise UnavailableError(f"the NVIDIA driver finds no GPU {index} (CUDA error {status})")
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(self._context), self._device)
        self.enter()
        self.stream = ctypes.c_void_p()
        self._call("cuStreamCreate", ctypes.byref(self.stream), 1)  # Apart from the default one.
        self._driver.cuMemcpyAsync.argtypes = [ctypes.c_void_p] * 4

    def _call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self._driver, function)(*arguments):
            text = ctypes.c_char_p(b"")
            self._driver.cuGetErrorString(status, ctypes.byref(text))
            raise RuntimeError(f"{function}: {(text.value or b'').decode()} (CUDA error {status})")

    def enter(self) -> None:
        self._call("cuCtxSetCurrent", self._context)

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        with _LOCKS.setdefault(self.index, threading.RLock()):
            self.enter()
            yield

    def name(self) -> str:
        name = ctypes.create_string_buffer(256)
        self._call("cuDeviceGetName", name, len(name), self._device)
        return name.value.decode()

    def driver_version(self) -> int:
        self._call("cuDriverGetVersion", ctypes.byref(version := ctypes.c_int()))
        return version.value

    def free_bytes(self) -> int:
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        self._call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
        return free.value

    def allocate(self, size: int, pinned: bool) -> int:
        function, address = "cuMemAllocHost_v2" if pinned else "cuMemAlloc_v2", ctypes.c_void_p()
        self._call(function, ctypes.byref(address), ctypes.c_size_t(size))
        return address.value or 0

    def free(self, address: int, pinned: bool) -> None:
        self.enter()
        self._call("cuMemFreeHost" if pinned else "cuMemFree_v2", ctypes.c_void_p(address))

    def is_pinned(self, address: int) -> bool:
        flags = ctypes.byref(ctypes.c_uint())
        return not self._driver.cuMemHostGetFlags(flags, ctypes.c_void_p(address))

    def copy(self, target: int, source: int, size: int) -> None:
        if size:
            self._call("cuMemcpyAsync", target, source, size, self.stream)

    def wait(self, every_stream: bool = False) -> None:
        if every_stream:
            self._call("cuCtxSynchronize")
        else:
            self._call("cuStreamSynchronize", self.stream)


class _Memory:
    """Blocks of pinned or device memory. Each is lent again once nothing refers to it."""

    def __init__(self, gpu: Gpu, pinned: bool) -> None:
        self.gpu, self.pinned, self.total = gpu, pinned, 0
        self.idle: dict[int, list[int]] = defaultdict(list)
        # Not at exit, when the driver may have gone first.
        weakref.finalize(self, self._release, gpu, pinned, self.idle).atexit = False

    @staticmethod
    def _release(gpu: Gpu, pinned: bool, idle: dict[int, list[int]]) -> None:
        for addresses in idle.values():
            while addresses:
                gpu.free(addresses.pop(), pinned)

    def take(self, needed: int) -> tuple[int, int]:
        size = max(1 << (needed - 1).bit_length(), 256)
        try:
            return self.idle[size].pop(), size
        except IndexError:
            if self.pinned and self.total + size > MAX_PINNED_BYTES:
                raise MemoryError(f"pinned arrays hold {self.total:,} bytes already") from None
            address = self.gpu.allocate(size, self.pinned)
            self.total += size
            return address, size


class _Block:
    _size = 0

    def __init__(self, memory: _Memory, shape: Sequence[int], dtype: Any) -> None:
        self._memory, self.shape, self.dtype = memory, tuple(shape), np.dtype(dtype)
        self.nbytes = math.prod(shape) * self.dtype.itemsize
        self.address, self._size = memory.take(self.nbytes)

    def __del__(self) -> None:
        if self._size:
            self._memory.idle[self._size].append(self.address)

    def _interface(self) -> dict[str, Any]:
        data = (self.address, False)
        return {"version": 3, "shape": self.shape, "typestr": self.dtype.str, "data": data}


class _Pinned(_Block):
    __array_interface__ = property(_Block._interface)


class DeviceArray(_Block):
    """An array on the GPU. `torch.as_tensor` and `cupy.asarray` take it without a copy."""

    __cuda_array_interface__ = property(_Block._interface)

    def numpy(self) -> Any:
        array, gpu = np.empty(self.shape, self.dtype), self._memory.gpu
        with gpu.turn():
            gpu.wait(every_stream=True)
            gpu.copy(array.ctypes.data, self.address, self.nbytes)
            gpu.wait()
        return array


class _Source:
    """One input, wherever it lies."""

    def __init__(self, name: str, value: Any) -> None:
        found = getattr(value, "__cuda_array_interface__", None)
        self.on_device = found is not None
        if found is None:
            self.array = np.asarray(value, order="C")  # Kept, so that its address stays good.
            found = self.array.__array_interface__
            if self.array.dtype.kind not in "biuf":
                raise TypeError(f'The input "{name}" must be an array of numbers.')
        elif found.get("strides") is not None:
            raise ValueError(f'The device array "{name}" must be contiguous.')
        self.address: int = found["data"][0]
        self.layout = tuple(found["shape"]), np.dtype(found["typestr"])


class _Graph(NamedTuple):
    """The fixed buffers of one set of input shapes."""

    binding: Any
    options: Any
    inputs: dict[str, DeviceArray]
    outputs: dict[str, DeviceArray]


class _Transfers:
    """Runs a session on buffers of our own, so that copies are pinned and graphs can replay."""

    def __init__(self, gpu: Gpu, replay: bool) -> None:
        self.gpu, self.replay = gpu, replay
        self.host, self.device = _Memory(gpu, pinned=True), _Memory(gpu, pinned=False)
        self.graphs: dict[object, _Graph | None] = {}
        self._copiers = ThreadPoolExecutor(_COPY_THREADS, "onnxd-copy")
        # Once the caller has had a device array, its kernels may still read a block that is idle.
        self._lent = False
        # The runtime captures its graphs again for each thread that it sees, and keeps them all.
        self._home, self._guests = threading.current_thread(), ThreadPoolExecutor(1, "onnxd-run")

    def run(self, model: Model, inputs: Mapping[str, Any], on_device: bool) -> dict[str, Any]:
        sources = {name: _Source(name, value) for name, value in inputs.items()}
        if threading.current_thread() is self._home:
            return self._run(model, sources, on_device)
        return self._guests.submit(self._run, model, sources, on_device).result()

    def _run(self, model: Model, sources: dict[str, _Source], on_device: bool) -> dict[str, Any]:
        key = frozenset((name, source.layout) for name, source in sources.items())
        staged: list[_Pinned] = []  # Lent until their copies have ended.
        with self.gpu.turn():
            if self._lent or any(source.on_device for source in sources.values()):
                self.gpu.wait(every_stream=True)
            self._lent |= on_device
            try:
                graph = self.graphs.get(key)
                fresh = ((n, DeviceArray(self.device, *s.layout)) for n, s in sources.items())
                inputs = graph.inputs if graph else dict(fresh)
                for name, source in sources.items():
                    self._upload(inputs[name], source, staged)
                if graph and self._replayed(model, key, graph):
                    outputs = graph.outputs
                else:
                    outputs = self._run_plainly(model, inputs)
                    if self.replay and key not in self.graphs and len(self.graphs) < MAX_GRAPHS:
                        bound = self._bind(model, inputs, outputs), _options(len(self.graphs))
                        self.graphs[key] = _Graph(*bound, inputs, outputs)
                return {name: self._download(array, on_device) for name, array in outputs.items()}
            finally:
                self.gpu.wait()

    def _replayed(self, model: Model, key: object, graph: _Graph) -> bool:
        try:
            model.session.run_with_iobinding(graph.binding, graph.options)
        except Exception as error:
            text = f"This shape now runs without a CUDA graph, whose capture failed: {error}"
            warnings.warn(text, RuntimeWarning, stacklevel=5)
            self.graphs[key] = None
            return False
        return True

    def to_device(self, source: _Source) -> DeviceArray:
        with self.gpu.turn():
            self.gpu.wait(every_stream=True)
            self._lent, target = True, DeviceArray(self.device, *source.layout)
            self.gpu.copy(target.address, source.address, target.nbytes)
            self.gpu.wait()
        return target

    def _bind(self, model: Model, inputs: dict[str, Any], outputs: dict[str, Any]) -> Any:
        binding, place = model.session.io_binding(), (self.gpu.kind, self.gpu.index)
        for bind, arrays in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
            for name, array in arrays.items():
                bind(name, *place, array.dtype.type, array.shape, array.address)
        for name in () if outputs else model.outputs:
            binding.bind_output(name, *place)
        return binding

    def _run_plainly(self, model: Model, inputs: dict[str, Any]) -> dict[str, Any]:
        self.gpu.wait()  # Binding reads at once any input that a node on the CPU needs.
        binding = self._bind(model, inputs, {})
        model.session.run_with_iobinding(binding, _options(-1))
        outputs = {}
        # Copied out of the runtime's arena, parts of which a replayed graph writes unasked.
        for name, value in zip(model.outputs, binding.get_outputs(), strict=True):
            kind = value.data_type()[len("tensor(") : -1]
            array = DeviceArray(self.device, value.shape(), "float32" if kind == "float" else kind)
            self.gpu.copy(array.address, array.nbytes and value.data_ptr(), array.nbytes)
            outputs[name] = array
        self.gpu.wait()
        return outputs

    def _upload(self, target: DeviceArray, source: _Source, staged: list[_Pinned]) -> None:
        size = target.nbytes
        direct = source.on_device or size < _SMALL_BYTES or self.gpu.is_pinned(source.address)
        if direct or (stage := self._pinned(target)) is None:
            self.gpu.copy(target.address, source.address, size)
            return
        staged.append(stage)

        def fill(start: int) -> tuple[int, int]:
            length = min(_CHUNK_BYTES, size - start)
            ctypes.memmove(stage.address + start, source.address + start, length)
            return start, length

        # One core copies far slower than the bus does. A chunk crosses while the next are filled.
        each: Any = self._copiers.map if size > _CHUNK_BYTES else map
        for start, length in each(fill, range(0, size, _CHUNK_BYTES)):
            self.gpu.copy(target.address + start, stage.address + start, length)

    def _pinned(self, like: DeviceArray) -> _Pinned | None:
        try:
            return _Pinned(self.host, like.shape, like.dtype)
        except MemoryError:
            return None

    def _download(self, source: DeviceArray, on_device: bool) -> Any:
        layout = source.shape, source.dtype
        block = DeviceArray(self.device, *layout) if on_device else self._pinned(source)
        if block is None:
            return source.numpy()
        self.gpu.copy(block.address, source.address, source.nbytes)
        return block if on_device else np.asarray(block)


def _options(graph: int) -> Any:
    """Graph -1 is an ordinary run. A replay is only queued: one wait follows its copies."""
    options = ort.RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(graph))
    if graph >= 0:
        options.add_run_config_entry("disable_synchronize_execution_providers", "1")
    return options


class Model:
    """A loaded artifact. `inputs` and `outputs` are names; `provider` is the artifact's name."""

    def __init__(
        self, path: Path, settings: Mapping[str, Any], provider: str = "", options: Any = None
    ) -> None:
        self.path, self.settings, self.provider = path, settings, provider
        self._transfers: _Transfers | None = None
        self._beyond: Model | None = None
        self.cache: Path | None = None
        more = {}
        if settings["pinned"]:
            replay = settings["provider_options"].get("enable_cuda_graph") == "1"
            self._transfers = _Transfers(Gpu(device_id(settings)), replay)
            more["user_compute_stream"] = str(self._transfers.gpu.stream.value)
        if settings["cache_option"]:
            # A copy, because a provider may write to its cache, and a version never changes.
            scratch = tempfile.mkdtemp(prefix="onnxd-")
            weakref.finalize(self, shutil.rmtree, scratch)
            self.cache = Path(shutil.copytree(path.parent / "cache", Path(scratch, "cache")))
            more[settings["cache_option"]] = str(self.cache)
        self.session = open_session(path, settings, options, **more)
        self.inputs = [port.name for port in self.session.get_inputs()]
        self.outputs = [port.name for port in self.session.get_outputs()]
        self._on_gpu = settings["provider"] in (CUDA, TENSORRT)
        self._ranges = settings["requires"].get("shapes", {})

    def run(self, inputs: Mapping[str, Any], device_outputs: bool = False) -> dict[str, Any]:
        """Outputs by name. On a GPU, inputs may be device arrays, and on request outputs are."""
        if self._ranges and not self._in_range(inputs):
            return self._without_engine().run(inputs, device_outputs)
        if device_outputs or self.settings["pinned"] or (self._on_gpu and _on_device(inputs)):
            return self._gpu_side().run(self, inputs, device_outputs)
        return dict(zip(self.outputs, self.session.run(self.outputs, inputs), strict=True))

    def pinned(self, shape: Sequence[int], dtype: Any = np.float32) -> Any:
        """An empty array in pinned memory. Filled and passed to `run`, it saves a copy."""
        transfers = self._gpu_side()
        with transfers.gpu.turn():
            return np.asarray(_Pinned(transfers.host, shape, dtype))

    def to_device(self, array: Any) -> DeviceArray:
        """A copy of a host array on the model's GPU."""
        return self._gpu_side().to_device(_Source("array", array))

    def _gpu_side(self) -> _Transfers:
        if self._transfers is None:
            if not self._on_gpu:
                raise UnavailableError("Device arrays and pinned memory need a GPU's artifact.")
            self._transfers = _Transfers(Gpu(device_id(self.settings)), replay=False)
        return self._transfers

    def _in_range(self, inputs: Mapping[str, Any]) -> bool:
        return all(
            least <= size <= most
            for name, (low, high) in self._ranges.items()
            for least, size, most in zip(low, np.shape(inputs.get(name, ())), high, strict=False)
        )

    def _without_engine(self) -> Model:
        if self._beyond is None:
            text = f"Shapes outside the TensorRT engine's {self._ranges} run on CUDA instead."
            warnings.warn(text, RuntimeWarning, stacklevel=3)
            options = {"device_id": str(device_id(self.settings))}
            plain: dict[str, Any] = {"provider": CUDA, "provider_options": options, "requires": {}}
            plain |= {"optimization": "all", "cache_option": "", "pinned": False}
            self._beyond = Model(self.path, {**self.settings, **plain})
        return self._beyond


def _on_device(inputs: Mapping[str, Any]) -> bool:
    return any(hasattr(value, "__cuda_array_interface__") for value in inputs.values())


def _has_nearer_twin(manifest: Mapping[str, Any], name: str) -> bool:
    """Whether it was built on other hardware, and another of its provider on this machine's."""
    sessions = {own: entry["session"] for own, entry in manifest["artifacts"].items()}
    built_on = {
        own: hardware["name"]
        for own, hardware in manifest.get("hardware", {}).items()
        if own in sessions and sessions[own]["provider"] == sessions[name]["provider"]
    }
    if name not in built_on or len(set(built_on.values())) < 2:
        return False
    with contextlib.suppress(UnavailableError):
        return (
            built_on[name] != (here := hardware_name(sessions[name])) and here in built_on.values()
        )
    return False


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
        *faster, last = (n for n in manifest["preference"] if not _has_nearer_twin(manifest, n))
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
