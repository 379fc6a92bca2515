"""The limits of the range that static scales were calibrated on, as the tuning samples set them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from onnxd.worker.values import Array, Values

# The readings that a watched graph may put out, each as [rows, readings]: each input's maximum and
# negated minimum, each watched activation's share of clipped channels and negated span, and the
# worst channel's share of clipped positions.
EXTREMES, CLIPPED, FAINTNESS = "onnxd_extremes", "onnxd_clipped", "onnxd_faintness"
SATURATION = "onnxd_saturation"
# An input may pass the samples' extreme by this share of their range.
_INPUT_HEADROOM = 0.1
# A row may clip this many times as widely as the worst sample, and a little more.
_CLIPPING_FACTOR, _CLIPPING_ALLOWANCE = 1.5, 0.05
# A row must span this share of what the faintest sample spans. A dark or blurred photo spans so few
# steps of a scale that int8 moves its answer several times as far as usual.
_MIN_SPAN_SHARE = 0.85


def _extreme_limits(worst: Array) -> Array:
    ranges = worst.reshape(-1, 2).sum(1).repeat(2)
    return np.asarray(worst + _INPUT_HEADROOM * ranges)


def _clipping_limits(worst: Array) -> Array:
    """At most halfway between the worst sample's share and 1."""
    return np.asarray(np.minimum(worst * _CLIPPING_FACTOR + _CLIPPING_ALLOWANCE, (1 + worst) / 2))


def _faintness_limits(worst: Array) -> Array:
    return worst * _MIN_SPAN_SHARE


# What gives each reading's limits.
READINGS = {
    EXTREMES: _extreme_limits,
    CLIPPED: _clipping_limits,
    SATURATION: _clipping_limits,
    FAINTNESS: _faintness_limits,
}


def _stored(numbers: Array) -> tuple[float, ...]:
    return tuple(np.nan_to_num(numbers.astype(np.float32)).tolist())


@dataclass(frozen=True)
class Guard:
    """int8 errs more as a row nears a limit, so the margin of its decisions widens on the way."""

    limits: dict[str, tuple[float, ...]]
    # The highest readings of any tuning sample.
    worst: dict[str, tuple[float, ...]]
    # What is added to the margin at a limit. It grows with the square of the way there.
    widening: float

    @classmethod
    def around(cls, tuning: Sequence[Values], widening: float) -> Self:
        """`tuning` has the readings of each batch."""
        limits, worst = {}, {}
        for name, limits_of in READINGS.items():
            if name in tuning[0]:
                rows = np.concatenate([readings[name] for readings in tuning])
                highest = np.fmax.reduce(rows, dtype=float)
                limits[name], worst[name] = _stored(limits_of(highest)), _stored(highest)
        return cls(limits, worst, widening)

    def _joined(self, by_name: Values) -> Array:
        return np.concatenate([by_name[name] for name in self.limits], -1, dtype=np.float32)

    def ramps(self) -> tuple[Array, Array]:
        """Each reading's start and slope. The square of its rise is added to the margin."""
        starts = self._joined(self.worst)
        ways = self._joined(self.limits) - starts
        height = np.float32(np.sqrt(self.widening))
        return starts, np.divide(height, ways, out=np.zeros_like(ways), where=ways > 0)

    def is_outside(self, readings: Values) -> Array:
        if not self.limits:
            return np.zeros(1, bool)
        return np.asarray((self._joined(readings) > self._joined(self.limits)).any(1))

    def added_margin(self, readings: Values) -> Array:
        if not self.limits:
            return np.zeros(1, np.float32)
        starts, slopes = self.ramps()
        return np.asarray(np.fmax((self._joined(readings) - starts) * slopes, 0).max(1) ** 2)
