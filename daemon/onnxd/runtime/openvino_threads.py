"""Make OpenVINO safe to call from several threads.

As of 2026.5, all its models share oneDNN's cache of kernels. If two threads meet a new shape at the
same time, one of them can give wrong answers for that shape from then on.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from .openvino_library import import_openvino, is_own_import

# It is read once, when the first kernel is made. Each stream has a cache of its own besides.
_CACHE_CAPACITY = "ONEDNN_PRIMITIVE_CACHE_CAPACITY"


def may_run_in_parallel() -> bool:
    """False if the program imported OpenVINO itself, and so may have started the shared cache."""
    with _process_lock():
        return _turn_cache_off()


def turns() -> AbstractContextManager[Any]:
    """What a thread of this process must hold while it compiles or runs a model."""
    return contextlib.nullcontext() if may_run_in_parallel() else _process_lock()


def _process_lock() -> AbstractContextManager[Any]:
    # It is kept on the module, since each loaded version has a copy of this code.
    locks: dict[int, threading.Lock] = vars(import_openvino()).setdefault("_onnxd_locks", {})
    return locks.setdefault(os.getpid(), threading.Lock())


@functools.cache
def _turn_cache_off() -> bool:
    """Make a kernel while the cache has no capacity. Return whether it was surely the first."""
    openvino = import_openvino()
    is_first = is_own_import(openvino) or os.environ.get(_CACHE_CAPACITY) == "0"
    ones, operators = np.ones((1, 2, 3, 3), np.float32), openvino.opset13
    pixels = operators.parameter(ones.shape, np.float32)
    convolution = operators.convolution(pixels, ones, [1, 1], [0, 0], [0, 0], [1, 1])
    graph = openvino.Model(convolution, [pixels])
    with _no_capacity():
        openvino.Core().compile_model(graph, "CPU", {"INFERENCE_NUM_THREADS": 1})(ones)
    return is_first


@contextlib.contextmanager
def _no_capacity() -> Iterator[None]:
    """Only for a moment, since PyTorch reads the same variable."""
    before = os.environ.get(_CACHE_CAPACITY)
    os.environ[_CACHE_CAPACITY] = "0"
    try:
        yield
    finally:
        if before is None:
            del os.environ[_CACHE_CAPACITY]
        else:
            os.environ[_CACHE_CAPACITY] = before
