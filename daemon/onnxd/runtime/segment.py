"""A class for each pixel."""

from typing import Any

import numpy as np

from .images import Placement
from .methods import LabelledModel, only_output
from .resampling import interpolate
from .settings import SegmentSettings

# A large photo's scores are interpolated in bands of about this many pixels.
_BAND_PIXELS = 1 << 20


def _pixel_centres(placement: Placement, side: int) -> Any:
    """Where the image's columns (side 0) or rows (side 1) lie in the input, from 0 to 1."""
    centres = np.arange(placement.size[side]) + 0.5
    return (centres * placement.scale[side] - placement.corner[side]) / placement.input_size[side]


def _mask_of_image(planes: Any, placement: Placement) -> Any:
    """From a plane of scores for each class to the best class of each of the image's pixels."""
    across, down = _pixel_centres(placement, 0), _pixel_centres(placement, 1)
    height, width = planes.shape[1:]
    rows, columns = down * height - 0.5, across * width - 0.5
    mask = np.zeros((len(rows), len(columns)), np.int32)
    band_height = max(_BAND_PIXELS // len(columns), 1)
    for top in range(0, len(rows), band_height):
        band = mask[top : top + band_height]
        best = np.full(band.shape, -np.inf, np.float32)
        for index, plane in enumerate(planes):
            scores = interpolate(interpolate(plane, rows[top : top + band_height], 0), columns, 1)
            band[scores > best] = index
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
