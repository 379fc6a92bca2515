"""Find the state of a streaming model: an output that its user passes back in at the next call."""

import re

import numpy as np

from onnxd.worker.reference.probes import Probe
from onnxd.worker.values import is_float

_STATE = re.compile(r"(?i)state$|^(h|c)[0x]?$|(^|_)(hidden|memory|carry)$")


def state_output(probes: list[Probe]) -> str:
    """The first output that could replace an input, or ""."""
    inputs, outputs = list(probes[0].feeds), list(probes[0].expected)
    if len(inputs) < 2:
        return ""
    for position, given in enumerate(inputs):
        value = probes[0].feeds[given]
        if not isinstance(value, np.ndarray) or not is_float(value) or "mask" in given.lower():
            continue
        # Without a telling name, it must come with new data, and its successor with an answer.
        is_in_usual_place = position > 0 and len(outputs) > 1 and np.prod(value.shape[1:]) > 1
        if _STATE.search(given) or is_in_usual_place:
            for name in reversed(outputs):
                if all(_replaces(probe.expected[name], probe.feeds[given]) for probe in probes):
                    return name
    return ""


def _replaces(output: object, given: np.ndarray) -> bool:
    """A cache that keeps most of its entries as they are gathers no errors in them."""
    if not isinstance(output, np.ndarray) or not is_float(output) or output.shape != given.shape:
        return False
    return 2 * int(np.sum((output == given) & (given != 0))) <= given.size
