"""Find outputs that follow an input: a streaming model's state, or an autoencoder's copy."""

import math
import re

import numpy as np

from onnxd.worker.reference.probes import Probe
from onnxd.worker.values import Array, is_float

_STATE = re.compile(r"(?i)(^|_)(state|hidden|memory|carry|[hc]x?)_?\d*(_in)?$")
# As shares of the input's spread: the most that a copy differs from it, and that a step does.
_MAX_CHANGE_OF_COPY, _MAX_CHANGE_OF_STEP = 0.5, 0.1
# A smaller change may be rounding, in which exact candidates differ too.
_MIN_CHANGE = 1e-3


def _pairs(probes: list[Probe]) -> list[tuple[str, str]]:
    """Each input with each output that could replace it. State is usually the last output."""
    return [
        (given, name)
        for given in probes[0].feeds
        if "mask" not in given.lower()
        for name in reversed(probes[0].expected)
        if all(_replaces(probe.expected[name], probe.feeds[given]) for probe in probes)
    ]


def _replaces(output: object, given: object) -> bool:
    """A cache that keeps most of its entries as they are gathers no errors in them."""
    if not isinstance(output, np.ndarray) or not isinstance(given, np.ndarray):
        return False
    if not is_float(output) or not is_float(given) or output.shape != given.shape:
        return False
    return 2 * int(np.sum((output == given) & (given != 0))) <= given.size


def _change(probes: list[Probe], given: str, name: str) -> float:
    """How far the output is from the input, over how far the inputs are from each other."""
    probes = [probe for probe in probes if probe.real] or probes
    shape = probes[0].feeds[given].shape[1:]
    alike = [probe for probe in probes if probe.feeds[given].shape[1:] == shape]

    def rows(arrays: list[Array]) -> Array:
        return np.concatenate([np.atleast_1d(array) for array in arrays], dtype=np.float64)

    before, after = rows([p.feeds[given] for p in alike]), rows([p.expected[name] for p in alike])
    spread = np.linalg.norm(before - before.mean(0 if len(before) > 1 else None))
    return float(np.linalg.norm(after - before) / spread) if spread else math.inf


def copied_inputs(probes: list[Probe]) -> dict[str, str]:
    """By output, the input that it stays close to. Its user may read the difference."""
    return {
        name: given
        for given, name in _pairs(probes)
        if _MIN_CHANGE < _change(probes, given, name) < _MAX_CHANGE_OF_COPY
    }


def state_output(probes: list[Probe]) -> str:
    """An output that its user may pass back in at the next call, or ""."""
    feeds, has_answer = probes[0].feeds, len(probes[0].expected) > 1
    for given, name in _pairs(probes):
        # Without a telling name, state comes after the new data, and its successor with an answer.
        is_later = given != next(iter(feeds)) and math.prod(feeds[given].shape[1:]) > 1
        is_small_step = _change(probes, given, name) < _MAX_CHANGE_OF_STEP
        if _STATE.search(given) or (is_later and has_answer) or is_small_step:
            return name
    return ""
