"""Refuse a model that keeps something of its first input, which would be the export's example.

Its graph would pass verification, since the model that it is compared with has kept the same.
"""

import contextlib
import multiprocessing
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection

import torch

from onnxd.messages import StageError
from onnxd.worker.export.torch.axes import Axes, resized
from onnxd.worker.export.torch.flat import Flat, varied
from onnxd.worker.export.torch.undoing import are_close
from onnxd.worker.inputs.dimensions import BATCH
from onnxd.worker.values import Values

# A small example may have narrowed a window, which only a larger input shows.
_LARGER_SIZE = 128
_KEEPS_FIRST_INPUT = StageError(
    "stateful",
    "The model's first call changes it, so each answer depends on what its first input was. "
    "An ONNX graph keeps nothing between calls.",
    "Keep what it takes from that input in a buffer that is saved with the weights, along with "
    "any flag that marks it as done. If a small input changes a setting, give a larger example.",
)


class UncalledModel:
    """The model as it is now, in a forked process. That copies no weights, and keeps globals."""

    def __init__(self, flat: Flat) -> None:
        self._flat = flat
        self._pipe, other_end = multiprocessing.Pipe()
        context = multiprocessing.get_context("fork")
        self._process = context.Process(target=self._answer_once, args=(other_end,))
        self._process.start()
        other_end.close()

    def _answer_once(self, pipe: Connection) -> None:
        self._pipe.close()
        with contextlib.suppress(Exception):
            pipe.send(_run_repeatably(self._flat, pipe.recv()))

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()

    def require_same_answers(self, axes: Axes) -> None:
        """Compare it with the model that has run since, on an input unlike the example."""
        for feeds in _other_inputs(self._flat, axes):
            start = time.monotonic()
            try:
                answers = _run_repeatably(self._flat, feeds)
            except Exception:  # The model may have a limit on its sizes.
                continue
            # A model that starts threads of its own may hang after a fork.
            uncalled = self._answers(feeds, seconds=30 + 10 * (time.monotonic() - start))
            differs = uncalled and not are_close(answers, uncalled)
            # If it draws numbers that the seed does not reach, verification says so.
            if differs and are_close(answers, _run_repeatably(self._flat, feeds)):
                raise _KEEPS_FIRST_INPUT
            return

    def _answers(self, feeds: Values, seconds: float) -> Values:
        with contextlib.suppress(EOFError, OSError):
            self._pipe.send(feeds)
            return self._pipe.recv() if self._pipe.poll(seconds) else {}
        return {}


def _run_repeatably(flat: Flat, feeds: Values) -> Values:
    """On one thread, since the pool does not survive a fork, and other counts round otherwise."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    try:
        return flat.run(feeds)
    finally:
        torch.set_num_threads(threads)


def _other_inputs(flat: Flat, axes: Axes) -> Iterator[Values]:
    """The largest first."""
    small = {
        symbol: size
        for name, symbols in axes.items()
        for axis, symbol in symbols.items()
        if symbol != BATCH and (size := flat.inputs[name].shape[axis]) < _LARGER_SIZE
    }
    doubled = {symbol: 2 * size for symbol, size in small.items()}
    for sizes in (dict.fromkeys(small, _LARGER_SIZE), doubled, {}):
        tensors = zip(flat.inputs, resized(flat.inputs, axes, sizes), strict=True)
        yield {name: varied(tensor, shift=1).numpy() for name, tensor in tensors}
