"""Images in class folders, through the model's preprocessor or the `[preprocess]` options."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from onnxd.messages import SNAPSHOT, Port, Preprocess, StageError
from onnxd.worker.errors import explained
from onnxd.worker.samples.batches import Samples
from onnxd.worker.samples.context import ASSETS, Context
from onnxd.worker.values import Array, Values

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm")


def _open(path: Path, mode: str) -> Any:
    name = path.relative_to(SNAPSHOT)
    with explained("samples", f"{name} cannot be read as an image", "Replace or remove it."):
        from PIL import Image, ImageOps

        with Image.open(path) as image:
            return ImageOps.exif_transpose(image).convert(mode)


def image_processor() -> Any:
    hint = "Save it again with processor.save_pretrained(), or use [preprocess] in the options."
    with explained("samples", "The image preprocessor does not load", hint):
        from transformers import AutoImageProcessor

        return AutoImageProcessor.from_pretrained(ASSETS, trust_remote_code=False)


def read_images(root: Path, files: list[Path], context: Context, given: Preprocess) -> Samples:
    port = context.inputs[0]
    prepare: Callable[[Path], Values]
    if given == Preprocess() and any(ASSETS.glob("*processor_config.json")):
        processor = image_processor()

        def prepare(path: Path) -> Values:
            made = processor(images=_open(path, "RGB"), return_tensors="np")
            arrays = {name: np.asarray(value)[0] for name, value in made.items()}
            return {port.name: arrays["pixel_values"]} | arrays

        squares = getattr(processor, "do_center_crop", False) or getattr(
            processor, "crop_pct", None
        )
        varies = not squares and not dict(processor.size or {}).get("height")
    else:
        transform = _transform(port, context, given)
        varies = False

        def prepare(path: Path) -> Values:
            return {port.name: transform(path)}

    def feeds(picked: list[int]) -> Values:
        rows = [prepare(files[index]) for index in picked]
        return {name: np.stack([row[name] for row in rows]) for name in rows[0]}

    in_folders = all(file.parent != root for file in files)
    labels = context.labels([file.parent.name for file in files]) if in_folders else None
    identities = [hashlib.sha256(file.read_bytes()).digest() for file in files]
    return Samples(identities, feeds, labels, one_at_a_time=varies)


def _transform(port: Port, context: Context, given: Preprocess) -> Callable[[Path], Array]:
    dims = port.shape or ()
    if len(dims) != 4:
        message = f'{context.name} holds images, but "{port.name}" takes {list(dims)}.'
        raise StageError("samples", message, context.npz_hint())
    channels_last = dims[3] in (1, 3) and dims[1] not in (1, 3)
    height, width = dims[1:3] if channels_last else dims[2:]
    fixed = (height, width) if isinstance(height, int) and isinstance(width, int) else None
    chosen = {key: value for key, value in vars(given).items() if value is not None}
    settings = context.image_defaults | chosen
    if "resize" in chosen:
        settings["crop"] = given.crop
    resize, crop = settings.get("resize") or fixed, settings.get("crop")
    if not resize or not (settings or port.type == "uint8"):
        raise StageError(
            "samples",
            f"{context.name} holds images, but nothing says how the model's images are prepared.",
            "Add its preprocessor_config.json, or in the options file, for example: [preprocess] "
            "resize = 256, crop = 224, mean = [0.485, 0.456, 0.406], std = [0.229, 0.224, 0.225], "
            "each on its own line. Pixels run from 0 to 1 before mean and std.",
        )
    size = crop or (fixed if len(resize) == 1 and fixed else resize)
    mode = "L" if dims[3 if channels_last else 1] == 1 else "RGB"
    mean, std = (np.array(settings.get(key, usual)) for key, usual in (("mean", 0), ("std", 1)))
    if not {mean.size, std.size} <= {1, len(mode)}:
        message = (
            f"[preprocess] mean and std need one number, or one for each of {len(mode)} channels."
        )
        raise StageError("options", message, "Correct the options file.")

    def transform(path: Path) -> Array:
        image = _open(path, mode)
        scale = resize[0] / min(image.size)
        scaled = resize[::-1] if len(resize) == 2 else [round(side * scale) for side in image.size]
        image = image.resize(tuple(scaled), 3 if settings.get("interpolation") == "bicubic" else 2)
        left, top = (image.width - size[-1]) // 2, (image.height - size[0]) // 2
        pixels = np.atleast_3d(np.asarray(image.crop((left, top, left + size[-1], top + size[0]))))
        if port.type != "uint8":
            pixels = (pixels / 255 - mean) / std
        return pixels if channels_last else pixels.transpose(2, 0, 1)

    return transform
