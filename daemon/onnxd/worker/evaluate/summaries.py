"""Turn all samples' values into one figure. None means that they cannot support one."""

import math
from typing import NamedTuple

import numpy as np

from onnxd.worker.evaluate.metrics import GAINED, KEPT, LOST, Tally
from onnxd.worker.values import Array

_Z_SCORE = 1.645  # One-sided 95%.
_PRIOR_WEIGHT_IN_ANSWERS = 60
_NEIGHBOUR_COUNT = 10
# A class with fewer answers, or pixels, than this is too small to judge.
_MIN_ANSWERS_PER_CLASS = 20
# Fewer samples than this say little about a spread or an order.
_MIN_SAMPLES = 5


class Estimate(NamedTuple):
    value: float | None
    low: float | None = None
    high: float | None = None
    source_value: float | None = None


def mean(values: Array) -> Estimate:
    middle, margin = float(values.mean()), float(_Z_SCORE * values.std() / math.sqrt(len(values)))
    return Estimate(middle, middle - margin, middle + margin)


def _wilson(share: float, count: float) -> Estimate:
    """Wilson's interval keeps a width when every sample agrees."""
    middle, scale = share + _Z_SCORE**2 / (2 * count), 1 + _Z_SCORE**2 / count
    margin = _Z_SCORE * math.sqrt(share * (1 - share) / count + _Z_SCORE**2 / (4 * count**2))
    return Estimate(share, (middle - margin) / scale, min((middle + margin) / scale, 1))


def proportion(values: Array) -> Estimate:
    return _wilson(float(values.mean()), len(values))


# A separate name, as this counts tokens and not samples, so evaluation must not stop early on it.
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
    if not before or len(pairs) < _MIN_SAMPLES:
        return Estimate(None)
    return mean((pairs[:, 0] - pairs[:, 1]) / before)


def root_ratio(pairs: Array) -> Estimate:
    squared_error, squared_norm = pairs.sum(axis=0)
    return Estimate(math.sqrt(squared_error / squared_norm if squared_norm else squared_error))


def _by_class(tally: Tally) -> list[list[int]]:
    names = {name for name, _ in tally}
    return [[tally[name, outcome] for outcome in (KEPT, LOST, GAINED)] for name in names]


def f1_score(tally: Tally) -> Estimate:
    kept, lost, gained = np.reshape(_by_class(tally), (-1, 3)).sum(0).tolist()
    count = kept + (lost + gained) / 2
    return _wilson(kept / count, count) if count else Estimate(None)


def _upper_bound(kept: int, missed: int, risk: float) -> float:
    """The exact upper bound on a share (Clopper and Pearson's)."""
    shares = np.linspace(0, 1, 4001)[1:-1]
    density = kept * np.log(shares) + (missed - 1) * np.log1p(-shares)
    below = np.cumsum(np.exp(density - density.max()))
    return float(shares[np.searchsorted(below, (1 - risk) * below[-1])])


def worst_recall(tally: Tally) -> Estimate:
    """The lowest recall or precision of any class, with the source's answers as the truth."""
    classes = _by_class(tally)
    # Pairs of hits and misses: one for each class's recall, and one for its precision.
    pairs = set()
    for kept, lost, gained in classes:
        pairs |= {(kept, lost), (kept, gained)}
    pairs.discard((0, 0))
    # Among many classes some look bad by chance, so each is tested more strictly.
    risk = 0.1 / max(len(classes), 2.5)
    lows, highs, reliable_shares = [], [], []
    for kept, missed in pairs:
        count = kept + missed
        upper = _upper_bound(kept, missed, risk) if missed else 1.0
        highs.append(upper)
        lows.append(_wilson(kept / count, count).low or 0)
        if count >= _MIN_ANSWERS_PER_CLASS or upper < 0.95:
            reliable_shares.append(kept / count)
    high = min(highs, default=1)
    if len(classes) < 2 and high == 1:
        return Estimate(None)
    if not reliable_shares:
        return Estimate(None, None, high)
    return Estimate(min(reliable_shares), min(lows), high)


def worst_overlap(tally: Tally) -> Estimate:
    large_classes = [counts for counts in _by_class(tally) if sum(counts) >= _MIN_ANSWERS_PER_CLASS]
    shares = [counts[KEPT] / sum(counts) for counts in large_classes]
    return Estimate(min(shares) if len(shares) > 1 else None)


def worst_spread(sums: Array) -> Estimate:
    """The channel whose error is largest relative to its standard deviation."""
    if not sums.size or sums[0, 0] < _MIN_SAMPLES:
        return Estimate(None)
    middle, square, error = sums[1:] / sums[0]
    # A channel that hardly varies is still rounded, and so are the numbers that it comes from.
    rounding = (2e-5) ** 2 * square + (2e-6) ** 2 * square.mean() + 1e-60
    return Estimate(float(np.sqrt(error / np.maximum(square - middle**2, rounding)).max()))


def pairs_in_order(values: Array) -> Estimate:
    """The share of sample pairs that keep the source's order, in the worst channel."""
    if len(values) < _MIN_SAMPLES:
        return Estimate(None)
    shares = []
    for source, candidate in values[:1000].transpose(2, 1, 0):
        above = source[:, None] - source > 1e-5 * np.abs(source)
        if above.any():
            shares.append(float((candidate[:, None] > candidate)[above].mean()))
    return Estimate(min(shares, default=None))


def shared_neighbours(vectors: Array) -> Estimate:
    """How many of each sample's nearest others, by the source, are also the candidate's."""
    if len(vectors) <= 3 * _NEIGHBOUR_COUNT:
        return Estimate(None)
    units = vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-30)
    # Lowering the diagonal keeps a sample from being its own neighbour.
    source, candidate = (side @ side.T - 3 * np.eye(len(side)) for side in units.transpose(1, 0, 2))
    neighbours = np.argpartition(-candidate, _NEIGHBOUR_COUNT)[:, :_NEIGHBOUR_COUNT]
    similarities = np.take_along_axis(source, neighbours, 1)
    # A neighbour that ties with the source's last neighbour counts too.
    cutoff = np.sort(source)[:, -_NEIGHBOUR_COUNT, None] - 1e-7
    return mean((similarities >= cutoff).mean(1))


def expected_agreement(margins: list[Array]) -> float:
    """Estimate agreement from each answer's lead over the runner-up, before and after.

    Trying every observed shift on every lead is far steadier than counting the few flipped answers.
    """
    leads, shifted = np.concatenate(margins, axis=1).astype(np.float64)
    shifts = np.sort(np.abs(shifted - leads))
    seen = np.mean(1 - np.searchsorted(shifts, leads, "right") / len(shifts))
    # Among few leads, one close call would decide. So lean on what exponential leads would give.
    smooth = np.mean(-np.expm1(-shifts / max(leads.mean(), 1e-30)))
    return 1 - float(np.average([seen, smooth], weights=[len(leads), _PRIOR_WEIGHT_IN_ANSWERS])) / 2
