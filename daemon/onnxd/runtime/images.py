"""Images as inputs: files, Pillow images, or arrays of pixels."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from .batches import Batch, batch_size
from .session import Model
from .settings import ImageInput

_IMAGES_PER_BATCH = 8
_LETTERBOX_GREY = 114


class Placement(NamedTuple):
    """Where an image lies in the model's input: its `point` is at `point * scale - corner`.

    Each pair is horizontal, then vertical.
    """

    size: tuple[int, int]
    scale: tuple[float, float]
    corner: tuple[int, int]
    input_size: tuple[int, int]


def open_image(item: Any, mode: str) -> Any:
    """Upright, with pixels from 0 to 255. Grey of more than 8 bits keeps its depth, in mode "F"."""
    from PIL import Image, ImageOps

    if isinstance(item, np.ndarray):
        item = Image.fromarray(item)
    elif not isinstance(item, Image.Image):
        with Image.open(item) as file:
            return open_image(file, mode)
    image = ImageOps.exif_transpose(item)
    if image.mode.startswith(("I", "F")):
        # Floats run from 0 to 1, and integers from 0 to 65,535.
        factor = 255 if image.mode == "F" else 1 / 257
        return Image.fromarray(np.asarray(image, np.float32) * factor)
    return image.convert(mode)


def _resized_size(width: int, height: int, steps: ImageInput) -> tuple[int, int]:
    if not steps.resize:
        return width, height
    if steps.letterbox:
        scale = min(steps.resize[1] / width, steps.resize[0] / height)
        return round(width * scale), round(height * scale)
    if len(steps.resize) == 2:
        return steps.resize[1], steps.resize[0]
    short, long = sorted((width, height))
    new_short = min(steps.resize[0], (steps.longest or np.inf) * short / long)
    sides = round(new_short), int(new_short * long / short)
    return sides if width <= height else sides[::-1]


def prepare_image(item: Any, steps: ImageInput) -> tuple[Any, Placement]:
    original = open_image(item, "L" if steps.channels == 1 else "RGB")
    image = original.resize(_resized_size(original.width, original.height, steps), steps.resample)
    crop = steps.crop or (image.height, image.width)
    width, height = crop[-1], crop[0]
    # torchvision rounds half a pixel to even, and transformers down. That changes some answers.
    to_pixel: Any = round if steps.rounds_crop else int
    left, top = to_pixel((image.width - width) / 2), to_pixel((image.height - height) / 2)
    # Where the image does not fill the crop, a letterbox is grey and anything else is black.
    background = _LETTERBOX_GREY if steps.letterbox else 0
    pixels = np.full((height, width, steps.channels), background, np.float32)
    visible = np.atleast_3d(np.asarray(image))[max(top, 0) :, max(left, 0) :][:height, :width]
    pixels[max(-top, 0) :, max(-left, 0) :][: len(visible), : visible.shape[1]] = visible
    mean, std = np.asarray(steps.mean, np.float32), np.asarray(steps.std, np.float32)
    pixels = (pixels * steps.scale - mean) / std
    if steps.integers:
        pixels = pixels.round().clip(0, 255 * steps.scale)
    if not steps.channels_last:
        pixels = pixels.transpose(2, 0, 1)
    scale = image.width / original.width, image.height / original.height
    return pixels, Placement(original.size, scale, (left, top), (width, height))


def image_batches(model: Model, items: Any) -> Iterator[Batch]:
    steps, items = model.settings.image, list(items)
    size = batch_size(model.settings, _IMAGES_PER_BATCH if steps.has_fixed_size else 1)
    for start in range(0, len(items), size):
        prepared = [prepare_image(item, steps) for item in items[start : start + size]]
        pixels, placements = zip(*prepared, strict=True)
        width, height = placements[0].input_size
        arrays = {
            model.inputs[0]: np.stack(pixels),
            "pixel_mask": np.ones((len(pixels), height, width), np.int64),
        }
        yield Batch(range(start, start + len(pixels)), arrays, placements)
