"""Each metric as a function of one sample's answers. summaries.py sums them up."""

from collections import Counter
from typing import Any

import numpy as np

from onnxd.runtime.detect import overlaps
from onnxd.worker.tasks.answers import Answer
from onnxd.worker.values import Array

# By class: the source's answers that the candidate keeps, those it loses, and its false ones.
Tally = Counter[tuple[Any, int]]
KEPT, LOST, GAINED = range(3)
_SAME_BOX = 0.75


def agreement(answer: Answer) -> float:
    same = np.asarray(answer.source == answer.candidate)
    return float(same.mean()) if same.size else 1.0


def cosine(answer: Answer) -> float:
    a, b = answer.source, answer.candidate
    norms = float(np.linalg.norm(a) * np.linalg.norm(b))
    return float(np.vdot(a, b)) / norms if norms else float(np.array_equal(a, b))


def relative_error(answer: Answer) -> tuple[float, float]:
    return np.square(answer.candidate - answer.source).sum(), np.square(answer.source).sum()


def class_recall(answer: Answer) -> Tally:
    a, b = np.atleast_1d(answer.source, answer.candidate)
    if answer.kind == "tags":
        parts = [np.nonzero(own)[-1] for own in (a & b, a & ~b, b & ~a)]
    else:
        parts = [a[a == b], a[a != b], b[a != b]]
    counted = (zip(*np.unique(part, return_counts=True), strict=True) for part in parts)
    return Counter({(name, how): int(n) for how, own in enumerate(counted) for name, n in own})


tag_f1 = mask_iou = class_recall


def span_f1(answer: Answer) -> Tally:
    a, b = answer.source, answer.candidate
    return Counter({("", KEPT): len(a & b), ("", LOST): len(a - b), ("", GAINED): len(b - a)})


def detection_f1(answer: Answer) -> Tally:
    """A row's fifth number says whether it counts: one near the threshold need not be matched."""
    tally: Tally = Counter()
    free = answer.candidate
    for box in answer.source:
        fit = np.where((free[:, :4] == box[:4]).all(1), 1, overlaps(box, free))
        if (fit := fit * (free[:, 5] == box[5])).max(initial=0) >= _SAME_BOX:
            tally["", KEPT] += bool(box[4] or free[fit.argmax(), 4])
            free = np.delete(free, fit.argmax(), 0)
        else:
            tally["", LOST] += bool(box[4])
    tally["", GAINED] += int(free[:, 4].sum())
    return tally


def spread_error(answer: Answer) -> Array:
    a, b = answer.source, answer.candidate
    return np.stack([own.sum(0) for own in (np.ones_like(a), a, a**2, (b - a) ** 2)])


def order_agreement(answer: Answer) -> Array:
    return np.stack([answer.source, answer.candidate])


neighbour_recall = order_agreement


def top_agreement(answer: Answer) -> float:
    return float(answer.source[answer.candidate.argmax()] == answer.source.max())


def rank_correlation(answer: Answer) -> float:
    """Spearman's, in which ties share their rank."""
    a, b = (np.sign(own[:, None] - own).sum(1) for own in (answer.source, answer.candidate))
    return cosine(Answer("", "", a, b))


def token_agreement(answer: Answer) -> bool:
    return bool(answer.source.argmax() == answer.candidate.argmax())


def kl(answer: Answer) -> float:
    """In nats, from the logarithms of two distributions."""
    gaps = np.exp(answer.source) * (answer.source - answer.candidate)
    return max(float(gaps.sum(dtype=np.float64)), 0)


def word_error(answer: Answer) -> tuple[int, int]:
    """The edit distance, and how many words the source has."""
    row = list(range(len(answer.candidate) + 1))
    for word in answer.source:
        above, row = row, [row[0] + 1]
        for place, other in enumerate(answer.candidate):
            row.append(min(above[place] + (word != other), above[place + 1] + 1, row[-1] + 1))
    return row[-1], len(answer.source)


# Against the labels, these give the candidate's figure and then the source's.


def accuracy(answer: Answer) -> tuple[bool, bool] | None:
    if answer.label is None:
        return None
    return answer.candidate == answer.label, answer.source == answer.label


def f1(answer: Answer) -> list[float] | None:
    if (true := answer.label) is None:
        return None
    sizes = ((2 * (own & true).sum(), own.sum() + true.sum()) for own in answer.both)
    return [shared / total if total else 1.0 for shared, total in sizes]


def mrr(answer: Answer) -> list[float] | None:
    if answer.label is None or np.ptp(answer.label) == 0:
        return None
    best = answer.label == answer.label.max()
    return [1 / (1 + (own > own[best].max()).sum()) for own in answer.both]


def mae(answer: Answer) -> list[float] | None:
    if answer.label is None or not (known := np.isfinite(answer.label)).any():
        return None
    return [np.abs(own.ravel() - answer.label)[known].mean() for own in answer.both]


mae_rise = mae
