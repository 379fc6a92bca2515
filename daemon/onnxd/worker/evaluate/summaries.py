"""Turn all samples' values into one figure. None means that they cannot support one."""

import math
from typing import NamedTuple

import numpy as np

from onnxd.worker.evaluate.metrics import GAINED, KEPT, LOST, Tally
from onnxd.worker.values import Array

_Z = 1.645  # One-sided 95%.
_PRIOR_ANSWERS = 60
_NEIGHBOURS = 10
# Fewer answers of one class, or pixels, say little of it. So do fewer samples of a spread.
_MIN_ANSWERS, _MIN_SAMPLES = 20, 5


class Estimate(NamedTuple):
    value: float | None
    low: float | None = None
    high: float | None = None
    source_value: float | None = None


def mean(values: Array) -> Estimate:
    middle, margin = float(values.mean()), float(_Z * values.std() / math.sqrt(len(values)))
    return Estimate(middle, middle - margin, middle + margin)


def _wilson(share: float, count: float) -> Estimate:
    """Wilson's interval keeps a width when every sample agrees."""
    middle, scale = share + _Z**2 / (2 * count), 1 + _Z**2 / count
    margin = _Z * math.sqrt(share * (1 - share) / count + _Z**2 / (4 * count**2))
    return Estimate(share, (middle - margin) / scale, min((middle + margin) / scale, 1))


def proportion(values: Array) -> Estimate:
    return _wilson(float(values.mean()), len(values))


# Its count is not that of the samples, so it is never taken for hopeless early.
token_share = proportion


def error_rate(pairs: Array) -> Estimate:
    errors, words = pairs.sum(axis=0).tolist()
    return _wilson(min(errors / words, 1), words) if words else Estimate(None)


def with_source(pairs: Array) -> Estimate:
    return proportion(pairs[:, 0])._replace(source_value=float(pairs[:, 1].mean()))


def means(pairs: Array) -> Estimate:
    return mean(pairs[:, 0])._replace(source_value=float(pairs[:, 1].mean()))


def rise(pairs: Array) -> Estimate:
    before = pairs[:, 1].mean()
    enough = before and len(pairs) >= _MIN_SAMPLES
    return mean((pairs[:, 0] - pairs[:, 1]) / before) if enough else Estimate(None)


def root_ratio(pairs: Array) -> Estimate:
    off, size = pairs.sum(axis=0)
    return Estimate(math.sqrt(off / size if size else off))


def _by_class(tally: Tally) -> list[list[int]]:
    names = {name for name, _ in tally}
    return [[tally[name, how] for how in (KEPT, LOST, GAINED)] for name in names]


def f1_score(tally: Tally) -> Estimate:
    kept, lost, gained = np.reshape(_by_class(tally), (-1, 3)).sum(0).tolist()
    count = kept + (lost + gained) / 2
    return _wilson(kept / count, count) if count else Estimate(None)


def _at_most(kept: int, missed: int, risk: float) -> float:
    """The exact upper bound on a share (Clopper and Pearson's)."""
    shares = np.linspace(0, 1, 4001)[1:-1]
    density = kept * np.log(shares) + (missed - 1) * np.log1p(-shares)
    below = np.cumsum(np.exp(density - density.max()))
    return float(shares[np.searchsorted(below, (1 - risk) * below[-1])])


def worst_recall(tally: Tally) -> Estimate:
    """Of each class's answers, the source's that are kept and the candidate's that are true."""
    classes = _by_class(tally)
    pairs = {(kept, missed) for kept, *own in classes for missed in own if kept + missed}
    # Among many classes some look bad by chance, so each is tested more strictly.
    risk = 0.1 / max(len(classes), 2.5)
    highs = {pair: _at_most(*pair, risk) if pair[1] else 1.0 for pair in pairs}
    telling = [pair for pair in pairs if sum(pair) >= _MIN_ANSWERS or highs[pair] < 0.95]
    high = min(highs.values(), default=1)
    if len(classes) < 2 and high == 1:
        return Estimate(None)
    if not telling:
        return Estimate(None, None, high)
    low = min(_wilson(pair[0] / sum(pair), sum(pair)).low or 0 for pair in pairs)
    return Estimate(min(pair[0] / sum(pair) for pair in telling), low, high)


def worst_overlap(tally: Tally) -> Estimate:
    shares = [own[KEPT] / sum(own) for own in _by_class(tally) if sum(own) >= _MIN_ANSWERS]
    return Estimate(min(shares) if len(shares) > 1 else None)


def worst_spread(sums: Array) -> Estimate:
    """The channel whose error is largest beside its own standard deviation."""
    if not sums.size or sums[0, 0] < _MIN_SAMPLES:
        return Estimate(None)
    middle, square, error = sums[1:] / sums[0]
    # A channel that hardly varies is still rounded, and so are the numbers that it comes from.
    rounding = (2e-5) ** 2 * square + (2e-6) ** 2 * square.mean() + 1e-60
    return Estimate(float(np.sqrt(error / np.maximum(square - middle**2, rounding)).max()))


def pairs_in_order(values: Array) -> Estimate:
    """Of the pairs of samples that the source tells apart, in the worst channel."""
    shares = []
    for a, b in values[:1000].transpose(2, 1, 0) if len(values) >= _MIN_SAMPLES else ():
        if (above := a[:, None] - a > 1e-5 * np.abs(a)).any():
            shares.append(float((b[:, None] > b)[above].mean()))
    return Estimate(min(shares, default=None))


def shared_neighbours(vectors: Array) -> Estimate:
    """How many of each sample's nearest others, by the source, are also the candidate's."""
    if len(vectors) <= 3 * _NEIGHBOURS:
        return Estimate(None)
    units = vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-30)
    a, b = (own @ own.T - 3 * np.eye(len(own)) for own in units.transpose(1, 0, 2))
    found = np.take_along_axis(a, np.argpartition(-b, _NEIGHBOURS)[:, :_NEIGHBOURS], 1)
    # One that ties with the source's last neighbour is as good as that.
    return mean((found >= np.sort(a)[:, -_NEIGHBOURS, None] - 1e-7).mean(1))


def expected_agreement(margins: list[Array]) -> float:
    """Try every observed shift on every lead: far steadier than counting the few that flip."""
    leads, shifted = np.concatenate(margins, axis=1).astype(np.float64)
    shifts = np.sort(np.abs(shifted - leads))
    seen = np.mean(1 - np.searchsorted(shifts, leads, "right") / len(shifts))
    # Among few leads, one close call would decide. So lean on what exponential leads would give.
    smooth = np.mean(-np.expm1(-shifts / max(leads.mean(), 1e-30)))
    return 1 - float(np.average([seen, smooth], weights=[len(leads), _PRIOR_ANSWERS])) / 2
