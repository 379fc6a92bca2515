"""Each metric as a function of one sample's answers. summaries.py sums them up."""

from collections import Counter
from typing import Any

import numpy as np

from onnxd.runtime.detect import overlaps
from onnxd.worker.tasks.answers import Answer
from onnxd.worker.values import Array

# Counts by class and outcome: the candidate has KEPT or LOST an answer of the source, or has
# GAINED an answer that the source does not give.
Tally = Counter[tuple[Any, int]]
KEPT, LOST, GAINED = range(3)
_MIN_IOU_TO_MATCH = 0.75


def agreement(answer: Answer) -> tuple[int, int]:
    """How many of the sample's answers are the source's, and how many it has."""
    same = np.asarray(answer.source == answer.candidate)
    return (int(same.sum()), same.size) if same.size else (1, 1)


def cosine(answer: Answer) -> float:
    a, b = answer.source, answer.candidate
    norms = float(np.linalg.norm(a) * np.linalg.norm(b))
    return float(np.vdot(a, b)) / norms if norms else float(np.array_equal(a, b))


def relative_error(answer: Answer) -> tuple[float, float]:
    return np.square(answer.candidate - answer.source).sum(), np.square(answer.source).sum()


def class_recall(answer: Answer) -> Tally:
    a, b = np.atleast_1d(answer.source, answer.candidate)
    if answer.kind == "tags":
        parts = [np.nonzero(tags)[-1] for tags in (a & b, a & ~b, b & ~a)]
    else:
        parts = [a[a == b], a[a != b], b[a != b]]
    tally: Tally = Counter()
    for outcome, classes in zip((KEPT, LOST, GAINED), parts, strict=True):
        names, counts = np.unique(classes, return_counts=True)
        for name, count in zip(names, counts, strict=True):
            tally[name, outcome] = int(count)
    return tally


mask_iou = class_recall


def _f1_terms(kept: int, changed: int) -> tuple[int, float]:
    """What a sample adds above and below the line of F1. `changed` answers were lost or gained."""
    return kept, kept + changed / 2


def tag_f1(answer: Answer) -> tuple[int, float]:
    a, b = answer.source, answer.candidate
    return _f1_terms(np.sum(a & b), np.sum(a ^ b))


def span_f1(answer: Answer) -> tuple[int, float]:
    a, b = answer.source, answer.candidate
    return _f1_terms(len(a & b), len(a ^ b))


def detection_f1(answer: Answer) -> tuple[int, float]:
    """Match the source's boxes to the candidate's, by class and overlap.

    A row holds four coordinates, whether the box counts, and its class. A box whose score is near
    the threshold does not count, so it need not be matched.
    """
    kept = lost = 0
    unmatched = answer.candidate
    for box in answer.source:
        iou = np.where((unmatched[:, :4] == box[:4]).all(1), 1, overlaps(box, unmatched))
        iou = iou * (unmatched[:, 5] == box[5])
        if iou.max(initial=0) >= _MIN_IOU_TO_MATCH:
            best = iou.argmax()
            if box[4] or unmatched[best, 4]:
                kept += 1
            unmatched = np.delete(unmatched, best, 0)
        elif box[4]:
            lost += 1
    gained = int(unmatched[:, 4].sum())
    return _f1_terms(kept, lost + gained)


def spread_error(answer: Answer) -> Array:
    """By channel: the count, the source's sum and sum of squares, and the squared error."""
    a, b = answer.source, answer.candidate
    return np.stack([term.sum(0) for term in (np.ones_like(a), a, a**2, (b - a) ** 2)])


def order_agreement(answer: Answer) -> Array:
    return np.stack([answer.source, answer.candidate])


neighbour_recall = order_agreement


def top_agreement(answer: Answer) -> tuple[bool, int]:
    return answer.source[answer.candidate.argmax()] == answer.source.max(), 1


def rank_correlation(answer: Answer) -> float:
    """Spearman's, in which ties share their rank."""
    a, b = (
        np.sign(scores[:, None] - scores).sum(1) for scores in (answer.source, answer.candidate)
    )
    return cosine(Answer("", "", a, b))


def token_agreement(answer: Answer) -> tuple[int, int]:
    same = answer.source.argmax(-1) == answer.candidate.argmax(-1)
    return same.sum(), len(same)


def kl(answer: Answer) -> tuple[float, int]:
    """In nats, from the logarithms of two distributions at each step: its sum, and the steps."""
    gaps = np.exp(answer.source) * (answer.source - answer.candidate)
    return max(float(gaps.sum(dtype=np.float64)), 0), len(gaps)


def word_error(answer: Answer) -> tuple[int, int]:
    """The edit distance, and how many words the source has."""
    row = list(range(len(answer.candidate) + 1))
    for word in answer.source:
        above, row = row, [row[0] + 1]
        for place, other in enumerate(answer.candidate):
            substitution = above[place] if word == other else above[place] + 1
            deletion, insertion = above[place + 1] + 1, row[-1] + 1
            row.append(min(substitution, deletion, insertion))
    return row[-1], len(answer.source)


# Against the labels, these give the candidate's figure and then the source's.


def accuracy(answer: Answer) -> tuple[bool, bool] | None:
    if answer.label is None:
        return None
    return answer.candidate == answer.label, answer.source == answer.label


def f1(answer: Answer) -> list[float] | None:
    if answer.label is None:
        return None
    scores = []
    for tags in answer.both:
        shared = (tags & answer.label).sum()
        total = tags.sum() + answer.label.sum()
        scores.append(2 * shared / total if total else 1.0)
    return scores


def mrr(answer: Answer) -> list[float] | None:
    if answer.label is None or np.ptp(answer.label) == 0:
        return None
    best = answer.label == answer.label.max()
    return [1 / (1 + (scores > scores[best].max()).sum()) for scores in answer.both]


def mae(answer: Answer) -> list[float] | None:
    if answer.label is None:
        return None
    known = np.isfinite(answer.label)
    if not known.any():
        return None
    return [np.abs(values.ravel() - answer.label)[known].mean() for values in answer.both]


mae_rise = mae
