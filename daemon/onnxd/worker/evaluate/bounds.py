"""One-sided 95% confidence bounds. The unit is always the sample, never a token or a span."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onnxd.worker.values import Array

RISK = 0.05
_Z_SCORE = 1.6449
Bounds = tuple[float, float]


def _student_t(freedom: int) -> float:
    """By the first terms of Cornish and Fisher's series, which are too small below 3."""
    if freedom < 3:
        return (math.inf, 6.32, 2.92)[freedom]
    z = _Z_SCORE
    return z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (80 * freedom**2)


def _beta_quantile(a: float, b: float, chance: float) -> float:
    middle = a / (a + b)
    reach = 12 * math.sqrt(middle * (1 - middle) / (a + b + 1))
    edges = np.linspace(max(middle - reach, 0), min(middle + reach, 1), 20_001)
    points = (edges[1:] + edges[:-1]) / 2
    density = (a - 1) * np.log(points) + (b - 1) * np.log1p(-points)
    below = np.r_[0, np.cumsum(np.exp(density - density.max()))]
    return float(np.interp(chance * below[-1], below, edges))


def of_share(hits: float, count: float, risk: float = RISK) -> Bounds:
    """The exact bounds on a binomial share (Clopper and Pearson's)."""

    def upper(hits: float) -> float:
        if count - hits < 1e-9:
            return 1.0
        if count - hits < 1:  # The density has a pole there. This bound is a little wider.
            return float((1 - risk) ** (1 / count))
        if not hits:
            return float(1 - risk ** (1 / count))
        return _beta_quantile(hits + 1, count - hits, 1 - risk)

    return 1 - upper(count - hits), upper(hits)


def of_pooled_share(hits: Array, counts: Array) -> Bounds:
    """Of sum(hits) / sum(counts), where each sample holds answers that may err together.

    The answers count as so many independent ones as would vary as much (Korn and Graubard). That
    is at least one for each sample, so samples of one answer each get the exact bounds.
    """
    hits, counts = hits[counts > 0], counts[counts > 0]
    samples, total = len(counts), counts.sum()
    share = min(float(hits.sum() / total), 1)
    effective = float(samples)
    if samples > 1 and 0 < share < 1:
        variance = np.square(hits - share * counts).sum() / total**2 * samples / (samples - 1)
        variance *= (_student_t(samples - 1) / _Z_SCORE) ** 2
        effective = max(min(share * (1 - share) / max(variance, 1e-30), total), samples)
    return of_share(share * effective, effective)


def of_ratio(sums: Array, counts: Array) -> Bounds | None:
    """Of sum(sums) / sum(counts). With a count of 1 for each sample, that is the mean."""
    if (samples := len(sums)) < 2:
        return None
    ratio = sums.sum() / counts.sum()
    error = math.sqrt(np.square(sums - ratio * counts).sum() * samples / (samples - 1))
    margin = _student_t(samples - 1) * error / counts.sum()
    return float(ratio - margin), float(ratio + margin)


def by_jackknife(
    value: float, parts: Sequence[Any], figure: Callable[[list[Any]], float | None]
) -> Bounds | None:
    """Of any `figure` of all parts of the samples, from how it moves when one part is left out."""
    without = (figure([*parts[:index], *parts[index + 1 :]]) for index in range(len(parts)))
    figures = [found for found in without if found is not None] if len(parts) > 1 else []
    if len(figures) < 2:
        return None
    margin = _student_t(len(figures) - 1) * math.sqrt((len(figures) - 1) * np.var(figures))
    return value - margin, value + margin


def provable_share(limit: float, count: float) -> float:
    """The true share of changed answers at which `count` of them pass `limit` half of the time."""
    fewest, most = 0, int(limit * count)  # No change at all passes, however few the answers.
    while fewest < most:
        middle = (fewest + most + 1) // 2
        if of_share(middle, count)[1] <= limit:
            fewest = middle
        else:
            most = middle - 1
    return (fewest + math.log(2)) / count  # About the mean of a count that has this median.
