"""Answers that lie in a few of an output's many values: a text, and a heatmap's peaks."""

import itertools
from typing import Any

import numpy as np

from onnxd.worker.values import Array

# A longer row of classes belongs to points or anchors, whose order spells nothing.
_MAX_FRAMES_WITH_BLANKS, _MAX_FRAMES_WITHOUT_BLANKS = 1024, 128
_MIN_BLANK_SHARE = 1 / 3
# Longer runs are segments, such as the stages of sleep, in which each frame is an answer.
_MAX_FRAMES_PER_SYMBOL = 4
_MAX_SHARE_OF_PEAK = 0.1
# Noise rises no further above its median than it falls below.
_MIN_HEIGHT_OVER_DEPTH = 2
# A lower peak, as a share of the highest or as a probability, marks nothing.
_MIN_HEIGHT = 0.25


def texts(wanted: Array, got: Array) -> tuple[str, str] | None:
    """What two rows of classes spell, if the first looks like a word, or like CTC's frames."""
    if wanted.ndim != 1 or not 1 < len(wanted) <= _MAX_FRAMES_WITH_BLANKS:
        return None
    classes, counts = np.unique(wanted, return_counts=True)
    blank, blanks = classes[counts.argmax()], counts.max()
    if blanks <= max(_MIN_BLANK_SHARE * len(wanted), 1):
        if len(wanted) > _MAX_FRAMES_WITHOUT_BLANKS:
            return None
        blank, blanks = None, 0
    symbols = _symbols(wanted, blank)
    if len(wanted) - blanks > _MAX_FRAMES_PER_SYMBOL * len(symbols):
        return None
    return " ".join(symbols), " ".join(_symbols(got, blank))


def _symbols(frames: Array, blank: Any) -> list[str]:
    return [str(symbol) for symbol, _ in itertools.groupby(frames) if symbol != blank]


def peaks(wanted: Array, got: Array, are_probabilities: bool) -> tuple[Array, Array]:
    """Where both are highest, in each channel in which the first has a narrow, pointed peak."""
    wanted, got = (scores.reshape(-1, scores.shape[-1]) for scores in (wanted, got))
    heights = np.nan_to_num(wanted, posinf=0, neginf=0).astype(np.float64)
    heights -= np.median(heights, 0)
    top = heights.max(0)
    upper_half, tip = ((heights > share * top).sum(0) for share in (0.5, 0.9))
    has_peak = (
        (top > _MIN_HEIGHT * (1 if are_probabilities else top.max()))
        & (top > _MIN_HEIGHT_OVER_DEPTH * -heights.min(0))
        & (upper_half <= _MAX_SHARE_OF_PEAK * len(wanted))
        & (tip <= np.maximum(upper_half / 2, 1))
    )
    return wanted[:, has_peak].argmax(0), got[:, has_peak].argmax(0)
