"""Replay a CUDA graph for each single step of a decoder."""

import copy
import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnxruntime as ort

from .cache import KEEP, PAST, PRESENT
from .ort_cache import OrtCache

# Capacities are powers of two from here on, so that few graphs are captured.
_MIN_CAPACITY_TOKENS = 128
_GRAPH_IDS = itertools.count(1)


class ReplayingCache(OrtCache):
    """Its single steps run on fixed buffers, as a CUDA graph needs."""

    def __init__(self, session: Any, place: tuple[str, int], capacity: int) -> None:
        super().__init__(session, place, capacity, {})
        self._capacity = capacity
        self._replay = ort.RunOptions()
        self._replay.add_run_config_entry("gpu_graph_id", str(next(_GRAPH_IDS)))
        self._step_binding = binding = session.io_binding()
        self._step_inputs = {}
        for name, array in self._step_feeds(0).items():
            self._step_inputs[name] = ort.OrtValue.ortvalue_from_numpy(array, *place)
            binding.bind_ortvalue_input(name, self._step_inputs[name])
        self._keep_last = ort.OrtValue.ortvalue_from_numpy(np.array([-1], np.int64))
        binding.bind_ortvalue_input(KEEP, self._keep_last)
        logits = np.zeros((1, 1, self._vocabulary), np.float32)
        self._step_logits = ort.OrtValue.ortvalue_from_numpy(logits, *place)
        binding.bind_ortvalue_output("logits", self._step_logits)
        for name, buffer in self._past.items():
            binding.bind_ortvalue_input(name, buffer)
            binding.bind_ortvalue_output(name.replace(PAST, PRESENT), buffer)

    def _step_feeds(self, token: int) -> dict[str, Any]:
        mask = np.arange(self._capacity) <= self.length
        rows = {"input_ids": [token], "attention_mask": mask, "position_ids": [self.length]}
        return {name: np.array([rows[name]], np.int64) for name in rows.keys() & self._input_names}

    def feed(self, ids: Sequence[int], keep: int = 1) -> Any:
        if len(ids) > 1 or not self.length:
            return super().feed(ids, keep)
        for name, array in self._step_feeds(ids[0]).items():
            self._step_inputs[name].update_inplace(array)
        self._session.run_with_iobinding(self._step_binding, self._replay)
        self.length += 1
        return self._step_logits.numpy()[0].copy()


class ReplayingCaches:
    """One decoder's caches. A graph is tied to its buffers, so later sequences use both again."""

    def __init__(self) -> None:
        self._idle: dict[int, list[ReplayingCache]] = {}

    def lend(self, session: Any, place: tuple[str, int], tokens: int) -> ReplayingCache:
        """An empty cache, whose buffers become idle again when it is dropped."""
        capacity = max(1 << (tokens - 1).bit_length(), _MIN_CAPACITY_TOKENS)
        idle = self._idle.setdefault(capacity, [])
        empty = idle.pop() if idle else ReplayingCache(session, place, capacity)
        lent = copy.copy(empty)
        weakref.finalize(lent, idle.append, empty)
        return lent
