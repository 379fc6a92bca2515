"""Say how a method's answer to one item differs from the answer of the model's own library.

Each function returns a clause, or None if the answers agree. None quotes the item.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from onnxd.worker.errors import listed
from onnxd.worker.reference.tolerance import relative_error


def in_numbers(noun: str, wanted: Any, got: Any, tolerance: float, scale: float = 0) -> str | None:
    """The error is relative to the wanted numbers, or to `scale` where they are smaller."""
    wanted, got = (np.squeeze(np.asarray(numbers, np.float64)) for numbers in (wanted, got))
    if wanted.shape != got.shape:
        return f"{noun} have the shape {list(got.shape)}, not {list(wanted.shape)}"
    error = relative_error(wanted, got, scale)
    return None if error <= tolerance else f"{noun} are off by {error:.2g}"


def in_scores(
    wanted: Mapping[str, float], got: Mapping[str, float], tolerance: float
) -> str | None:
    """Of probabilities by label."""
    if missing := sorted(wanted.keys() - got.keys()):
        return f"these labels are missing: {listed([*map(str, missing)], 3)}"
    error = np.max([abs(score - got[label]) for label, score in wanted.items()])
    return None if error <= tolerance else f"the scores are off by {error:.2g}"


def scores_by_label(answer: list[dict[str, Any]]) -> dict[str, float]:
    """Where several classes have one name, the highest score counts."""
    lowest_first = sorted(answer, key=lambda entry: entry["score"])
    return {entry["label"]: float(entry["score"]) for entry in lowest_first}
