"""Images, prepared as the drop's preprocessor, its architecture or `[preprocess]` says."""

from dataclasses import replace
from typing import Any

import numpy as np

from onnxd.messages import Preprocess
from onnxd.runtime.images import prepare_image
from onnxd.runtime.settings import ImageInput, ItemSettings
from onnxd.worker.export.libraries.base import ItemKind
from onnxd.worker.samples import images

# In units of the pixels' own deviation. Two libraries' filters differ by a hundredth of that.
_MAX_RESIZE_ERROR = 0.03


def _pictures() -> list[Any]:
    """One wide and one tall, with detail enough to show a wrong filter or crop."""
    rng = np.random.default_rng(0)
    grids = (rng.integers(0, 256, (*shape, 3), np.uint8) for shape in ((21, 37), (40, 23)))
    return [grid.repeat(11, 0).repeat(11, 1) for grid in grids]


def _check_pixels(processor: Any, steps: ImageInput) -> None:
    for picture in _pictures():
        got = prepare_image(picture, steps)[0]
        wanted = np.asarray(processor(images=picture, return_tensors="np")["pixel_values"][0])
        allowed = _MAX_RESIZE_ERROR * wanted.std()
        if got.shape != wanted.shape or np.abs(got - wanted).mean() > allowed:
            raise ValueError(f"onnxd cannot repeat what {type(processor).__name__} does")


class Images(ItemKind):
    def fits(self) -> bool:
        context, preprocess = self.subject.context, self.subject.request.preprocess
        first = context.inputs[0]
        says_how = images.uses_processor(preprocess) or preprocess != Preprocess()
        is_image = len(first.shape or ()) == 4 and (says_how or first.type == "uint8")
        return is_image or bool(context.image_defaults)

    def add_preparation(self, settings: ItemSettings) -> ItemSettings:
        preprocess = self.subject.request.preprocess
        if images.uses_processor(preprocess):
            processor = images.image_processor()
            steps = ImageInput.from_dict(images.processor_steps(processor))
            _check_pixels(processor, steps)
        else:
            steps = ImageInput.from_dict(images.chosen_steps(self.subject.context, preprocess))
        return replace(settings, input="image", image=steps)

    def proof_items(self, settings: ItemSettings) -> Any:
        assert settings.image
        return _pictures()[: 2 if settings.image.crop else 1]
