"""Boxes around objects."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .images import Placement
from .methods import LabelledModel, sigmoid, softmax
from .settings import DetectSettings

# Of two boxes of one class with a greater intersection over union, the weaker is dropped.
_MAX_OVERLAP = {"yolo": 0.7, "yolov5": 0.45}
_MAX_BOXES = 300
# The columns of a detection that follow its four coordinates.
_SCORE, _CLASS = 4, 5


def overlaps(box: Any, others: Any) -> Any:
    """The intersection over union of one box with each of the others, all given by corners."""
    sides = np.minimum(box[2:4], others[:, 2:4]) - np.maximum(box[:2], others[:, :2])
    shared = sides.clip(0).prod(1)
    areas = (box[2:4] - box[:2]).prod() + (others[:, 2:4] - others[:, :2]).prod(1)
    return shared / np.maximum(areas - shared, 1e-30)


def _corners(boxes: Any) -> Any:
    """From each box's centre and size."""
    return np.c_[boxes[:, :2] - boxes[:, 2:4] / 2, boxes[:, :2] + boxes[:, 2:4] / 2]


def _non_maximum_suppression(rows: Any, max_overlap: float) -> Any:
    kept: list[Any] = []
    while len(rows) and len(kept) < _MAX_BOXES:
        best, rows = rows[0], rows[1:]
        kept.append(best)
        rows = rows[(overlaps(best, rows) <= max_overlap) | (rows[:, _CLASS] != best[_CLASS])]
    return np.reshape(kept, (-1, 6))


def detections(outputs: Mapping[str, Any], settings: DetectSettings, threshold: float) -> Any:
    """One image's, best first. A row is two corners, a score and a class."""
    first, *others = (np.asarray(outputs[name], np.float64) for name in settings.outputs)
    if settings.layout == "detr":
        scores = softmax(first)[:, :-1]  # The last class means no object.
        rows = np.c_[_corners(others[0]), scores.max(1), scores.argmax(1)]
    elif settings.layout == "detr-sigmoid":
        scores = sigmoid(first)
        queries, classes = np.nonzero(scores > threshold)
        rows = np.c_[_corners(others[0])[queries], scores[queries, classes], classes]
    elif settings.layout == "yolo":
        rows = np.c_[_corners(first.T), first[4:].max(0), first[4:].argmax(0)]
    elif settings.layout == "yolov5":  # The fifth column says whether there is any object.
        rows = np.c_[_corners(first), first[:, 4] * first[:, 5:].max(1), first[:, 5:].argmax(1)]
    else:  # Corners, a score and perhaps a class: in one output, or in one output each.
        rows = np.column_stack([first, *others, np.zeros(len(first))])[:, :6]
    rows = rows[rows[:, _SCORE] > threshold]
    rows = rows[np.argsort(-rows[:, _SCORE], kind="stable")]
    if settings.layout in _MAX_OVERLAP:
        return _non_maximum_suppression(rows, _MAX_OVERLAP[settings.layout])
    return rows[: settings.max_boxes]


class Detector(LabelledModel):
    settings: DetectSettings

    def predict(self, items: Any, threshold: float | None = None) -> Any:
        """For each image, {"label", "score", "box"}, best first.

        A box is [left, top, right, bottom], in the image's own pixels.
        """
        min_score = self.settings.threshold if threshold is None else threshold

        def decode(outputs: dict[str, Any], placement: Placement | None) -> list[dict[str, Any]]:
            rows = detections(outputs, self.settings, min_score)
            points = rows[:, :4].reshape(-1, 2, 2)
            if placement:
                points = self._in_image(points, placement)
            return [
                {"label": self.label(int(row[_CLASS])), "score": float(row[_SCORE]), "box": box}
                for row, box in zip(rows, points.reshape(-1, 4).tolist(), strict=True)
            ]

        return self._answer_each(items, decode)

    def _in_image(self, points: Any, placement: Placement) -> Any:
        if "detr" in self.settings.layout:
            # Its boxes run from 0 to 1, and transformers lets them reach past the image.
            return (points * placement.input_size + placement.corner) / placement.scale
        return ((points + placement.corner) / placement.scale).clip(0, placement.size)


MODEL, SETTINGS = Detector, DetectSettings
