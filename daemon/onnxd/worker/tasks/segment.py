"""A class for each pixel."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from onnxd.messages import Port
from onnxd.runtime.settings import SegmentSettings
from onnxd.worker.tasks.answers import class_axis
from onnxd.worker.tasks.base import BaseTask, Clues
from onnxd.worker.tasks.clues import NO_LOGITS
from onnxd.worker.values import Array

# Where two classes tie, rounding may pick either. This share of pixels may differ.
_MAX_TIED_SHARE = 0.005
_MAX_CHANNELS = 4


def masks_by_label(classes: Array, label: Callable[[int], str]) -> dict[str, Array]:
    """Where each label is, from the class of each pixel. Several classes may have one label."""
    masks: dict[str, Array] = {}
    for index in np.unique(classes).tolist():
        masks[label(index)] = masks.get(label(index), False) | (classes == index)
    return masks


def _class_axis(clues: Clues, shape: tuple[int, ...]) -> int:
    """The axis that leaves a map in the proportions of the image, where only one does."""
    image = (clues.graph.inputs[0].shape or ())[1:] if clues.graph and clues.graph.inputs else ()
    sides = [side for side in image if isinstance(side, int) and side > _MAX_CHANNELS]
    if len(sides) == 2:
        maps = {0: shape[1:], -1: shape[:-1]}
        fitting = [
            axis for axis, (rows, columns) in maps.items() if rows * sides[1] == columns * sides[0]
        ]
        if len(fitting) == 1:
            return fitting[0]
    return class_axis(shape)


class Task(BaseTask):
    needs = "a first output with a score for each pixel and class"

    def outputs(self, clues: Clues) -> list[Port]:
        return [port] if (port := clues.answer(4)) else []

    def recognize(self, clues: Clues) -> str | None:
        if clues.head.endswith("SemanticSegmentation"):
            return f"it is a {clues.head}"
        if clues.stated == "segment":
            return "its architecture is a segmenter's"
        name = self.outputs(clues)[0].name
        return f'its output is a map named "{name}"' if re.search("(?i)seg|mask", name) else None

    def readings(self, clues: Clues, port: Port) -> list[str]:
        if port not in self.outputs(clues):
            return super().readings(clues, port)
        # Masks may overlap, each with a threshold of its own.
        is_exclusive = (
            clues.head or clues.stated == "segment" or "Softmax" in clues.last_operator(port)
        )
        return ["masks"] if is_exclusive else ["masks", "tags"]

    def settings(self, clues: Clues) -> SegmentSettings:
        shape, count = clues.shape(self.outputs(clues)[0])[1:], len(clues.names())
        axis = {shape[-1]: -1, shape[0]: 0}.get(count, _class_axis(clues, shape))
        return SegmentSettings(**vars(self.score_settings(clues)), class_axis=axis)

    def obstacle(self, clues: Clues) -> str | None:
        (port,) = self.outputs(clues)
        if clues.head or clues.stated == "segment":
            return None
        if clues.shape(port)[1:][self.settings(clues).class_axis] > 1:
            is_overlapping = clues.last_operator(port) == "Sigmoid"
            return "its masks have a sigmoid each, so they may overlap" if is_overlapping else None
        scores = np.concatenate([example[port.name].ravel() for example in clues.examples])
        is_positive = scores.min() >= 0 and (clues.has_samples or not (scores % 1).any())
        return NO_LOGITS if is_positive and not clues.gives_chances(port) else None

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
