"""Boxes around objects."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from onnxd.runtime.methods import TaskModel, sigmoid, softmax
from onnxd.runtime.session import MODELS

_NMS_OVERLAP, _MAX_BOXES = 0.7, 300


def overlaps(box: Any, others: Any) -> Any:
    """The intersection over union of one box with each of the others, all given by corners."""
    sides = np.minimum(box[2:4], others[:, 2:4]) - np.maximum(box[:2], others[:, :2])
    shared = sides.clip(0).prod(1)
    areas = (box[2:4] - box[:2]).prod() + (others[:, 2:4] - others[:, :2]).prod(1)
    return shared / np.maximum(areas - shared, 1e-30)


def _corners(boxes: Any) -> Any:
    return np.c_[boxes[:, :2] - boxes[:, 2:4] / 2, boxes[:, :2] + boxes[:, 2:4] / 2]


def detections(outputs: Mapping[str, Any], how: Mapping[str, Any], threshold: float) -> Any:
    """One image's, best first. A row is two corners, a score and a class."""
    first, *more = (np.asarray(outputs[name], np.float64) for name in how["outputs"])
    if how["layout"] == "detr":
        scores = softmax(first)[:, :-1]
        rows = np.c_[_corners(more[0]), scores.max(1), scores.argmax(1)]
    elif how["layout"] == "detr-sigmoid":
        queries, classes = np.nonzero((scores := sigmoid(first)) > threshold)
        rows = np.c_[_corners(more[0])[queries], scores[queries, classes], classes]
    elif how["layout"] == "yolo":
        rows = np.c_[_corners(first.T), first[4:].max(0), first[4:].argmax(0)]
    else:  # Corners, a score and perhaps a class: in one output, or in one each.
        rows = np.column_stack([first, *more, np.zeros(len(first))])[:, :6]
    rows = rows[rows[:, 4] > threshold]
    rows = rows[np.argsort(-rows[:, 4], kind="stable")]
    if how["layout"] != "yolo":
        return rows
    kept: list[Any] = []
    while len(rows) and len(kept) < _MAX_BOXES:
        best, rows = rows[0], rows[1:]
        kept.append(best)
        rows = rows[(overlaps(best, rows) <= _NMS_OVERLAP) | (rows[:, 5] != best[5])]
    return np.reshape(kept, (-1, 6))


class Detector(TaskModel):
    def predict(self, items: Any, threshold: float | None = None) -> Any:
        """For each image, {"label", "score", "box"}, best first.

        A box is [left, top, right, bottom], in the image's own pixels.
        """

        def decode(outputs: dict[str, Any], place: Any) -> list[dict[str, Any]]:
            least = self.serving["threshold"] if threshold is None else threshold
            rows = detections(outputs, self.serving, least)
            points = rows[:, :4].reshape(-1, 2, 2)
            if place:
                points = points * (place.input_size if "detr" in self.serving["layout"] else 1)
                points = ((points + place.corner) / place.scale).clip(0, place.size)
            return [
                {"label": self.label(int(row[5])), "score": float(row[4]), "box": box.tolist()}
                for row, box in zip(rows, points.reshape(-1, 4), strict=True)
            ]

        return self.answer_each(items, decode)


MODELS["detect"] = Detector
