"""Run on CUDA through buffers of our own, so that copies are pinned and graphs can replay."""

import ctypes
import threading
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime as ort

from onnxd.runtime.cuda_driver import DeviceArray, Gpu, MemoryPool, PinnedArray
from onnxd.runtime.session import DEVICES, Device, Model, Settings

CUDA = "CUDAExecutionProvider"
MAX_GRAPHS = 8
# A key of the session's settings: the decoder, and no other graph, replays CUDA graphs.
REPLAY_STEPS = "onnxd.replay_steps"
# Below this, the driver's own staging of a pageable array is as quick as ours.
_SMALL_BYTES = 1 << 16
_CHUNK_BYTES = 1 << 21
_COPY_THREADS = 4


def device_id(settings: Settings) -> int:
    return int(settings["provider_options"].get("device_id", 0))


def is_right_padded(mask: Any) -> bool:
    """Whether each row is ones and then zeros, so that its length says all."""
    if hasattr(mask, "__cuda_array_interface__"):
        return False
    mask = np.asarray(mask)
    return bool(
        (mask == (np.arange(mask.shape[1]) < np.maximum(mask.sum(1, keepdims=True), 1))).all()
    )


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
    def __init__(self, gpu: Gpu, replay: bool) -> None:
        self.gpu, self.replay = gpu, replay
        self.host, self.device = MemoryPool(gpu, pinned=True), MemoryPool(gpu, pinned=False)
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
        staged: list[PinnedArray] = []  # Lent until their copies have ended.
        with self.gpu.locked():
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
            warnings.warn(text, RuntimeWarning, stacklevel=6)
            self.graphs[key] = None
            return False
        return True

    def pinned(self, shape: Sequence[int], dtype: Any) -> Any:
        with self.gpu.locked():
            return np.asarray(PinnedArray(self.host, shape, dtype))

    def to_device(self, array: Any) -> DeviceArray:
        source = _Source("array", array)
        with self.gpu.locked():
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

    def _upload(self, target: DeviceArray, source: _Source, staged: list[PinnedArray]) -> None:
        size = target.nbytes
        direct = source.on_device or size < _SMALL_BYTES or self.gpu.is_pinned(source.address)
        if direct or (stage := self._staging(target)) is None:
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

    def _staging(self, like: DeviceArray) -> PinnedArray | None:
        try:
            return PinnedArray(self.host, like.shape, like.dtype)
        except MemoryError:
            return None

    def _download(self, source: DeviceArray, on_device: bool) -> Any:
        layout = source.shape, source.dtype
        block = DeviceArray(self.device, *layout) if on_device else self._staging(source)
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


class CudaDevice(Device):
    _transfers: _Transfers | None = None
    _fallback: Model | None = None

    def name(self) -> str:
        return Gpu(device_id(self.settings)).name()

    def place(self) -> tuple[str, int]:
        return "cuda", device_id(self.settings)

    def providers(self, options: dict[str, str]) -> list[tuple[str, dict[str, str]]]:
        if self.settings["pinned"]:
            options["user_compute_stream"] = str(self.transfers().gpu.stream.value)
        ort.preload_dlls()  # Finds the CUDA and cuDNN libraries that pip installed.
        return super().providers(options)

    def open(self, path: Path, options: Any, more: Mapping[str, str]) -> Any:
        replays = REPLAY_STEPS in self.settings["config"] and path.stem == "decoder"
        return super().open(path, options, {**more, "enable_cuda_graph": "1"} if replays else more)

    def fallback(self, path: Path, why: str) -> Model:
        """A plain graph on CUDA, for inputs that the artifact cannot take."""
        if self._fallback is None:
            warnings.warn(
                f"{why} run on a plain CUDA session instead.", RuntimeWarning, stacklevel=4
            )
            options = {"device_id": str(device_id(self.settings))}
            plain: dict[str, Any] = {"provider": CUDA, "provider_options": options, "requires": {}}
            plain |= {"optimization": "all", "cache_option": "", "pinned": False}
            self._fallback = Model(path, {**self.settings, **plain})
        return self._fallback

    def run(self, model: Model, inputs: Mapping[str, Any], device_outputs: bool) -> dict[str, Any]:
        if (
            mask := inputs.get(self.requires.get("right_padded", ""))
        ) is not None and not is_right_padded(mask):
            why = "Masks that are on the GPU, or not padded on the right,"
            return self.fallback(model.root / "portable/model.onnx", why).run(
                inputs, device_outputs
            )
        on_device = (hasattr(value, "__cuda_array_interface__") for value in inputs.values())
        if device_outputs or self.settings["pinned"] or any(on_device):
            return self.transfers().run(model, inputs, device_outputs)
        return super().run(model, inputs, False)

    def transfers(self) -> _Transfers:
        if self._transfers is None:
            replays = self.settings["provider_options"].get("enable_cuda_graph") == "1"
            gpu = Gpu(device_id(self.settings))
            self._transfers = _Transfers(gpu, replays and self.settings["pinned"])
        return self._transfers


DEVICES[CUDA] = CudaDevice
