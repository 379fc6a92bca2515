"""Replay a CUDA graph for each single step of a decoder."""

import copy
import itertools
import threading
import warnings
import weakref
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import onnxruntime as ort

from .cache import KEEP, PAST, PRESENT
from .engine import Cache
from .ort_cache import OrtCache, writes_in_place

# Capacities are powers of two from here on, so that few graphs are captured.
_MIN_CAPACITY_TOKENS = 128
_GRAPH_IDS = itertools.count(1)


class ReplayingCache(OrtCache):
    """Its single steps run on fixed buffers, as a CUDA graph needs."""

    def __init__(
        self, session: Any, place: tuple[str, int], capacity: int, capture_failed: threading.Event
    ) -> None:
        super().__init__(session, place, capacity, {})
        self._capacity, self._capture_failed = capacity, capture_failed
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
        if len(ids) > 1 or not self.length or self._capture_failed.is_set():
            return super().feed(ids, keep)
        for name, array in self._step_feeds(ids[0]).items():
            self._step_inputs[name].update_inplace(array)
        try:
            self._session.run_with_iobinding(self._step_binding, self._replay)
        except Exception as error:
            # An ordinary run overwrites whatever this step has put into the cache. If that run
            # fails too, the fault was not the capture's.
            logits = super().feed(ids, keep)
            self._capture_failed.set()
            text = f"The decoder now steps without a CUDA graph, whose capture failed: {error}"
            warnings.warn(text, RuntimeWarning, stacklevel=2)
            return logits
        self.length += 1
        return self._step_logits.numpy()[0].copy()


class _HandedOver:
    """A `Cache` whose work is done on the thread of `runner`."""

    def __init__(self, cache: Cache, runner: ThreadPoolExecutor) -> None:
        self.length = 0
        self._cache, self._runner = cache, runner

    def feed(self, ids: Sequence[int], keep: int = 1) -> Any:
        logits = self._runner.submit(self._cache.feed, ids, keep).result()
        self.length = self._cache.length
        return logits

    def forget(self, count: int) -> None:
        self._runner.submit(self._cache.forget, count).result()
        self.length = self._cache.length


class ReplayingCaches:
    """The caches of a decoder whose session has CUDA graphs."""

    def __init__(self) -> None:
        self.capture_failed = threading.Event()
        # A graph is tied to its buffers, so later sequences use both again.
        self._idle: dict[int, list[ReplayingCache]] = {}
        # The runtime captures each graph again for every thread that it sees, and such a session
        # must not run twice at once. So one thread does all its work.
        self._runner = ThreadPoolExecutor(1, "onnxd-step")

    def open(
        self, session: Any, place: tuple[str, int], tokens: int, encoded: Mapping[str, Any]
    ) -> Cache:
        if encoded or not writes_in_place(session):
            cache = self._runner.submit(OrtCache, session, place, tokens, encoded).result()
        else:
            cache = self._runner.submit(self._lend, session, place, tokens).result()
        return _HandedOver(cache, self._runner)

    def _lend(self, session: Any, place: tuple[str, int], tokens: int) -> ReplayingCache:
        """An empty cache, whose buffers become idle again when it is dropped."""
        capacity = max(1 << (tokens - 1).bit_length(), _MIN_CAPACITY_TOKENS)
        idle = self._idle.setdefault(capacity, [])
        empty = (
            idle.pop() if idle else ReplayingCache(session, place, capacity, self.capture_failed)
        )
        lent = copy.copy(empty)
        weakref.finalize(lent, idle.append, empty)
        return lent
