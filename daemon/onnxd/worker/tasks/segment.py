"""A class for each pixel."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from onnxd.messages import Port
from onnxd.runtime.settings import SegmentSettings
from onnxd.worker.tasks.answers import class_axis
from onnxd.worker.tasks.base import BaseTask, Clues
from onnxd.worker.values import Array

# Where two classes tie, rounding may pick either. This share of pixels may differ.
_MAX_TIED_SHARE = 0.005


def masks_by_label(classes: Array, label: Callable[[int], str]) -> dict[str, Array]:
    """Where each label is, from the class of each pixel. Several classes may have one label."""
    masks: dict[str, Array] = {}
    for index in np.unique(classes).tolist():
        masks[label(index)] = masks.get(label(index), False) | (classes == index)
    return masks


class Task(BaseTask):
    needs = "a first output with a score for each pixel and class"

    def outputs(self, clues: Clues) -> list[Port]:
        return [port] if (port := clues.first(4)) else []

    def recognize(self, clues: Clues) -> str | None:
        if clues.head.endswith("SemanticSegmentation"):
            return f"it is a {clues.head}"
        if clues.stated == "segment":
            return "its architecture is a segmenter's"
        name = clues.outputs[0].name
        return f'its output is a map named "{name}"' if re.search("(?i)seg|mask", name) else None

    def readings(self, clues: Clues, port: Port) -> list[str]:
        if port is not clues.outputs[0]:
            return super().readings(clues, port)
        # Masks may overlap, each with a threshold of its own.
        is_exclusive = (
            clues.head or clues.stated == "segment" or "Softmax" in clues.last_operator(port)
        )
        return ["masks"] if is_exclusive else ["masks", "tags"]

    def settings(self, clues: Clues) -> SegmentSettings:
        shape, count = clues.shape(clues.outputs[0])[1:], len(clues.names())
        axis = {shape[-1]: -1, shape[0]: 0}.get(count, class_axis(shape))
        return SegmentSettings(**vars(self.score_settings(clues)), class_axis=axis)

    def ask(self, model: Any, items: list[Any], **options: Any) -> list[Any]:
        return [masks_by_label(classes, model.label) for classes in model.predict(items)]

    def difference(self, wanted: Any, got: Any, tolerance: float) -> str | None:
        wanted_shape, shape = (next(iter(masks.values())).shape for masks in (wanted, got))
        if shape != wanted_shape:
            return f"the mask has the shape {list(shape)}, not {list(wanted_shape)}"
        changed = 1 - sum(
            (wanted[label] & got[label]).mean() for label in wanted.keys() & got.keys()
        )
        if changed <= max(tolerance, _MAX_TIED_SHARE):
            return None
        return f"{changed:.1%} of the pixels get another class"
