"""From images to a model's pixels: resize, crop or pad, and normalize."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from .batches import Batch, batch_size
from .image_files import open_image
from .resampling import MAX_ENLARGED_PIXELS, resized_part
from .session import Model
from .settings import ImageInput

_IMAGES_PER_BATCH = 8
_ROUNDERS: dict[str, Callable[[float], int]] = {
    "down": math.floor,
    "up": math.ceil,
    "nearest": round,
}

# Horizontal, then vertical.
Pair = tuple[int, int]


class Placement(NamedTuple):
    """Where an image lies in the model's input: its `point` is at `point * scale - corner`.

    Each pair is horizontal, then vertical.
    """

    size: Pair
    scale: tuple[float, float]
    corner: Pair
    input_size: Pair


class Prepared(NamedTuple):
    pixels: Any
    # 1 for each pixel, and 0 for the padding that `ImageInput.pad_to` adds.
    mask: Any
    placement: Placement


def _by_shorter_side(width: int, height: int, steps: ImageInput) -> tuple[float, float]:
    short, long = sorted((width, height))
    new_short = min(steps.resize[0], (steps.longest or math.inf) * short / long)
    if round(new_short) == short:
        return width, height
    sides = round(new_short), int(new_short * long / short)
    return sides if width <= height else sides[::-1]


def _by_both_sides(width: int, height: int, steps: ImageInput) -> tuple[float, float]:
    """Each formula is one library's, down to the order of its operations, which decides ties."""
    new_height, new_width = steps.resize
    scales = new_width / width, new_height / height
    shrinks = width / new_width, height / new_height
    match steps.fit:
        case "letterbox":  # Ultralytics
            return round(width * min(scales)), round(height * min(scales))
        case "inside":  # timm's border
            return round(width / max(shrinks)), round(height / max(shrinks))
        case "cover":  # timm's crop that is not square
            return round(width / min(shrinks)), round(height / min(shrinks))
        case "within":  # transformers' max_height and max_width
            return int(width * min(scales)), int(height * min(scales))
        case "closest":  # DPT, which takes the scale that changes the image least
            scale = min(reversed(scales), key=lambda candidate: abs(1 - candidate))
            return width * scale, height * scale
    return new_width, new_height


def _resized_size(width: int, height: int, steps: ImageInput) -> Pair:
    sides: tuple[float, float] = width, height
    if len(steps.resize) == 1:
        sides = _by_shorter_side(width, height, steps)
    elif steps.resize:
        sides = _by_both_sides(width, height, steps)
    to_count = _ROUNDERS[steps.rounding]
    across, down = (max(to_count(side / steps.multiple), 1) * steps.multiple for side in sides)
    return across, down


def _crop_along(resized: int, axis: int, steps: ImageInput) -> tuple[int, int]:
    """The crop's start in the resized image, and its length. Axis 0 is horizontal."""
    length = steps.crop[axis - 1] if steps.crop else resized
    if steps.stride:
        length = resized + ((length if steps.crop else 0) - resized) % steps.stride
    if length > resized:
        return -((length - resized) // 2), length
    # torchvision rounds half a pixel to even, and transformers down. That changes some answers.
    excess = resized - length
    return round(excess / 2) if steps.rounds_crop else excess // 2, length


def prepare_image(item: Any, steps: ImageInput) -> Prepared:
    mode = "L" if steps.channels == 1 else "RGB"
    image = open_image(item, mode, steps.bgr_arrays, steps.whitens_transparent_colour)
    size = _resized_size(image.width, image.height, steps)
    (left, width), (top, height) = (_crop_along(size[axis], axis, steps) for axis in (0, 1))
    is_enlarged = bool(steps.resize) and width * height > image.width * image.height
    if is_enlarged and width * height > MAX_ENLARGED_PIXELS and not steps.has_fixed_size:
        raise ValueError(
            f"The image is too thin: its {image.width:,} by {image.height:,} pixels would become "
            f"{width:,} by {height:,}. Cut it into parts."
        )
    columns = range(max(left, 0), min(left + width, size[0]))
    rows = range(max(top, 0), min(top + height, size[1]))
    visible = np.atleast_3d(resized_part(image, size, columns, rows, steps))
    pixels = np.full((height, width, steps.channels), steps.fill, np.float32)
    inside = pixels[rows.start - top : rows.stop - top, columns.start - left : columns.stop - left]
    inside[:] = visible[..., ::-1] if steps.bgr else visible
    pixels, mask = _padded(_normalized(pixels, steps), steps)
    input_size = mask.shape[1], mask.shape[0]
    if steps.spans_image:
        size, left, top = input_size, 0, 0
    scale = size[0] / image.width, size[1] / image.height
    placement = Placement(image.size, scale, (left, top), input_size)
    return Prepared(pixels if steps.channels_last else pixels.transpose(2, 0, 1), mask, placement)


def _normalized(pixels: Any, steps: ImageInput) -> Any:
    """In place, since a detector's input is as large as the photo."""
    pixels *= steps.scale
    pixels -= np.asarray(steps.mean, np.float32)
    pixels /= np.asarray(steps.std, np.float32)
    return pixels.round().clip(0, 255 * steps.scale) if steps.integers else pixels


def _padded(pixels: Any, steps: ImageInput) -> tuple[Any, Any]:
    height, width = pixels.shape[:2]
    mask = np.ones((height, width), np.uint8)
    if not steps.pad_to:
        return pixels, mask
    below, beside = steps.pad_to[0] - height, steps.pad_to[1] - width
    if below < 0 or beside < 0:
        raise ValueError(
            f"The image becomes {width} by {height} pixels, which does not fit into the model's "
            f"{steps.pad_to[1]} by {steps.pad_to[0]}."
        )
    padding = (0, below), (0, beside)
    return np.pad(pixels, (*padding, (0, 0))), np.pad(mask, padding)


def image_batches(model: Model, items: Any) -> Iterator[Batch]:
    """Only one batch is in memory at a time, so `items` may be a long generator."""
    steps, remaining = model.settings.image, iter(items)
    size = batch_size(model.settings, _IMAGES_PER_BATCH if steps.has_fixed_size else 1)
    start = 0
    while images := [prepare_image(item, steps) for item in itertools.islice(remaining, size)]:
        pixels, masks, placements = zip(*images, strict=True)
        arrays = {model.inputs[0]: np.stack(pixels), "pixel_mask": np.stack(masks)}
        yield Batch(range(start, start + len(images)), arrays, placements)
        start += len(images)
