"""Watch a graph's activations on the tuning samples, channel by channel."""

from __future__ import annotations

import itertools
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from onnxd.messages import WORK, Session
from onnxd.worker import sessions, values
from onnxd.worker.samples.batches import read_batches
from onnxd.worker.values import Array

_SECONDS = 8
_KEPT_VALUES = 300_000
_MOST_BATCHES = 20


@dataclass
class Channels:
    """One activation. `rows` is a random few of its rows, with channels last."""

    low: Array
    high: Array
    mean: Array
    rows: Array
    rows_per_sample: float

    def divided(self, by: Array) -> Channels:
        parts = (self.low, self.high, self.mean, self.rows)
        low, high, mean, rows = (part / by for part in parts)
        return Channels(low, high, mean, rows, self.rows_per_sample)

    @property
    def peak(self) -> Array:
        return np.asarray(np.maximum(self.high, -self.low))


def calibrate(
    graph: Path, axes: Mapping[str, int], libraries: tuple[str, ...]
) -> dict[str, Channels]:
    """Statistics of the values in `axes`, which gives the channel axis of each."""
    cache = Path(WORK, "calibration", f"{graph.parent.name}.npz")
    if not cache.exists():
        values.save(
            cache, {name: vars(seen) for name, seen in _watch(graph, axes, libraries).items()}
        )
    return {name: Channels(**fields) for name, fields in values.load(cache).items()}


def _watch(graph: Path, axes: Mapping[str, int], libraries: tuple[str, ...]) -> dict[str, Channels]:
    model = onnx.load(graph, load_external_data=False)
    known = {value.name for value in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in axes if name not in known)
    scratch = graph.with_name("watched.onnx")  # Beside it, to find its external data.
    try:
        onnx.save(model, scratch)
        del model
        session = Session(optimization="basic", libraries=libraries)
        watched = sessions.open_model(scratch, sessions.resting(session))
    finally:
        scratch.unlink()
    rng, end = np.random.default_rng(0), time.monotonic() + _SECONDS
    seen: dict[str, list[tuple[Array, ...]]] = {name: [] for name in axes}
    counts, samples = dict.fromkeys(axes, 0), 0
    for batch in itertools.islice(read_batches("tune"), _MOST_BATCHES):
        outputs = watched.run(batch.feeds)
        samples += batch.rows
        for name, axis in axes.items():
            array = outputs[name]
            others = tuple(i for i in range(array.ndim) if i != axis % array.ndim)
            last = np.atleast_2d(np.moveaxis(array, axis, -1))
            count = array.size // last.shape[-1]
            if not count:
                continue
            picks = rng.choice(
                count, min(count, _KEPT_VALUES // _MOST_BATCHES // last.shape[-1] + 4), False
            )
            rows = last[np.unravel_index(picks, last.shape[:-1])]
            seen[name].append((array.min(others), array.max(others), array.sum(others), rows))
            counts[name] += count
        if time.monotonic() > end and samples >= 16:
            break
    result = {}
    for name, parts in seen.items():
        if parts:
            lows, highs, sums, kept = zip(*parts, strict=True)
            mean = np.sum(sums, axis=0) / counts[name]
            result[name] = Channels(
                np.min(lows, 0),
                np.max(highs, 0),
                mean,
                np.concatenate(kept),
                counts[name] / samples,
            )
    return result


def grid(seen: Channels, method: str) -> tuple[np.float32, np.uint8]:
    """The step and zero point of an activation, by "minmax" or by least squared error, "mse"."""
    low, high = min(float(seen.low.min()), 0), max(float(seen.high.max()), 1e-12)
    if method == "mse":
        # The sampled rows may hold no extreme, so each channel's own are counted in as rare values.
        rare = np.r_[seen.low, seen.high]
        rarity = 1 / (32 * seen.rows_per_sample * len(seen.low))

        def loss(share: float) -> float:
            def clipped(found: Array) -> Array:
                return np.asarray((found - found.clip(low * share, high * share)) ** 2)

            rounding = ((high - low) * share / 255) ** 2 / 12 * np.mean(seen.rows != 0)
            return float(rounding + clipped(seen.rows).mean() + rarity * clipped(rare).sum())

        share = min(np.geomspace(0.15, 1, 16), key=loss)
        low, high = low * share, high * share
    step = (high - low) / 255
    return np.float32(step), np.uint8(round(-low / step))
