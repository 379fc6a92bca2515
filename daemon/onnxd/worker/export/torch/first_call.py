"""Refuse a model that keeps something of its first input, which would be the export's example.

Its graph would pass verification, since the model that it is compared with has kept the same.
"""

import contextlib
import itertools
import multiprocessing
import pickle
import time
from collections.abc import Iterator, Mapping
from multiprocessing.connection import Connection

import numpy as np
import torch

from onnxd.messages import ShapeRange, StageError
from onnxd.worker.export.torch.axes import Axes, resized
from onnxd.worker.export.torch.example import Example
from onnxd.worker.export.torch.flat import Flat
from onnxd.worker.export.torch.undoing import are_close
from onnxd.worker.inputs.dimensions import BATCH
from onnxd.worker.values import Values, is_float

# A small example may have narrowed a window, which only a larger input shows.
_LARGER_SIZE = 128
_UNCHECKED = (
    "A copy of the model that had never run gave no answer in a forked process. So it is unchecked "
    "whether the model keeps something of its first input."
)
_KEEPS_FIRST_INPUT = StageError(
    "stateful",
    "The model's first call changes it, so each answer depends on what its first input was. "
    "An ONNX graph keeps nothing between calls.",
    "Keep what it takes from that input in a buffer that is saved with the weights, along with "
    "any flag that marks it as done. If a small input changes a setting, give a larger example.",
)


class UncalledModel:
    """The model as it is now, in a forked process. That copies no weights, and keeps globals.

    If the example is not known yet, it is sent later, so it must be one that can be pickled.
    """

    def __init__(self, module: torch.nn.Module, example: Example | None = None) -> None:
        self._module, self._example = module, example
        self._pipe, other_end = multiprocessing.Pipe()
        context = multiprocessing.get_context("fork")
        self._process = context.Process(target=self._answer_once, args=(other_end,))
        self._process.start()
        other_end.close()

    def _answer_once(self, pipe: Connection) -> None:
        self._pipe.close()
        with contextlib.suppress(Exception):
            sent, feeds = pickle.loads(pipe.recv_bytes())
            pipe.send(_run_repeatably(Flat(self._module, self._example or sent), feeds))

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()

    def require_same_answers(
        self, flat: Flat, axes: Axes, ranges: Mapping[str, ShapeRange]
    ) -> list[str]:
        """Compare it with the model that has run since, on another input. Return any notes."""
        for feeds in _other_inputs(flat, axes, ranges):
            start = time.monotonic()
            try:
                answers = _run_repeatably(flat, feeds)
            except Exception:  # The model may have a limit on its sizes or values.
                continue
            if all(is_float(answer) and np.isnan(answer).all() for answer in answers.values()):
                continue
            # A model that starts threads of its own may hang after a fork.
            uncalled = self._answers(flat, feeds, seconds=30 + 10 * (time.monotonic() - start))
            if not uncalled:
                return [_UNCHECKED]
            differs = not are_close(answers, uncalled)
            # If it draws numbers that the seed does not reach, verification says so.
            if differs and are_close(answers, _run_repeatably(flat, feeds)):
                raise _KEEPS_FIRST_INPUT
            break
        return []

    def _answers(self, flat: Flat, feeds: Values, seconds: float) -> Values:
        with contextlib.suppress(EOFError, OSError):
            self._pipe.send_bytes(pickle.dumps((None if self._example else flat.example, feeds)))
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


def _larger_sizes(flat: Flat, axes: Axes, ranges: Mapping[str, ShapeRange]) -> list[dict[str, int]]:
    """The largest first, and the example's own last."""
    large, doubled = {}, {}
    for name, symbols in axes.items():
        limits = dict(enumerate(ranges[name].max)) if name in ranges else {}
        for axis, symbol in symbols.items():
            size = flat.inputs[name].shape[axis]
            limit = min(limits.get(axis, _LARGER_SIZE), _LARGER_SIZE)
            if symbol != BATCH and size < limit:
                large[symbol], doubled[symbol] = limit, min(2 * size, limit)
    return [large, doubled, {}] if large else [{}]


def _with_other_values(tensor: torch.Tensor, changes_ids: bool) -> torch.Tensor:
    """Pixels stay from 0 to 1, ids in their range, and masks of 0 and 1 as they are."""
    if tensor.is_floating_point():
        noise = torch.rand(tensor.shape, generator=torch.Generator().manual_seed(0))
        return ((tensor + noise) / 2).to(tensor.dtype)
    return tensor - tensor // 2 if changes_ids and tensor.dtype != torch.bool else tensor


def _other_inputs(flat: Flat, axes: Axes, ranges: Mapping[str, ShapeRange]) -> Iterator[Values]:
    for sizes, changes_ids in itertools.product(_larger_sizes(flat, axes, ranges), (True, False)):
        tensors = zip(flat.inputs, resized(flat.inputs, axes, sizes), strict=True)
        yield {name: _with_other_values(tensor, changes_ids).numpy() for name, tensor in tensors}
