"""Run a large batch as pieces, each on one core. A piece fits the caches, and no core waits."""

import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from .engine import Cache, Engine, NodeRun, Port, SessionSettings, UnavailableError
from .forking import PerProcess
from .hardware import thread_limit

# A batch is cut only if the rows that do not divide among the cores are at most this share of it.
_MAX_LEFTOVER_SHARE = 0.25
# Every piece reads all the weights and starts every node. So if there are enough for every core,
# a piece holds this many values of the first input, such as tokens.
_EFFICIENT_PIECE_SIZE = 512


def stream_count(settings: SessionSettings) -> int:
    return thread_limit(settings["threads"]) or os.cpu_count() or 1


class Streams(Engine):
    """Small batches go to the engine that it wraps, and pieces to a single-threaded twin."""

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine.graph, engine.settings, engine.options)
        self.whole = engine
        self._cores = stream_count(engine.settings)
        # It holds a second copy of the weights, so it opens only at the first large batch.
        self._single_threaded = engine.for_pieces(self._cores)
        self._pool: PerProcess[ThreadPoolExecutor] = PerProcess()
        self._min_size_to_cut = self._cores * engine.settings["piece"]
        self._first_input: str | None = None

    def _count_pieces(self, inputs: Mapping[str, Any]) -> int:
        """A multiple of the cores, or 0 if the batch should run whole."""
        if self._first_input is None:
            self._first_input = self.whole.input_ports()[0].name
        first = inputs.get(self._first_input)
        # Most calls are small, and this is all that they pay.
        if not isinstance(first, np.ndarray) or first.size < self._min_size_to_cut:
            return 0
        if not all(isinstance(array, np.ndarray) and array.ndim for array in inputs.values()):
            return 0
        rows = len(first)
        if any(len(array) != rows for array in inputs.values()):
            return 0
        if rows % self._cores > rows * _MAX_LEFTOVER_SHARE:
            return 0
        size = max(self.settings["piece"], _EFFICIENT_PIECE_SIZE)
        pieces = min(rows, max(first.size // size, self._cores))
        return int(pieces - pieces % self._cores)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        count = self._count_pieces(inputs)
        if not count:
            return self.whole.run(inputs)
        parts = {name: np.array_split(array, count) for name, array in inputs.items()}
        pieces = [{name: parts[name][index] for name in parts} for index in range(count)]
        pool = self._pool.get(lambda: ThreadPoolExecutor(self._cores, "onnxd-stream"))
        try:
            answers = list(pool.map(self._single_threaded.run, pieces))
        except UnavailableError:
            raise
        except RuntimeError:  # On OpenVINO, the error may be that of another caller's piece.
            return self.whole.run(inputs)
        return {name: np.concatenate([answer[name] for answer in answers]) for name in answers[0]}

    def start(self) -> None:
        self.whole.start()

    def input_ports(self) -> list[Port]:
        return self.whole.input_ports()

    def output_ports(self) -> list[Port]:
        return self.whole.output_ports()

    def metadata(self) -> dict[str, str]:
        return self.whole.metadata()

    def bare_call(self) -> Callable[[Mapping[str, Any]], Any]:
        return self.whole.bare_call()

    def placement(self) -> dict[str, int]:
        return self.whole.placement()

    def end_profile(self) -> list[NodeRun]:
        return self.whole.end_profile()

    def open_cache(self, capacity: int, encoded: Mapping[str, Any]) -> Cache:
        return self.whole.open_cache(capacity, encoded)
