"""A class for each pixel."""

from typing import Any

import numpy as np

from .images import Placement
from .methods import LabelledModel, only_output
from .settings import SegmentSettings


def _interpolate(plane: Any, positions: Any, axis: int) -> Any:
    """The plane's values at these fractional positions along one axis."""
    low = positions.astype(int)
    before, after = plane.take(low, axis), plane.take(low + 1, axis, mode="clip")
    return before + (after - before) * np.expand_dims(positions - low, 1 - axis).astype(np.float32)


def _pixel_centres(placement: Placement, side: int) -> Any:
    """Where the image's columns (side 0) or rows (side 1) lie in the input, from 0 to 1."""
    centres = np.arange(placement.size[side]) + 0.5
    return (centres * placement.scale[side] - placement.corner[side]) / placement.input_size[side]


def _mask_of_image(planes: Any, placement: Placement) -> Any:
    """From a plane of scores for each class to the best class of each of the image's pixels."""
    across, down = _pixel_centres(placement, 0), _pixel_centres(placement, 1)
    height, width = planes.shape[1:]
    rows = (down * height - 0.5).clip(0, height - 1)
    columns = (across * width - 0.5).clip(0, width - 1)
    best = np.full((len(rows), len(columns)), -np.inf, np.float32)
    mask = np.zeros(best.shape, np.int32)
    for index, plane in enumerate(planes):  # One class at a time, since photos are large.
        scores = _interpolate(_interpolate(plane, rows, 0), columns, 1)
        mask[scores > best] = index
        best = np.maximum(best, scores)
    mask[abs(down - 0.5) > 0.5] = -1
    mask[:, abs(across - 0.5) > 0.5] = -1
    return mask


class Segmenter(LabelledModel):
    settings: SegmentSettings

    def predict(self, items: Any) -> Any:
        """For each image, an array of class indices of its own size. `label` names an index.

        A pixel that was cropped away is -1.
        """

        def decode(outputs: dict[str, Any], placement: Placement | None) -> Any:
            planes = np.moveaxis(only_output(outputs), self.settings.class_axis, 0)
            if len(planes) == 1:  # The foreground's score competes with its threshold.
                threshold = 0.5 if self.settings.probabilities else 0
                planes = np.r_[np.full_like(planes, threshold), planes]
            return _mask_of_image(planes, placement) if placement else planes.argmax(0)

        return self._answer_each(items, decode)


MODEL, SETTINGS = Segmenter, SegmentSettings
