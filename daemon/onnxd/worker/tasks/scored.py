"""A model's scores on samples of each class. They show how to read a model that has no library."""

import contextlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from onnxd.worker.samples.batches import Samples
from onnxd.worker.values import Array, Values, is_float

_MAX_ROWS = 60
# With fewer beside the commonest class, a wrong reading could look right by chance.
_MIN_ROWS_OF_OTHER_CLASSES = 10
# By how much of the samples another output, the reverse order or another threshold must do better.
_LEAD_OF_OUTPUT, _LEAD_OF_REVERSAL, _LEAD_OF_THRESHOLD = 0.25, 0.5, 0.125

RunRows = Callable[[list[int]], Values]


@dataclass(frozen=True)
class Scored:
    # Each output that has a row of floats for each sample, as [samples, scores].
    scores: Values = field(default_factory=dict)
    labels: Array = field(default_factory=lambda: np.empty(0))

    def _accuracy(self, name: str, sign: int = 1, threshold: float | None = None) -> float:
        """The mean recall of the classes. A lone score is cut at its median by default."""
        scores, labels = self.scores.get(name), self.labels
        if scores is None:
            return 0
        if scores.shape[1] == 1:
            cut = np.median(scores) if threshold is None else threshold
            scores = np.c_[np.full_like(scores, cut), scores]
        is_right = (sign * scores).argmax(1) == labels
        return float(np.mean([is_right[labels == label].mean() for label in np.unique(labels)]))

    def fitting_output(self, usual: str) -> str:
        """The `usual` one, unless another fits the labels far better."""
        best = max(self.scores, key=self._accuracy, default=usual)
        return best if self._accuracy(best) > self._accuracy(usual) + _LEAD_OF_OUTPUT else usual

    def is_reversed(self, name: str) -> bool:
        return self._accuracy(name, sign=-1) > self._accuracy(name) + _LEAD_OF_REVERSAL

    def is_cut_at_half(self, name: str) -> bool:
        """As a lone score is that has learnt zeros and ones from squared errors."""
        lead = self._accuracy(name, threshold=0.5) - self._accuracy(name, threshold=0)
        return lead > _LEAD_OF_THRESHOLD and bool(abs(self.scores[name] - 0.5).max() < 2)

    def is_never_negative(self, name: str) -> bool:
        return name in self.scores and bool(self.scores[name].min() >= 0)


def _rows_of_each_class(samples: Samples, labels: Array) -> list[int]:
    """The classes take turns, so that a rare one is among them."""
    seen, turns = Counter[int](), {}
    for row in np.random.default_rng(0).permutation(len(labels)).tolist():
        seen[labels[row]] += 1
        turns[row] = seen[labels[row]]
    return sorted(turns.keys() - {*samples.with_nan}, key=turns.__getitem__)[:_MAX_ROWS]


def score(samples: Samples, labels: Array, run_rows: RunRows, batch_size: int) -> Scored:
    rows = _rows_of_each_class(samples, labels)
    commonest = max(Counter(labels[rows].tolist()).values(), default=0)
    if len(rows) - commonest < _MIN_ROWS_OF_OTHER_CLASSES:
        return Scored()
    batches, scores = np.resize(rows, (-(-len(rows) // batch_size), batch_size)), {}
    with contextlib.suppress(Exception):  # The probes will meet that error, and explain it.
        outputs = [run_rows(batch) for batch in batches.tolist()]
        for name, first in outputs[0].items():
            has_rows = isinstance(first, np.ndarray) and first.shape[:1] == (batch_size,)
            if has_rows and first.ndim <= 2 and is_float(first):
                joined = np.concatenate([output[name] for output in outputs])
                scores[name] = joined.reshape(batches.size, -1)
    return Scored(scores, labels[batches.ravel()])
