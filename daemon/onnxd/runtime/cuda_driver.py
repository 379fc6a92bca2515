"""The CUDA driver, and arrays in pinned and device memory."""

import contextlib
import ctypes
import math
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .engine import UnavailableError

MAX_PINNED_BYTES = 1 << 30
_MIN_BLOCK_BYTES = 256
_SUCCESS = 0
# A stream with this flag does not wait for the default stream.
_STREAM_NON_BLOCKING = 1
# A lock for each GPU, since almost any other call on a GPU spoils a CUDA graph's capture.
_LOCKS: dict[int, Any] = {}


class Gpu:
    """The CUDA driver, for what the runtime's Python API lacks: pinned memory and queued copies."""

    kind = "cuda"

    def __init__(self, index: int) -> None:
        try:
            self._driver = ctypes.CDLL("libcuda.so.1")
        except OSError:
            raise UnavailableError("no NVIDIA driver is installed (no libcuda.so.1)") from None
        self.index, self._device, self._context = index, ctypes.c_int(), ctypes.c_void_p()
        status = self._driver.cuInit(0)
        if status == _SUCCESS:
            status = self._driver.cuDeviceGet(ctypes.byref(self._device), index)
        if status != _SUCCESS:
            raise UnavailableError(f"the NVIDIA driver finds no GPU {index} (CUDA error {status})")
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(self._context), self._device)
        self.enter()
        self.stream = ctypes.c_void_p()
        self._call("cuStreamCreate", ctypes.byref(self.stream), _STREAM_NON_BLOCKING)
        self._driver.cuMemcpyAsync.argtypes = [ctypes.c_void_p] * 4

    def _call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self._driver, function)(*arguments):
            text = ctypes.c_char_p(b"")
            self._driver.cuGetErrorString(status, ctypes.byref(text))
            raise RuntimeError(f"{function}: {(text.value or b'').decode()} (CUDA error {status})")

    def enter(self) -> None:
        self._call("cuCtxSetCurrent", self._context)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        with _LOCKS.setdefault(self.index, threading.RLock()):
            self.enter()
            yield

    def name(self) -> str:
        name = ctypes.create_string_buffer(256)
        self._call("cuDeviceGetName", name, len(name), self._device)
        return name.value.decode()

    def driver_version(self) -> int:
        version = ctypes.c_int()
        self._call("cuDriverGetVersion", ctypes.byref(version))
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
        return bool(self._driver.cuMemHostGetFlags(flags, ctypes.c_void_p(address)) == _SUCCESS)

    def copy(self, target: int, source: int, size: int) -> None:
        if size:
            self._call("cuMemcpyAsync", target, source, size, self.stream)

    def wait(self, every_stream: bool = False) -> None:
        if every_stream:
            self._call("cuCtxSynchronize")
        else:
            self._call("cuStreamSynchronize", self.stream)


class MemoryPool:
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
        """The address and the size of a block of at least `needed` bytes."""
        size = max(1 << (needed - 1).bit_length(), _MIN_BLOCK_BYTES)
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

    def __init__(self, memory: MemoryPool, shape: Sequence[int], dtype: Any) -> None:
        self._memory, self.shape, self.dtype = memory, tuple(shape), np.dtype(dtype)
        self.nbytes = math.prod(shape) * self.dtype.itemsize
        self.address, self._size = memory.take(self.nbytes)

    def __del__(self) -> None:
        if self._size:
            self._memory.idle[self._size].append(self.address)

    def _interface(self) -> dict[str, Any]:
        data = (self.address, False)
        return {"version": 3, "shape": self.shape, "typestr": self.dtype.str, "data": data}


class PinnedArray(_Block):
    __array_interface__ = property(_Block._interface)


class DeviceArray(_Block):
    """An array on the GPU. `torch.as_tensor` and `cupy.asarray` take it without a copy."""

    __cuda_array_interface__ = property(_Block._interface)

    def numpy(self) -> Any:
        array, gpu = np.empty(self.shape, self.dtype), self._memory.gpu
        with gpu.locked():
            gpu.wait(every_stream=True)
            gpu.copy(array.ctypes.data, self.address, self.nbytes)
            gpu.wait()
        return array
