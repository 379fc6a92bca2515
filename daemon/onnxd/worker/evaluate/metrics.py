"""Each metric as a function of one sample's answers, and the ways to sum those up."""

import math
from typing import NamedTuple

import numpy as np

from onnxd.worker.tasks.answers import Answer
from onnxd.worker.values import Array

_Z = 1.645  # One-sided 95%.
_PRIOR_ANSWERS = 60


def agreement(answer: Answer) -> float:
    same = np.asarray(answer.source == answer.candidate)
    return float(same.mean()) if same.size else 1.0


def cosine(answer: Answer) -> float:
    a, b = answer.source, answer.candidate
    norms = float(np.linalg.norm(a) * np.linalg.norm(b))
    return float(np.vdot(a, b)) / norms if norms else float(np.array_equal(a, b))


def relative_error(answer: Answer) -> tuple[float, float]:
    return np.square(answer.candidate - answer.source).sum(), np.square(answer.source).sum()


def accuracy(answer: Answer) -> tuple[bool, bool] | None:
    if answer.label is None:
        return None
    return answer.candidate == answer.label, answer.source == answer.label


class Estimate(NamedTuple):
    value: float
    low: float | None = None
    high: float | None = None
    source_value: float | None = None


def mean(values: Array) -> Estimate:
    middle, margin = float(values.mean()), float(_Z * values.std() / math.sqrt(len(values)))
    return Estimate(middle, middle - margin, middle + margin)


def proportion(values: Array) -> Estimate:
    """With Wilson's interval, which keeps a width when every sample agrees."""
    share, count = float(values.mean()), len(values)
    middle, scale = share + _Z**2 / (2 * count), 1 + _Z**2 / count
    margin = _Z * math.sqrt(share * (1 - share) / count + _Z**2 / (4 * count**2))
    return Estimate(share, (middle - margin) / scale, min((middle + margin) / scale, 1))


def with_source(pairs: Array) -> Estimate:
    """Of whether the candidate is right, and whether the source is."""
    return proportion(pairs[:, 0])._replace(source_value=float(pairs[:, 1].mean()))


def root_ratio(pairs: Array) -> Estimate:
    off, size = pairs.sum(axis=0)
    return Estimate(math.sqrt(off / size if size else off))


def expected_agreement(margins: list[Array]) -> float:
    """Try every observed shift on every lead: far steadier than counting the few that flip."""
    leads, shifted = np.concatenate(margins, axis=1).astype(np.float64)
    shifts = np.sort(np.abs(shifted - leads))
    seen = np.mean(1 - np.searchsorted(shifts, leads, "right") / len(shifts))
    # Among few leads, one close call would decide. So lean on what exponential leads would give.
    smooth = np.mean(-np.expm1(-shifts / max(leads.mean(), 1e-30)))
    return 1 - float(np.average([seen, smooth], weights=[len(leads), _PRIOR_ANSWERS])) / 2
