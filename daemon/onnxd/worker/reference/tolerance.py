"""How far one run's outputs are from the source's, in the way that suits each output."""

import math
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from onnxd.runtime.settings import TaskSettings
from onnxd.worker.values import Array, Values, is_float, leaves

# Rounding can flip a close call anywhere in a large map of labels.
_MAX_FLIPPED_LABEL_SHARE = 1e-3
# Models mark what is masked with values such as -1e9, beside which any error would look small.
SENTINEL = 1e4
_Settings = TypeVar("_Settings", bound=TaskSettings)


class MismatchError(Exception):
    """The outputs differ in a way that no tolerance would excuse."""


@dataclass
class Rules:
    """What export has learned about the outputs."""

    task: str = "tensors"
    random: list[str] = field(default_factory=list)
    # The outputs that the task reads.
    decisive: list[str] = field(default_factory=list)
    # Output to the mask input whose zeros mark positions that mean nothing.
    masks: dict[str, str] = field(default_factory=dict)
    # Output of indices to the axis of the scores that they were picked from.
    picks: dict[str, int] = field(default_factory=dict)
    # Output to its usual root mean square, so that a value near zero does not inflate the error.
    scales: dict[str, float] = field(default_factory=dict)
    # Output to the kinds of answer that the task reads from it.
    kinds: dict[str, list[str]] = field(default_factory=dict)
    # Outputs that stay within 0 to 1, so that a single score has its threshold at 0.5.
    probabilities: list[str] = field(default_factory=list)
    # Outputs whose first axis is not the batch.
    unbatched: list[str] = field(default_factory=list)
    # Those of them that are sequences with the batch as their second axis.
    time_first: list[str] = field(default_factory=list)
    # Output to its number of channels.
    channels: dict[str, int] = field(default_factory=dict)
    # Output to the further axes of a sample that may hold its channels.
    channel_axes: dict[str, list[int]] = field(default_factory=dict)
    # Output to the input that it stays close to.
    copies: dict[str, str] = field(default_factory=dict)
    # Input to the outputs whose row is NaN whenever that input's row holds one.
    nan_reaches: dict[str, list[str]] = field(default_factory=dict)
    # Outputs that have one row for each detected box.
    rows: list[str] = field(default_factory=list)
    # Noisy output to the wider tolerance that it gets.
    floors: dict[str, float] = field(default_factory=dict)
    # Noisy outputs that are compared as spectrograms.
    spectral: list[str] = field(default_factory=list)
    # Noisy output to a sentence on how far the source differs from itself.
    unstable: dict[str, str] = field(default_factory=dict)
    # Input to its batch axis. None if the shapes are fixed, which hides the batch axis.
    batch_axes: dict[str, int] | None = None
    # A detector's boxes, scores and classes. Equally good models may give them in another order.
    unordered: list[str] = field(default_factory=list)
    # Whether those outputs hold one image's boxes, without a batch axis.
    boxes_unbatched: bool = False
    # Output to the axis of one sample's classes, where its task or its values show that.
    class_axes: dict[str, int] = field(default_factory=dict)
    # Of a converted model of tables: its columns, in their stored form.
    table: dict[str, Any] | None = None
    # The task's record of settings in its stored form, for `read_settings`.
    settings: dict[str, Any] = field(default_factory=dict)

    def read_settings(self, record: type[_Settings]) -> _Settings:
        return record.from_dict(self.settings)

    def mask(self, name: str, feeds: Values, output: Array) -> Array | None:
        mask = feeds.get(self.masks.get(name, ""))
        fits = mask is not None and output.shape[:2] == mask.shape
        return np.asarray(mask, dtype=bool) if fits else None


def relative_error(expected: Array, actual: Array, scale: float = 0) -> float:
    """Relative L2 error. An infinity must be matched exactly."""
    if expected.dtype == np.float32 and expected.size > 100_000:
        # A language model's logits run to tens of millions; spare them the copies below.
        peak = max(max(array.max(), -array.min()) for array in (actual, expected))
        size = max(float(np.linalg.norm(expected)), scale * math.sqrt(expected.size))
        difference = float(np.linalg.norm(actual - expected))
        if 1e-6 < peak < SENTINEL and size and math.isfinite(difference):
            return difference / size
    kind = np.complex128 if expected.dtype.kind == "c" else np.float64
    expected, actual = expected.astype(kind).ravel(), actual.astype(kind).ravel()
    finite = np.isfinite(expected) & np.isfinite(actual)
    if not finite.all():
        if np.isnan(actual).any() or np.isnan(expected).any():
            raise MismatchError("holds NaN")
        if not np.array_equal(expected[~finite], actual[~finite]):
            raise MismatchError("is infinite where the source is not, or the reverse")
        expected, actual = expected[finite], actual[finite]
    counted = (np.abs(expected) < SENTINEL) | (expected != actual)
    expected, actual = expected[counted], actual[counted]
    difference = float(np.linalg.norm(actual - expected))
    size = max(float(np.linalg.norm(expected)), scale * math.sqrt(expected.size))
    # Against all zeros there is only the absolute error.
    error = difference / size if size else difference
    if not math.isfinite(error):
        raise MismatchError("is too large to compare")
    return error


def spectral_error(expected: Array, actual: Array) -> float:
    """The median log ratio of two spectrograms of 16 time spans by 16 frequency bands.

    The worst half counts: early, late, low or high. A waveform whose phase drifts keeps its
    spectrogram, but silence, a wrong gain or another sound does not.
    """
    if not np.isfinite(actual).all():
        raise MismatchError("holds NaN or an infinity")
    frame_length = min(256, np.atleast_1d(expected).shape[-1] // 4)
    if frame_length < 32:
        return relative_error(expected, actual)

    def spectrogram(signal: Array) -> Array:
        whole_frames = signal[..., : signal.shape[-1] // frame_length * frame_length]
        frames = whole_frames.reshape(*signal.shape[:-1], -1, frame_length)
        power = np.abs(np.fft.rfft(frames * np.hanning(frame_length))) ** 2
        for axis in (-1, -2):
            parts = np.array_split(power, min(16, power.shape[axis]), axis)
            power = np.stack([part.mean(axis) for part in parts], axis)
        return power

    a, b = spectrogram(expected), spectrogram(actual)
    quiet = 1e-6 * a.mean() + 1e-30
    ratios = np.abs(np.log((b + quiet) / (a + quiet))) / 2
    halves = (half for axis in (-1, -2) for half in np.array_split(ratios, 2, axis))
    return max(float(np.median(half, (-1, -2)).max()) for half in halves)


def output_errors(
    rules: Rules, feeds: Values, expected: Values, actual: Values, scores: Values
) -> dict[str, float]:
    errors = {}
    for name, value in expected.items():
        try:
            if name not in actual:
                raise MismatchError("is missing")
            wanted, got = leaves(value), leaves(actual[name])
            if len(wanted) != len(got):
                raise MismatchError(f"has {len(got)} parts, and the source's has {len(wanted)}")
            pairs = zip(wanted, got, strict=True)
            found = [_leaf_error(rules, name, feeds, a, b, scores.get(name)) for a, b in pairs]
            errors[name] = max(found, default=0.0)
        except MismatchError as error:
            raise MismatchError(f'output "{name}" {error}') from None
    return errors


def _leaf_error(
    rules: Rules, name: str, feeds: Values, expected: Array, actual: Array, scores: Array | None
) -> float:
    if expected.dtype != actual.dtype and not {expected.dtype.kind, actual.dtype.kind} <= set("OU"):
        raise MismatchError(f"is {actual.dtype}, and the source's is {expected.dtype}")
    if name in rules.random:
        if is_float(actual) and np.isnan(actual).any():
            raise MismatchError("holds NaN")
        if expected.ndim != actual.ndim:
            raise MismatchError(f"has {actual.ndim} axes, and the source's has {expected.ndim}")
        return 0.0
    if expected.shape != actual.shape:
        raise MismatchError(f"has shape {list(actual.shape)}, not {list(expected.shape)}")
    if scores is not None and not np.array_equal(expected, actual):
        return _pick_error(scores, rules.picks[name], expected, actual)
    if (mask := rules.mask(name, feeds, expected)) is not None:
        if is_float(actual) and (np.isnan(actual) & ~np.isnan(expected)).any():
            raise MismatchError("holds NaN")
        expected, actual = expected[mask], actual[mask]
    if name in rules.spectral:
        return spectral_error(expected, actual)
    if is_float(expected) and rules.table:  # A tree's wrong branch changes only one row of many.
        return _largest_error(expected, actual, rules.scales.get(name, 0))
    if is_float(expected):
        return relative_error(expected, actual, rules.scales.get(name, 0))
    differing = float(np.mean(expected != actual)) if expected.size else 0.0
    # Scaled so that a few flipped labels pass the float32 tolerance, while any more exceed the
    # tolerance of every float type.
    return differing / 10 if differing <= _MAX_FLIPPED_LABEL_SHARE else max(differing, 0.1)


def _largest_error(expected: Array, actual: Array, scale: float) -> float:
    """Relative to each expected number, or to `scale` where that is larger."""
    sizes = np.maximum(np.abs(expected), scale or 1)
    with np.errstate(invalid="ignore"):
        errors = np.where(expected == actual, 0, np.abs(actual - expected) / sizes)
    if np.isnan(errors).any():
        raise MismatchError("holds NaN, or is infinite on one side only")
    return float(errors.max(initial=0))


def _pick_error(scores: Array, axis: int, expected: Array, actual: Array) -> float:
    """Another index is as good as the source's if its score ties with the source's pick."""
    if expected.ndim < scores.ndim:
        expected, actual = np.expand_dims(expected, axis), np.expand_dims(actual, axis)
    expected, actual = expected.astype(np.int64), actual.astype(np.int64)
    repeated = (np.diff(np.sort(actual, axis), axis=axis) == 0).any()
    if repeated or actual.min() < 0 or actual.max() >= scores.shape[axis]:
        raise MismatchError("holds repeated or impossible indices")
    wanted, got = (np.take_along_axis(scores, picks, axis) for picks in (expected, actual))
    moved = expected != actual
    return relative_error(wanted[moved], got[moved])
