"""Collect per-channel statistics of a graph's activations on the tuning samples."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from onnxd.files import digest
from onnxd.messages import WORK
from onnxd.worker import values
from onnxd.worker.graph.watch import open_watching
from onnxd.worker.samples.batches import read_batches
from onnxd.worker.values import Array

_MAX_BATCHES = 32
# Calibration stops after this time, but only once it has seen the minimum number of samples.
_TIME_LIMIT_SECONDS = 8
_MIN_SAMPLES = 16
_MIN_SAMPLES_FOR_CONVOLUTIONS = 96
_SAMPLED_VALUES_PER_ACTIVATION = 300_000
_MAX_CHANNELS_FOR_COVARIANCE = 3072
_COVARIANCE_ROWS_PER_BATCH = 200
_PEAK_FLOOR = 0.05


@dataclass
class ChannelStats:
    """Statistics of one activation. A row is the vector of all channels at one position."""

    low: Array
    high: Array
    mean: Array
    # A random sample of rows, as [rows, channels].
    rows: Array
    rows_per_sample: float
    # How far a channel's peak differs between two halves of the samples, as an RMS log ratio.
    peak_spread: float
    # The covariance between channels. It is collected only for a layer's input.
    covariance: Array | None = None

    def divided(self, divisors: Array) -> ChannelStats:
        """The statistics after each channel is divided by its divisor."""
        covariance = self.covariance
        if covariance is not None:
            covariance = covariance / np.outer(divisors, divisors)
        return replace(
            self,
            low=self.low / divisors,
            high=self.high / divisors,
            mean=self.mean / divisors,
            rows=self.rows / divisors,
            covariance=covariance,
        )

    def of_channels(self, channels: Array) -> ChannelStats:
        """The statistics of these channels, which may repeat."""
        covariance = self.covariance
        if covariance is not None:
            covariance = covariance[np.ix_(channels, channels)]
        return replace(
            self,
            low=self.low[channels],
            high=self.high[channels],
            mean=self.mean[channels],
            rows=self.rows[:, channels],
            covariance=covariance,
        )

    @property
    def peak(self) -> Array:
        """Each channel's largest magnitude."""
        return np.asarray(np.maximum(self.high, -self.low))


class _Observer:
    """Accumulates one activation's statistics, a batch at a time."""

    def __init__(self, channel_axis: int, wants_covariance: bool, rng: np.random.Generator) -> None:
        self._channel_axis, self._wants_covariance, self._rng = channel_axis, wants_covariance, rng
        self.row_count = 0
        self._lows: list[Array] = []
        self._highs: list[Array] = []
        self._sums: list[Array] = []
        self._sampled_rows: list[Array] = []
        self._covariance_rows: list[Array] = []

    def add(self, activation: Array) -> None:
        channels_last = np.atleast_2d(np.moveaxis(activation, self._channel_axis, -1))
        channels = channels_last.shape[-1]
        row_count = activation.size // channels
        if not row_count:
            return
        self.row_count += row_count

        def random_rows(count: int) -> Array:
            picks = self._rng.choice(row_count, min(row_count, count), replace=False)
            return channels_last[np.unravel_index(picks, channels_last.shape[:-1])]

        leading_size = math.prod(activation.shape[: self._channel_axis])
        channels_second = activation.reshape(leading_size, channels, -1)

        def per_channel(operation: np.ufunc) -> Array:
            return np.asarray(operation.reduce(operation.reduce(channels_second, axis=0), axis=1))

        self._lows.append(per_channel(np.minimum))
        self._highs.append(per_channel(np.maximum))
        self._sums.append(per_channel(np.add))
        rows_per_batch = _SAMPLED_VALUES_PER_ACTIVATION // _MAX_BATCHES // channels + 4
        self._sampled_rows.append(random_rows(rows_per_batch))
        if self._wants_covariance and channels <= _MAX_CHANNELS_FOR_COVARIANCE:
            self._covariance_rows.append(random_rows(_COVARIANCE_ROWS_PER_BATCH))

    def stats(self, sample_count: int) -> ChannelStats:
        mean = np.sum(self._sums, axis=0) / self.row_count
        return ChannelStats(
            low=np.min(self._lows, axis=0),
            high=np.max(self._highs, axis=0),
            mean=mean,
            rows=np.concatenate(self._sampled_rows),
            rows_per_sample=self.row_count / sample_count,
            peak_spread=self._peak_spread(),
            covariance=self._covariance(mean),
        )

    def _peak_spread(self) -> float:
        peaks = np.maximum(self._highs, np.negative(self._lows))
        # Without a floor, a channel that is all but dead would decide the spread.
        floor = _PEAK_FLOOR * peaks.max(0).mean() + 1e-30
        even, odd = (peaks[start::2].max(0, initial=0) + floor for start in (0, 1))
        return float(np.sqrt(np.square(np.log(even / odd)).mean()))

    def _covariance(self, mean: Array) -> Array | None:
        # With fewer rows than half the channels, GPTQ would overfit and do worse on other inputs.
        if sum(map(len, self._covariance_rows)) < len(mean) / 2:
            return None
        centred = np.concatenate(self._covariance_rows)
        centred -= mean
        return np.asarray(centred.T @ centred / len(centred))


def calibrate(
    graph: Path,
    channel_axes: Mapping[str, int],
    with_covariance: Collection[object],
    libraries: tuple[str, ...],
) -> dict[str, ChannelStats]:
    """Statistics of each activation named in `channel_axes`. They are cached for the job."""
    key = digest([graph.parent.name, graph.stem, sorted(channel_axes)])[:16]
    cache = Path(WORK, "calibration", f"{key}.npz")
    if not cache.exists():
        observed = _observe(graph, channel_axes, with_covariance, libraries)
        values.save(cache, {name: vars(stats) for name, stats in observed.items()})
        del observed  # The covariances are large, and are about to be loaded again.
    return {name: ChannelStats(**fields) for name, fields in values.load(cache).items()}


def _observe(
    graph: Path,
    channel_axes: Mapping[str, int],
    with_covariance: Collection[object],
    libraries: tuple[str, ...],
) -> dict[str, ChannelStats]:
    model = open_watching(graph, channel_axes, libraries, "basic")
    rng = np.random.default_rng(0)
    observers = {
        name: _Observer(axis, name in with_covariance, rng) for name, axis in channel_axes.items()
    }
    has_convolutions = 1 in channel_axes.values()
    min_samples = _MIN_SAMPLES_FOR_CONVOLUTIONS if has_convolutions else _MIN_SAMPLES
    deadline = time.monotonic() + _TIME_LIMIT_SECONDS
    sample_count = 0
    for batch in itertools.islice(read_batches("tune"), _MAX_BATCHES):
        outputs = model.run(batch.feeds)
        sample_count += batch.rows
        for name in observers:
            observers[name].add(outputs[name])
        if time.monotonic() > deadline and sample_count >= min_samples:
            break
    stats = {}
    for name in channel_axes:
        observer = observers.pop(name)  # Frees each activation's rows as its statistics are made.
        if observer.row_count:
            stats[name] = observer.stats(sample_count)
    return stats
