"""Turn all samples' values into one figure. None means that they cannot support one."""

import math
from typing import NamedTuple

import numpy as np

from onnxd.worker.evaluate import bounds
from onnxd.worker.evaluate.metrics import GAINED, KEPT, LOST, Tally
from onnxd.worker.values import Array

_PRIOR_WEIGHT_IN_ANSWERS = 60
_NEIGHBOUR_COUNT = 10
# A class with fewer answers, or pixels, than this is too small to judge.
_MIN_ANSWERS_PER_CLASS = 20
# A class is rare if the commonest is this many times as frequent.
_RARITY, _MIN_ANSWERS_PER_RARE_CLASS = 10, 5
# Fewer samples than this say little about a spread or an order.
_MIN_SAMPLES = 5


class Estimate(NamedTuple):
    value: float | None
    low: float | None = None
    high: float | None = None
    source_value: float | None = None
    # The figure that the gate holds against the limit, if that is not the worse bound.
    tested: float | None = None


def mean(values: Array) -> Estimate:
    return pooled_mean(np.column_stack([values, np.ones(len(values))]))


def pooled_mean(pairs: Array) -> Estimate:
    """Each sample gives the sum of its values, and their number."""
    sums, counts = pairs.T
    return Estimate(float(sums.sum() / counts.sum()), *bounds.of_ratio(sums, counts) or ())


def share(pairs: Array) -> Estimate:
    """Each sample gives how many of its answers count, and how many it has."""
    hits, counts = pairs.T
    if not counts.any():
        return Estimate(None)
    return Estimate(min(float(hits.sum() / counts.sum()), 1), *bounds.of_pooled_share(hits, counts))


def proportion(pairs: Array) -> Estimate:
    """As `share`, but a sample weighs the same however many answers it has."""
    hits, counts = pairs.T
    return share(np.column_stack([hits / counts, np.ones(len(counts))]) * counts.mean())


def with_source(pairs: Array) -> Estimate:
    scores = np.column_stack([pairs[:, 0], np.ones(len(pairs))])
    return share(scores)._replace(source_value=float(pairs[:, 1].mean()))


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


def worst_recall(tally: Tally) -> Estimate:
    """The lowest recall or precision of any class, with the source's answers as the truth.

    The other metrics cover the common classes, so one of those fails only by a significant miss.
    A rare class could vanish without their noticing: it must be unchanged, or meet its own bound.
    """
    classes = _by_class(tally)
    commonest = max((kept + lost for kept, lost, _ in classes), default=0)
    # Pairs of hits and misses: one for each class's recall, and one for its precision.
    pairs = {(kept, missed) for kept, lost, gained in classes for missed in (lost, gained)}
    pairs.discard((0, 0))
    # Among many classes some look bad by chance, so each is tested more strictly.
    risk = 0.1 / max(len(classes), 2.5)
    lows, highs, rare_lows, reliable_shares = [], [], [], []
    for kept, missed in pairs:
        count = kept + missed
        low = bounds.of_share(kept, count)[0]
        highs.append(bounds.of_share(kept, count, risk)[1])
        if is_rare_miss := missed and _MIN_ANSWERS_PER_RARE_CLASS <= count < commonest / _RARITY:
            rare_lows.append(low)
        if is_rare_miss or count >= _MIN_ANSWERS_PER_CLASS or highs[-1] < 0.95:
            reliable_shares.append(kept / count)
            lows.append(low)
    high = min(highs, default=1)
    if len(classes) < 2 and high == 1:
        return Estimate(None)
    if not reliable_shares:
        return Estimate(None, None, high, tested=high)
    return Estimate(min(reliable_shares), min(lows), high, tested=min([high, *rare_lows]))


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
