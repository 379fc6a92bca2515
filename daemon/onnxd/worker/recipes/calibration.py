"""Watch a graph's activations on the tuning samples, channel by channel."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from onnxd.messages import WORK
from onnxd.worker import values
from onnxd.worker.graph.watch import open_watching
from onnxd.worker.samples.batches import read_batches
from onnxd.worker.values import Array

_SECONDS = 8
_KEPT_VALUES = 300_000
_MAX_BATCHES, _MIN_SAMPLES = 32, 96
_MAX_PAIRED, _PAIRED_ROWS = 3072, 200


@dataclass
class Channels:
    """One activation. `rows` is a random few of its rows, with channels last."""

    low: Array
    high: Array
    mean: Array
    rows: Array
    rows_per_sample: float
    # Of a layer's input: how its channels vary together.
    covariance: Array | None = None

    def divided(self, by: Array) -> Channels:
        parts = (self.low, self.high, self.mean, self.rows)
        low, high, mean, rows = (part / by for part in parts)
        covariance = None if self.covariance is None else self.covariance / np.outer(by, by)
        return Channels(low, high, mean, rows, self.rows_per_sample, covariance)

    @property
    def peak(self) -> Array:
        return np.asarray(np.maximum(self.high, -self.low))


def calibrate(
    graph: Path, axes: Mapping[str, int], paired: Collection[object], libraries: tuple[str, ...]
) -> dict[str, Channels]:
    """Statistics of the values in `axes`, which gives the channel axis of each.

    Those that are `paired` get their covariance.
    """
    cache = Path(WORK, "calibration", f"{graph.parent.name}-{graph.stem}.npz")
    if not cache.exists():
        values.save(
            cache,
            {name: vars(seen) for name, seen in _watch(graph, axes, paired, libraries).items()},
        )
    return {name: Channels(**fields) for name, fields in values.load(cache).items()}


def _watch(
    graph: Path, axes: Mapping[str, int], paired: Collection[object], libraries: tuple[str, ...]
) -> dict[str, Channels]:
    watched = open_watching(graph, axes, libraries, "basic")
    rng, end = np.random.default_rng(0), time.monotonic() + _SECONDS
    seen: dict[str, list[tuple[Array, ...]]] = {name: [] for name in axes}
    many: dict[str, list[Array]] = {name: [] for name in axes}
    counts, samples = dict.fromkeys(axes, 0), 0
    for batch in itertools.islice(read_batches("tune"), _MAX_BATCHES):
        outputs = watched.run(batch.feeds)
        samples += batch.rows
        for name, axis in axes.items():
            array = outputs[name]
            last = np.atleast_2d(np.moveaxis(array, axis, -1))
            count = array.size // last.shape[-1]
            if not count:
                continue
            picks = rng.choice(
                count, min(count, _KEPT_VALUES // _MAX_BATCHES // last.shape[-1] + 4), False
            )
            rows = last[np.unravel_index(picks, last.shape[:-1])]
            flat = array.reshape(math.prod(array.shape[:axis]), last.shape[-1], -1)
            folds = (np.minimum, np.maximum, np.add)
            ends = (own.reduce(own.reduce(flat).reshape(flat.shape[1], -1), 1) for own in folds)
            seen[name].append((*ends, rows))
            counts[name] += count
            if name in paired and last.shape[-1] <= _MAX_PAIRED:
                picks = rng.choice(count, min(count, _PAIRED_ROWS), False)
                many[name].append(last[np.unravel_index(picks, last.shape[:-1])])
        if time.monotonic() > end and samples >= (_MIN_SAMPLES if 1 in axes.values() else 16):
            break
    result = {}
    for name, parts in seen.items():
        if parts:
            lows, highs, sums, kept = zip(*parts, strict=True)
            mean = np.sum(sums, axis=0) / counts[name]
            rows, rows_per_sample = np.concatenate(kept), counts[name] / samples
            result[name] = Channels(np.min(lows, 0), np.max(highs, 0), mean, rows, rows_per_sample)
        # From fewer rows than this, rounding would be fitted to chance, and do worse on others.
        if many[name] and 2 * sum(map(len, many[name])) >= len(mean):
            centred = np.concatenate(many.pop(name)) - mean
            result[name].covariance = centred.T @ centred / len(centred)
    return result
