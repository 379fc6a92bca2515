"""How run.py prepares a model's images: by its preprocessor, its architecture or its options."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from onnxd.messages import Preprocess, StageError
from onnxd.runtime.settings import ImageInput
from onnxd.worker.samples.context import Context

# Pillow's numbers for its filters.
_FILTERS = {"nearest": 0, "lanczos": 1, "bilinear": 2, "bicubic": 3, "box": 4, "hamming": 5}
_LETTERBOX_GREY = 114
# From this size on, ConvNeXt's preprocessor squeezes the image and does not crop it.
_CONVNEXT_MIN_SQUEEZED_SIDE = 384
_LEVIT_MARGIN = 256 / 224
_YOLOS_PATCH_SIDE = 16


def timm_data_config(module: Any) -> dict[str, Any]:
    from timm.data import resolve_model_data_config

    config: dict[str, Any] = resolve_model_data_config(module)
    # A transformer that was built for another size than its configuration's takes only that size.
    patches = getattr(module, "patch_embed", None)
    if (size := getattr(patches, "img_size", None)) and getattr(patches, "strict_img_size", True):
        config["input_size"] = (config["input_size"][0], *size)
    return config


def timm_transform(module: Any) -> Any:
    from timm.data import create_transform

    return create_transform(**timm_data_config(module))


def timm_defaults(data_config: Mapping[str, Any]) -> dict[str, Any]:
    """`Context.image_defaults`, from what timm's `resolve_data_config` returns."""
    crop = tuple(data_config["input_size"][1:])
    resize = tuple(int(side / data_config["crop_pct"]) for side in crop)
    defaults = {key: data_config[key] for key in ("mean", "std", "interpolation")}
    defaults |= {"resize": resize, "crop": crop}
    if data_config["crop_mode"] == "border":
        fill = tuple(round(255 * mean) for mean in data_config["mean"])
        return defaults | {"fit": "inside", "fill": fill}
    if data_config["crop_mode"] == "squash":
        return defaults
    return defaults | ({"resize": resize[:1]} if resize[0] == resize[1] else {"fit": "cover"})


def _sides(size: Any, *keys: str) -> tuple[int, ...]:
    pixels = dict(size or {})
    return tuple(pixels[key] for key in keys if pixels.get(key))


def _measured_colours(processor: Any, channels: int) -> ImageInput:
    """Steps that only scale and order the channels, found from the pixels of three plain images.

    Preprocessors have many switches for this, such as `rescale_offset` and `include_top`.
    """
    from PIL import Image

    black, white, red = (
        processor(
            images=Image.new("RGB", (256, 256), colour).convert("L" if channels == 1 else "RGB"),
            return_tensors="pt",
        )["pixel_values"][0]
        .double()
        .numpy()
        for colour in ("black", "white", "red")
    )
    if black.ndim != 3 or len(black) != channels:
        raise ValueError(f"it makes an array of {list(black.shape)} from an image")
    black, white, red = (pixels.reshape(channels, -1) for pixels in (black, white, red))
    inside = np.abs(white - black)[0].argmax()  # Padding is the same in both.
    std = 1 / (white - black)[:, inside]
    return ImageInput(
        resize=(),
        resample=_FILTERS["bilinear"],
        crop=None,
        bgr=bool(channels == 3 and red[2, inside] != black[2, inside]),
        scale=1 / 255,
        mean=tuple((-black[:, inside] * std).tolist()),
        std=tuple(std.tolist()),
        channels=channels,
        channels_last=False,
        spans_image=True,
    )


def _with_resizing(steps: ImageInput, processor: Any) -> ImageInput:
    size, family = getattr(processor, "size", None), type(processor).__name__.lower()
    resize = _sides(size, "shortest_edge") or _sides(size, "height", "width")
    steps = replace(steps, resize=resize, longest=dict(size or {}).get("longest_edge"))
    if getattr(processor, "resample", None) is not None:
        steps = replace(steps, resample=int(processor.resample))
    uses_torch = getattr(processor, "backend", "pil") != "pil"
    steps = replace(steps, pixel_rounding="pytorch" if uses_torch else "pillow")
    # PyTorch's nearest pixel is not always Pillow's.
    is_torch_nearest = uses_torch and steps.resample == _FILTERS["nearest"]
    if is_torch_nearest or family.startswith("rfdetr"):
        steps = replace(steps, antialias=False)
    if bounds := _sides(size, "max_height", "max_width"):
        return replace(steps, resize=bounds, fit="within")
    if family.startswith("convnext") and len(resize) == 1:
        if resize[0] >= _CONVNEXT_MIN_SQUEEZED_SIDE:
            return replace(steps, resize=resize * 2)
        return replace(steps, resize=(int(resize[0] / processor.crop_pct),), crop=resize * 2)
    if family.startswith("poolformer") and processor.crop_pct:
        return replace(
            steps, resize=tuple(int(side / processor.crop_pct) for side in dict.fromkeys(resize))
        )
    if family.startswith("levit") and len(resize) == 1:
        return replace(steps, resize=(int(_LEVIT_MARGIN * resize[0]),))
    if family.startswith("yolos") and len(resize) == 1:
        return replace(steps, multiple=_YOLOS_PATCH_SIDE, rounding="down")
    if family.startswith("pplcnet") and processor.resize_short:
        sides, multiple = (processor.resize_short,) * 2, processor.size_divisor or 1
        return replace(steps, resize=sides, fit="cover", multiple=multiple, rounding="up")
    if family.startswith("glpn"):
        return replace(steps, resize=(), multiple=processor.size_divisor, rounding="down")
    if family.startswith("textnet"):
        return replace(steps, multiple=processor.size_divisor, rounding="up")
    if getattr(processor, "ensure_multiple_of", None):  # DPT and its kin.
        fit: Any = "closest" if processor.keep_aspect_ratio else "stretch"
        return replace(steps, fit=fit, multiple=processor.ensure_multiple_of)
    return steps


def processor_steps(processor: Any, context: Context) -> ImageInput:
    """What a Hugging Face preprocessor seems to do. The caller must check that it is so."""
    if hasattr(processor, "data_config"):  # It wraps timm's transforms.
        context = replace(context, image_defaults=timm_defaults(processor.data_config))
        return chosen_steps(context, Preprocess())
    is_grey = (context.inputs[0].shape or ())[1:2] == (1,)
    steps = _measured_colours(processor, 1 if is_grey else 3)
    if getattr(processor, "do_resize", False):
        steps = _with_resizing(steps, processor)
    if getattr(processor, "do_center_crop", False) and not steps.crop:
        steps = replace(steps, crop=_sides(processor.crop_size, "height", "width") or None)
    if not getattr(processor, "do_pad", False):
        return steps
    if pad_to := _sides(getattr(processor, "pad_size", None), "height", "width"):
        return replace(steps, pad_to=pad_to)
    if hasattr(processor, "ensure_multiple_of") and processor.size_divisor:
        # DPT pads with zeros after it has normalized, and the mean is what becomes zero.
        fill = tuple((255 * np.array(steps.mean)).tolist())
        return replace(steps, stride=processor.size_divisor, fill=fill)
    return steps


def _image_axes(context: Context) -> tuple[tuple[Any, ...], bool]:
    """The first input's shape with a batch axis, and whether the model itself lacks that axis."""
    port = context.inputs[0]
    dims = port.shape or ()
    is_lone = context.image_defaults.get("resize") in ((), []) and len(dims) == 3
    if is_lone:
        dims = (1, *dims)
    if len(dims) != 4:
        message = f'{context.name} holds images, but "{port.name}" takes {list(dims)}.'
        raise StageError("samples", message, context.npz_hint())
    return dims, is_lone


def _unprepared_error(context: Context, fixed: tuple[int, ...] | None) -> StageError:
    sizes = f"resize = {list(fixed)}" if fixed else "resize = 256, crop = 224"
    return StageError(
        "samples",
        f"{context.name} holds images, but nothing says how the model's images are prepared.",
        "Add its preprocessor_config.json, or in the options file, for example: [preprocess] "
        f"{sizes}, mean = [0.485, 0.456, 0.406], std = [0.229, 0.224, 0.225], "
        "each on its own line. Pixels run from 0 to 1 before mean and std.",
    )


def _crop(
    settings: Mapping[str, Any], resize: tuple[int, ...], fixed: tuple[int, ...] | None
) -> tuple[int, ...] | None:
    """Height and width. A shorter side alone is cropped to a square, unless `uncropped` is set."""
    crop = settings.get("crop")
    if not crop and len(resize) == 1 and (fixed or settings.get("uncropped")):
        crop = fixed
    elif not crop:
        crop = resize
    return (crop[0], crop[-1]) if crop else None


def chosen_steps(context: Context, given: Preprocess) -> ImageInput:
    """By the options, and else by what is known of the architecture."""
    port, (dims, is_lone) = context.inputs[0], _image_axes(context)
    channels_last = dims[3] in (1, 3) and dims[1] not in (1, 3)
    height, width = dims[1:3] if channels_last else dims[2:]
    fixed = (height, width) if isinstance(height, int) and isinstance(width, int) else None
    chosen = {key: value for key, value in vars(given).items() if value is not None}
    settings = context.image_defaults | chosen
    if "resize" in chosen:
        settings |= {"crop": given.crop, "fit": "stretch"}
    only_crops = "crop" in chosen and not settings.get("resize")
    resize = () if only_crops else tuple(settings.get("resize") or fixed or ())
    takes_any_size = only_crops or context.image_defaults.get("resize") in ((), [])
    takes_integers = port.type in ("uint8", "uint16")
    if not (resize or takes_any_size) or not (settings or takes_integers):
        raise _unprepared_error(context, fixed)
    crop = _crop(settings, resize, fixed)
    if fixed and crop and chosen.keys() & {"resize", "crop"} and crop != fixed:
        message = f"[preprocess] makes images of {list(crop)}, but the model takes {list(fixed)}."
        raise StageError("options", message, "Correct `resize` or `crop` in the options file.")
    if crop and resize and "crop" in chosen and not given.resize and min(crop) > max(resize):
        message = f"[preprocess] crops {list(crop)} from images that are resized to {list(resize)}."
        raise StageError("options", message, "Give `resize` too.")
    channels = 1 if dims[3 if channels_last else 1] == 1 else 3
    mean = tuple(np.ravel(settings.get("mean", 0)).tolist())
    std = tuple(np.ravel(settings.get("std", 1)).tolist())
    if not {len(mean), len(std)} <= {1, channels}:
        message = (
            f"[preprocess] mean and std need one number, or one for each of {channels} channels."
        )
        raise StageError("options", message, "Correct the options file.")
    if np.max(chosen.get("mean", 0)) > 1 and not takes_integers:
        message = "[preprocess] has a mean above 1, but pixels run from 0 to 1 when it applies."
        raise StageError("options", message, "Divide `mean` and `std` by 255.")
    steps = ImageInput(
        resize=resize,
        fit=settings.get("fit", "stretch"),
        resample=_FILTERS[settings.get("interpolation", "bilinear")],
        crop=crop,
        rounds_crop=True,
        fill=tuple(np.ravel(settings.get("fill", 0)).tolist()),
        scale=1 / 255,
        mean=mean,
        std=std,
        channels=channels,
        channels_last=channels_last,
        lone=is_lone,
        bgr_arrays=settings.get("bgr_arrays", False),
    )
    if settings.get("letterbox"):
        stride = None if fixed else settings.get("stride")
        steps = replace(steps, fit="letterbox", fill=_LETTERBOX_GREY, stride=stride)
        steps = replace(steps, antialias=False, pixel_rounding="opencv")
    if takes_integers:
        return replace(
            steps, scale=1 if port.type == "uint8" else 257, mean=0, std=1, integers=True
        )
    return steps
