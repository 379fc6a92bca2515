"""Images in class folders, through the model's preprocessor or the `[preprocess]` options."""

import contextlib
import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from onnxd.messages import Preprocess, StageError
from onnxd.runtime.images import open_image, prepare_image
from onnxd.runtime.settings import ImageInput
from onnxd.worker.errors import explained
from onnxd.worker.samples.batches import Samples
from onnxd.worker.samples.context import ASSETS, Context, file_name
from onnxd.worker.samples.labels import read_labels
from onnxd.worker.values import Values

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm")


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    problem = f"{file_name(path)} cannot be read as an image"
    with explained("samples", problem, "Replace or remove it.", reads_samples=True):
        yield


def image_processor() -> Any:
    hint = "Save it again with processor.save_pretrained(), or use [preprocess] in the options."
    with explained("samples", "The image preprocessor does not load", hint):
        from transformers import AutoImageProcessor

        return AutoImageProcessor.from_pretrained(ASSETS, trust_remote_code=False)


def uses_processor(given: Preprocess) -> bool:
    return given == Preprocess() and any(ASSETS.glob("*processor_config.json"))


def read_images(root: Path, files: list[Path], context: Context, given: Preprocess) -> Samples:
    port = context.inputs[0]
    processor = image_processor() if uses_processor(given) else None
    steps = processor_steps(processor) if processor else chosen_steps(context, given)
    varies = steps.get("lone") or (not steps.get("crop") and len(steps["resize"]) != 2)

    def prepare(path: Path) -> Values:
        with _reading(path):
            if not processor:
                return {port.name: prepare_image(path, ImageInput.from_dict(steps))[0]}
            image = open_image(path, "RGB").convert("RGB")
        made = processor(images=image, return_tensors="np")
        arrays = {name: np.asarray(value)[0] for name, value in made.items()}
        return {port.name: arrays["pixel_values"]} | arrays

    def feeds(picked: list[int]) -> Values:
        rows = [prepare(files[index]) for index in picked]
        if steps.get("lone"):
            return rows[0]
        return {name: np.stack([row[name] for row in rows]) for name in rows[0]}

    in_folders = all(file.parent != root for file in files)
    labels = read_labels([file.parent.name for file in files], context) if in_folders else None
    identities = [hashlib.sha256(file.read_bytes()).digest() for file in files]
    return Samples(identities, feeds, labels, one_at_a_time=bool(varies))


def processor_steps(processor: Any) -> dict[str, Any]:
    """What a Hugging Face preprocessor usually does, for run.py. Export checks that it is so."""

    def sides(size: Any) -> list[int]:
        pixels = dict(size or {})
        return [pixels[key] for key in ("height", "width", "shortest_edge") if pixels.get(key)]

    resize = sides(processor.size)
    crop = sides(processor.crop_size) if getattr(processor, "do_center_crop", False) else None
    crop_share = getattr(processor, "crop_pct", None)
    if crop_share and len(resize) == 1:
        (side,) = resize
        if side < 384:
            resize, crop = [int(side / crop_share)], [side]
        else:  # From this size on, such a processor squeezes the image and does not crop it.
            resize, crop = [side, side], None
    normalizes = getattr(processor, "do_normalize", False)
    return {
        "resize": resize,
        "longest": dict(processor.size or {}).get("longest_edge"),
        "crop": crop or None,
        "resample": int(getattr(processor, "resample", None) or 2),
        "scale": processor.rescale_factor if getattr(processor, "do_rescale", False) else 1,
        "mean": np.ravel(processor.image_mean).tolist() if normalizes else 0,
        "std": np.ravel(processor.image_std).tolist() if normalizes else 1,
        "channels": 3,
        "channels_last": False,
    }


def chosen_steps(context: Context, given: Preprocess) -> dict[str, Any]:
    """How images are prepared: by the options, and else by what is known of the architecture."""
    port = context.inputs[0]
    dims = port.shape or ()
    takes_any_size = context.image_defaults.get("resize") in ((), [])
    is_lone = takes_any_size and len(dims) == 3
    if is_lone:
        dims = (1, *dims)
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
    is_raw = port.type in ("uint8", "uint16")
    if takes_any_size and not resize:
        resize = ()
    elif not resize or not (settings or is_raw):
        sizes = f"resize = {list(fixed)}" if fixed else "resize = 256, crop = 224"
        raise StageError(
            "samples",
            f"{context.name} holds images, but nothing says how the model's images are prepared.",
            "Add its preprocessor_config.json, or in the options file, for example: [preprocess] "
            f"{sizes}, mean = [0.485, 0.456, 0.406], std = [0.229, 0.224, 0.225], "
            "each on its own line. Pixels run from 0 to 1 before mean and std.",
        )
    size = crop or (fixed if len(resize) == 1 and fixed else resize)
    made = (*size, *size)[:2]
    if fixed and chosen.keys() & {"resize", "crop"} and made != fixed:
        message = f"[preprocess] makes images of {list(made)}, but the model takes {list(fixed)}."
        raise StageError("options", message, "Correct `resize` or `crop` in the options file.")
    channels = 1 if dims[3 if channels_last else 1] == 1 else 3
    mean = np.ravel(settings.get("mean", 0)).tolist()
    std = np.ravel(settings.get("std", 1)).tolist()
    if not {len(mean), len(std)} <= {1, channels}:
        message = (
            f"[preprocess] mean and std need one number, or one for each of {channels} channels."
        )
        raise StageError("options", message, "Correct the options file.")
    steps: dict[str, Any] = {
        "resize": list(resize),
        "crop": list(size),
        "letterbox": bool(settings.get("letterbox")),
        "rounds_crop": not settings.get("letterbox"),
    }
    steps |= {"resample": 3 if settings.get("interpolation") == "bicubic" else 2}
    steps |= {"channels": channels, "channels_last": channels_last, "integers": is_raw}
    if is_lone:
        steps["lone"] = True
    if is_raw:
        return steps | {"scale": 1 if port.type == "uint8" else 257, "mean": 0, "std": 1}
    return steps | {"scale": 1 / 255, "mean": mean, "std": std}
