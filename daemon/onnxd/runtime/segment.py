"""A class for each pixel."""

from typing import Any

import numpy as np

from onnxd.runtime.methods import TaskModel
from onnxd.runtime.session import MODELS


def _stretched(plane: Any, places: Any, axis: int) -> Any:
    low = places.astype(int)
    before, after = plane.take(low, axis), plane.take(low + 1, axis, mode="clip")
    return before + (after - before) * np.expand_dims(places - low, 1 - axis).astype(np.float32)


class Segmenter(TaskModel):
    def predict(self, items: Any) -> Any:
        """For each image, an array of class indices of its own size. `label` names an index.

        A pixel that was cropped away is -1.
        """

        def decode(outputs: dict[str, Any], place: Any) -> Any:
            (scores,) = outputs.values()
            planes = np.moveaxis(scores, self.serving["class_axis"], 0)
            if len(planes) == 1:
                planes = np.r_[np.full_like(planes, 0.5 * self.serving["probabilities"]), planes]
            if not place:
                return planes.argmax(0)
            # Each pixel's middle, as a share of the input's width or height.
            across, down = (
                ((np.arange(size) + 0.5) * scale - corner) / whole
                for size, scale, corner, whole in zip(*place, strict=True)
            )
            rows, columns = (
                (share * size - 0.5).clip(0, size - 1)
                for share, size in zip((down, across), planes.shape[1:], strict=True)
            )
            best = np.full((len(rows), len(columns)), -np.inf, np.float32)
            mask = np.zeros(best.shape, np.int32)
            for index, plane in enumerate(planes):  # One at a time, since photos are large.
                plane = _stretched(_stretched(plane, rows, 0), columns, 1)
                mask[plane > best], best = index, np.maximum(best, plane)
            mask[abs(down - 0.5) > 0.5] = mask[:, abs(across - 0.5) > 0.5] = -1
            return mask

        return self.answer_each(items, decode)


MODELS["segment"] = Segmenter
