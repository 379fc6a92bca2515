"""The outputs that decisions are read from, and how far int8 moves a close decision."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxd.catalog.tasks import TASKS
from onnxd.worker.reference.tolerance import Rules
from onnxd.worker.samples.batches import Batch
from onnxd.worker.values import Array, Values

MIN_PROBABILITY = np.float32(1e-12)
# The passages at or above the best of this share of the queries are rechecked.
_CONTENDER_QUANTILE = 0.9
# int8 may move close calls further than clear ones, so they are measured separately. They are the
# closest quarter of the decisions, and at least 8.
_CLOSE_SHARE, _MIN_CLOSE_CALLS = 0.25, 8


@dataclass(frozen=True)
class Scores:
    """An output that decisions are read from, as logits."""

    name: str
    shape: tuple[int, ...]
    is_probability: bool
    # Whether each score is compared with a threshold, rather than with the other scores.
    has_threshold: bool
    # The name of the input whose zeros mark the padded positions on this output's second axis.
    mask: str | None

    def logits(self, outputs: Values) -> Array:
        scores = np.asarray(outputs[self.name], np.float64)
        if not self.is_probability:
            return scores
        logits, against = (np.log(np.maximum(p, MIN_PROBABILITY)) for p in (scores, 1 - scores))
        return logits - against if self.has_threshold else logits


class Margins:
    """A row's margin is the smallest lead of any of its decisions, in logits."""

    def __init__(self, rules: Rules, example: Values) -> None:
        """`example` is the outputs of one run."""
        self.kind = TASKS[rules.task].margin
        self.scores = []
        for name in rules.decisive if self.kind else ():
            shape = np.shape(example[name])
            is_lone = shape[1:] in ((), (1,)) and name not in rules.masks
            has_threshold = self.kind == "tags" or is_lone
            is_probability = name in rules.probabilities
            scores = Scores(name, shape, is_probability, has_threshold, rules.masks.get(name))
            self.scores.append(scores)

    def __bool__(self) -> bool:
        return bool(self.scores)

    def shifts(self, feeds: Values, exact: Values, rounded: Values) -> Array:
        """Each row's closest decision in each output: its lead, and how far int8 has moved it."""
        leads_and_shifts = []
        for scores in self.scores:
            pair = np.stack([scores.logits(exact), scores.logits(rounded)])
            for row in range(pair.shape[1]):
                logits = pair[:, row]
                if scores.mask:
                    logits = logits[:, np.asarray(feeds[scores.mask][row], bool)]
                if scores.has_threshold:
                    leads = logits.reshape(2, -1)
                elif logits.size and logits.shape[-1] > 1:
                    logits = logits.reshape(2, -1, logits.shape[-1])
                    best = np.argsort(logits[0], axis=-1)[None, :, -2:]
                    leads = np.diff(np.take_along_axis(logits, best, -1))[..., 0]
                else:
                    continue
                closest = np.abs(leads[0]).argmin()
                before, after = leads[:, closest]
                leads_and_shifts.append((abs(before), abs(after - before)))
        return np.reshape(leads_and_shifts, (-1, 2))

    def origin(self, batches: Sequence[Batch], margins: Sequence[Array]) -> float:
        """The margin at which a decision flips.

        That is 0, except in ranking. Whether a passage comes first depends on the others, which may
        be in other batches. So any passage that scores as high as a query's best usually does
        counts as a close call.
        """
        if self.kind != "contenders":
            return 0
        best_per_query = [
            batch_margins[batch.groups == group].min()
            if len(batch_margins) > 1
            else batch_margins[0]
            for batch, batch_margins in zip(batches, margins, strict=True)
            for group in np.unique(batch.groups if batch.groups is not None else 0)
        ]
        return float(np.quantile(best_per_query, _CONTENDER_QUANTILE))


def usual_shift(pairs: Array) -> float:
    """The root mean square of all shifts or of the close calls', or half of the largest of those.

    A transformer's shifts have a long tail: a few close calls move ten times as far as is usual.
    """
    leads, shifts = pairs[np.isfinite(pairs).all(1)].T
    if not shifts.size:
        return 0
    squares = np.square(shifts[np.argsort(leads)])
    close_calls = max(int(len(squares) * _CLOSE_SHARE), _MIN_CLOSE_CALLS)
    close = squares[:close_calls]
    return float(np.sqrt(max(squares.mean(), close.mean(), close.max() / 4)))
