"""Images as inputs: files, Pillow images, or arrays of pixels."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from onnxd.runtime.methods import READERS, Prepared, TaskModel


class Placement(NamedTuple):
    """Each is across, then down. A point of the image lies at `point * scale - corner`."""

    size: tuple[int, int]
    scale: tuple[float, float]
    corner: tuple[int, int]
    input_size: tuple[int, int]


def open_image(item: Any, mode: str) -> Any:
    """Upright, and from 0 to 255. A deep grey image keeps its depth, in mode "F"."""
    from PIL import Image, ImageOps

    if isinstance(item, np.ndarray):
        item = Image.fromarray(item)
    elif not isinstance(item, Image.Image):
        with Image.open(item) as file:
            return open_image(file, mode)
    image = ImageOps.exif_transpose(item)
    if image.mode.startswith(("I", "F")):  # Floats run from 0 to 1.
        return Image.fromarray(
            np.asarray(image, np.float32) * (255 if image.mode == "F" else 1 / 257)
        )
    return image.convert(mode)


def _resized(width: int, height: int, how: Mapping[str, Any]) -> tuple[int, int]:
    if not how["resize"]:
        return width, height
    if len(how["resize"]) == 2 and not how.get("letterbox"):
        return how["resize"][1], how["resize"][0]
    if how.get("letterbox"):
        scale = min(how["resize"][1] / width, how["resize"][0] / height)
        return round(width * scale), round(height * scale)
    short, long = sorted((width, height))
    side = min(how["resize"][0], (how.get("longest") or np.inf) * short / long)
    sides = round(side), int(side * long / short)
    return sides if width <= height else sides[::-1]


def prepare_image(item: Any, how: Mapping[str, Any]) -> tuple[Any, Placement]:
    original = open_image(item, "L" if how["channels"] == 1 else "RGB")
    image = original.resize(_resized(original.width, original.height, how), how["resample"])
    crop = how.get("crop") or (image.height, image.width)
    width, height = crop[-1], crop[0]
    # torchvision rounds half a pixel to even, and transformers down. That changes some answers.
    whole: Any = round if how.get("rounds_crop") else int
    left, top = whole((image.width - width) / 2), whole((image.height - height) / 2)
    # Where the image does not fill the crop, a letterbox is grey and anything else is black.
    pixels = np.full((height, width, how["channels"]), 114 * bool(how.get("letterbox")), np.float32)
    part = np.atleast_3d(np.asarray(image))[max(top, 0) :, max(left, 0) :][:height, :width]
    pixels[max(-top, 0) :, max(-left, 0) :][: len(part), : part.shape[1]] = part
    pixels = (pixels * how["scale"] - np.float32(how["mean"])) / np.float32(how["std"])
    pixels = pixels.round().clip(0, 255 * how["scale"]) if how.get("integers") else pixels
    scale = image.width / original.width, image.height / original.height
    placement = Placement(original.size, scale, (left, top), (width, height))
    return pixels if how["channels_last"] else pixels.transpose(2, 0, 1), placement


def _image_batches(model: TaskModel, items: Any) -> Iterator[Prepared]:
    how, items = model.serving["image"], list(items)
    size = model.batch_size(8 if how.get("crop") or len(how["resize"]) == 2 else 1)
    for start in range(0, len(items), size):
        arrays, placements = zip(
            *(prepare_image(item, how) for item in items[start : start + size]), strict=True
        )
        feeds = {model.inputs[0]: np.stack(arrays)}
        feeds["pixel_mask"] = np.ones((len(arrays), *placements[0].input_size[::-1]), np.int64)
        yield range(start, start + len(arrays)), feeds, placements


READERS["image"] = _image_batches
