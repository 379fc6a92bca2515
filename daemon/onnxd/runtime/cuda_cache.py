"""Replay a CUDA graph for each single step of a decoder."""

import copy
import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnxruntime as ort

from onnxd.runtime.cache import CACHES, IN_PLACE, KEEP, PAST, PRESENT, Cache
from onnxd.runtime.cuda import CUDA, REPLAY_STEPS
from onnxd.runtime.session import Model

_GRAPH_IDS = itertools.count(1)
# A graph is tied to its buffers, so later sequences use both again.
_IDLE: weakref.WeakKeyDictionary[Model, dict[int, list[Cache]]] = weakref.WeakKeyDictionary()


class ReplayingCache(Cache):
    def __init__(self, model: Model, capacity: int) -> None:
        super().__init__(model, capacity, {})
        self._decoder, self._capacity = weakref.proxy(self._decoder), capacity
        self._step, self._replay = self._decoder.session.io_binding(), ort.RunOptions()
        self._replay.add_run_config_entry("gpu_graph_id", str(next(_GRAPH_IDS)))
        arrays = self._feeds(0) | {"logits": np.zeros((1, 1, self._words), np.float32)}
        self._fixed = {
            n: ort.OrtValue.ortvalue_from_numpy(a, *self._place) for n, a in arrays.items()
        }
        for name in self._feeds(0):
            self._step.bind_ortvalue_input(name, self._fixed[name])
        self._last = ort.OrtValue.ortvalue_from_numpy(np.array([-1], np.int64))
        self._step.bind_ortvalue_input(KEEP, self._last)
        self._step.bind_ortvalue_output("logits", self._fixed["logits"])
        for name, value in self._past.items():
            self._step.bind_ortvalue_input(name, value)
            self._step.bind_ortvalue_output(name.replace(PAST, PRESENT), value)

    def _feeds(self, token: int) -> dict[str, Any]:
        mask = np.arange(self._capacity) <= self.length
        rows = {"input_ids": [token], "attention_mask": mask, "position_ids": [self.length]}
        return {
            n: np.array([own], np.int64) for n, own in rows.items() if n in self._decoder.inputs
        }

    def feed(self, ids: Sequence[int], keep: int = 1) -> Any:
        if len(ids) > 1 or not self.length:
            return super().feed(ids, keep)
        for name, array in self._feeds(ids[0]).items():
            self._fixed[name].update_inplace(array)
        self._decoder.session.run_with_iobinding(self._step, self._replay)
        self.length += 1
        return self._fixed["logits"].numpy()[0].copy()


def cuda_cache(model: Model, capacity: int, encoded: dict[str, Any]) -> Cache:
    decoder = model.graph("decoder")
    if encoded or REPLAY_STEPS not in model.settings["config"] or IN_PLACE not in decoder.metadata:
        return Cache(model, capacity, encoded)
    capacity = 1 << max(capacity - 1, 127).bit_length()
    idle = _IDLE.setdefault(decoder, {}).setdefault(capacity, [])
    empty = idle.pop() if idle else ReplayingCache(model, capacity)
    weakref.finalize(lent := copy.copy(empty), idle.append, empty)
    return lent


CACHES[CUDA] = cuda_cache
