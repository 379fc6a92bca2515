"""Run on CUDA through buffers of our own, so that copies are pinned and graphs can replay."""

import ctypes
import threading
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import onnxruntime as ort

from .cuda_driver import DeviceArray, Gpu, MemoryPool, PinnedArray
from .engine import numpy_type

MAX_GRAPHS = 8
# Below this, the driver's own staging of a pageable array is as quick as ours.
_MIN_STAGED_BYTES = 1 << 16
_CHUNK_BYTES = 1 << 21
_COPY_THREADS = 4
# As a CUDA graph's id, this asks for an ordinary run.
_NO_GRAPH = -1


def is_on_device(array: Any) -> bool:
    return hasattr(array, "__cuda_array_interface__")


class _Input:
    """One input array, on the host or on the GPU."""

    def __init__(self, name: str, value: Any) -> None:
        interface = getattr(value, "__cuda_array_interface__", None)
        self.on_device = interface is not None
        if interface is None:
            self.array = np.asarray(value, order="C")  # Kept, so that its address stays valid.
            interface = self.array.__array_interface__
            if self.array.dtype.kind not in "biuf":
                raise TypeError(f'The input "{name}" must be an array of numbers.')
        elif interface.get("strides") is not None:
            raise ValueError(f'The device array "{name}" must be contiguous.')
        self.address: int = interface["data"][0]
        self.layout = tuple(interface["shape"]), np.dtype(interface["typestr"])


class _Graph(NamedTuple):
    """The fixed buffers of one set of input shapes."""

    binding: Any
    options: Any
    inputs: dict[str, DeviceArray]
    outputs: dict[str, DeviceArray]


def _run_options(graph_id: int) -> Any:
    options = ort.RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(graph_id))
    if graph_id != _NO_GRAPH:  # A replay is only queued. One wait follows its output copies.
        options.add_run_config_entry("disable_synchronize_execution_providers", "1")
    return options


class Transfers:
    """The copies to and from one session's GPU, and with `replay` its CUDA graphs."""

    def __init__(self, gpu: Gpu, replay: bool) -> None:
        self.gpu, self.replay = gpu, replay
        self.host, self.device = MemoryPool(gpu, pinned=True), MemoryPool(gpu, pinned=False)
        # By the inputs' names, shapes and types. None where the capture has failed.
        self.graphs: dict[object, _Graph | None] = {}
        self._copiers = ThreadPoolExecutor(_COPY_THREADS, "onnxd-copy")
        # Once the caller has had a device array, its kernels may still read a block that is idle.
        self._has_lent_device_array = False
        # The runtime captures its graphs again for each thread that it sees, and keeps them all.
        # So the calls of all other threads than the first are handed to a single one.
        self._first_thread = threading.current_thread()
        self._runner = ThreadPoolExecutor(1, "onnxd-run")

    def run(self, session: Any, inputs: Mapping[str, Any], device_outputs: bool) -> dict[str, Any]:
        sources = {name: _Input(name, value) for name, value in inputs.items()}
        if threading.current_thread() is self._first_thread:
            return self._run(session, sources, device_outputs)
        return self._runner.submit(self._run, session, sources, device_outputs).result()

    def _run(
        self, session: Any, sources: dict[str, _Input], device_outputs: bool
    ) -> dict[str, Any]:
        key = frozenset((name, source.layout) for name, source in sources.items())
        staged: list[PinnedArray] = []  # Held until their copies have ended.
        with self.gpu.locked():
            if self._has_lent_device_array or any(source.on_device for source in sources.values()):
                self.gpu.wait(every_stream=True)
            if device_outputs:
                self._has_lent_device_array = True
            try:
                graph = self.graphs.get(key)
                inputs = graph.inputs if graph else self._allocate(sources)
                for name, source in sources.items():
                    self._upload(inputs[name], source, staged)
                if graph and self._try_replay(session, key, graph):
                    outputs = graph.outputs
                else:
                    outputs = self._run_without_graph(session, inputs)
                    if self.replay and key not in self.graphs and len(self.graphs) < MAX_GRAPHS:
                        binding = self._bind(session, inputs, outputs)
                        options = _run_options(len(self.graphs))
                        self.graphs[key] = _Graph(binding, options, inputs, outputs)
                return {name: self._copy_out(outputs[name], device_outputs) for name in outputs}
            finally:
                self.gpu.wait()

    def _allocate(self, sources: dict[str, _Input]) -> dict[str, DeviceArray]:
        return {name: DeviceArray(self.device, *source.layout) for name, source in sources.items()}

    def _try_replay(self, session: Any, key: object, graph: _Graph) -> bool:
        try:
            session.run_with_iobinding(graph.binding, graph.options)
        except Exception as error:
            text = f"This shape now runs without a CUDA graph, whose capture failed: {error}"
            warnings.warn(text, RuntimeWarning, stacklevel=7)
            self.graphs[key] = None
            return False
        return True

    def pinned(self, shape: Sequence[int], dtype: Any) -> Any:
        with self.gpu.locked():
            return np.asarray(PinnedArray(self.host, shape, dtype))

    def to_device(self, array: Any) -> DeviceArray:
        source = _Input("array", array)
        with self.gpu.locked():
            self.gpu.wait(every_stream=True)
            self._has_lent_device_array = True
            target = DeviceArray(self.device, *source.layout)
            self.gpu.copy(target.address, source.address, target.nbytes)
            self.gpu.wait()
        return target

    def _bind(self, session: Any, inputs: dict[str, Any], outputs: dict[str, Any]) -> Any:
        binding, place = session.io_binding(), (self.gpu.kind, self.gpu.index)
        for name, array in inputs.items():
            binding.bind_input(name, *place, array.dtype.type, array.shape, array.address)
        for name, array in outputs.items():
            binding.bind_output(name, *place, array.dtype.type, array.shape, array.address)
        return binding

    def _run_without_graph(self, session: Any, inputs: dict[str, Any]) -> dict[str, Any]:
        self.gpu.wait()  # Binding reads at once any input that a node on the CPU needs.
        binding = self._bind(session, inputs, {})
        names = [port.name for port in session.get_outputs()]
        for name in names:
            binding.bind_output(name, self.gpu.kind, self.gpu.index)
        session.run_with_iobinding(binding, _run_options(_NO_GRAPH))
        outputs = {}
        # Copied out of the runtime's arena, parts of which a replayed graph overwrites.
        for name, value in zip(names, binding.get_outputs(), strict=True):
            array = DeviceArray(self.device, value.shape(), numpy_type(value.data_type()))
            if array.nbytes:
                self.gpu.copy(array.address, value.data_ptr(), array.nbytes)
            outputs[name] = array
        self.gpu.wait()
        return outputs

    def _upload(self, target: DeviceArray, source: _Input, staged: list[PinnedArray]) -> None:
        size = target.nbytes
        direct = source.on_device or size < _MIN_STAGED_BYTES or self.gpu.is_pinned(source.address)
        stage = None if direct else self._pinned_like(target)
        if stage is None:
            self.gpu.copy(target.address, source.address, size)
            return
        staged.append(stage)

        def fill(start: int) -> tuple[int, int]:
            length = min(_CHUNK_BYTES, size - start)
            ctypes.memmove(stage.address + start, source.address + start, length)
            return start, length

        # One core copies far slower than the bus does. A chunk crosses while the next are filled.
        map_chunks: Any = self._copiers.map if size > _CHUNK_BYTES else map
        for start, length in map_chunks(fill, range(0, size, _CHUNK_BYTES)):
            self.gpu.copy(target.address + start, stage.address + start, length)

    def _pinned_like(self, array: DeviceArray) -> PinnedArray | None:
        """None once the limit on pinned memory is reached."""
        try:
            return PinnedArray(self.host, array.shape, array.dtype)
        except MemoryError:
            return None

    def _copy_out(self, source: DeviceArray, on_device: bool) -> Any:
        """A copy that the caller may keep."""
        if on_device:
            copy = DeviceArray(self.device, source.shape, source.dtype)
            self.gpu.copy(copy.address, source.address, source.nbytes)
            return copy
        pinned = self._pinned_like(source)
        if pinned is None:
            return source.numpy()
        self.gpu.copy(pinned.address, source.address, source.nbytes)
        return np.asarray(pinned)
