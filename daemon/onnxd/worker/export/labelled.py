"""Run a model on samples of each class. Where no library reads its outputs, the labels show how."""

import contextlib
from collections import Counter
from collections.abc import Callable

import numpy as np

from onnxd.worker.samples.batches import Samples
from onnxd.worker.tasks.clues import Clues
from onnxd.worker.values import Array, Values, is_float

_MAX_ROWS = 60
# With fewer beside the commonest class, a wrong reading could look right by chance.
_MIN_ROWS_OF_OTHER_CLASSES = 10


def _rows_of_each_class(samples: Samples, labels: Array) -> list[int]:
    """The classes take turns, so that a rare one is among them."""
    seen, turns = Counter[int](), {}
    for row in np.random.default_rng(0).permutation(len(labels)).tolist():
        seen[labels[row]] += 1
        turns[row] = seen[labels[row]]
    return sorted(turns.keys() - {*samples.with_nan}, key=turns.__getitem__)[:_MAX_ROWS]


def score_labelled_rows(
    clues: Clues, samples: Samples, run_rows: Callable[[list[int]], Values], batch_size: int
) -> None:
    """Fill in `clues.scored`, with each output that has one row of floats for each sample."""
    has_library = clues.head or clues.classifier or clues.classes
    if has_library or samples.labels is None or clues.label_kind != "i":
        return
    rows = _rows_of_each_class(samples, samples.labels)
    commonest = max(Counter(samples.labels[rows].tolist()).values(), default=0)
    if len(rows) - commonest < _MIN_ROWS_OF_OTHER_CLASSES:
        return
    batches = np.resize(rows, (-(-len(rows) // batch_size), batch_size))
    with contextlib.suppress(Exception):  # The probes will meet that error, and explain it.
        outputs = [run_rows(batch) for batch in batches.tolist()]
        clues.scored_labels = samples.labels[batches.ravel()]
        for name, first in outputs[0].items():
            has_rows = np.shape(first)[:1] == (batch_size,) and np.ndim(first) <= 2
            if has_rows and isinstance(first, np.ndarray) and is_float(first):
                scores = np.concatenate([output[name] for output in outputs])
                clues.scored[name] = scores.reshape(batches.size, -1)
