"""The forms in which a caller may give an image: a path, bytes, an open file, or pixels."""

import io
import os
from collections.abc import Iterable
from typing import Any

import numpy as np

# An array of pixels has at most this many channels. With more, its last axis is a width.
_MAX_CHANNELS = 4
# Pillow's filters take memory in proportion to a side, however few pixels the image has.
_MAX_SIDE_PIXELS = 500_000
_EXIF_ORIENTATION = 0x0112
_BYTES = bytes | bytearray | memoryview


def is_one_image(items: Any, channels: int) -> bool:
    """Whether a method was given a lone image, and not several. `channels` is the model's."""
    if isinstance(items, np.ndarray) and items.ndim == 3:
        # It could also be a stack of grey images. As one image, `open_image` refuses it.
        has_channels_first = channels > 1 and len(items) in (3, 4)
        return items.shape[2] <= _MAX_CHANNELS or has_channels_first
    if isinstance(items, np.ndarray) and items.dtype.kind in "biuf":
        return items.ndim < 3
    is_file = isinstance(items, str | _BYTES) or hasattr(items, "read")
    return is_file or not isinstance(items, Iterable)


def open_image(item: Any, mode: str, bgr_arrays: bool = False, whitens: bool = False) -> Any:
    """Upright, with pixels from 0 to 255, in Pillow's `mode`.

    Grey stays in one channel. With more than 8 bits it keeps its depth, in mode "F".
    With `whitens`, a colour that the file marks as transparent becomes white.
    """
    from PIL import Image, ImageOps

    if isinstance(item, np.ndarray):
        item = Image.fromarray(_checked_pixels(item, bgr_arrays))
    elif not isinstance(item, Image.Image):
        with _open_file(item) as file:
            return open_image(file, mode, whitens=whitens)
    _check_size(item)
    item.load()
    # Each of these steps copies the image, even when it changes nothing.
    if item.getexif().get(_EXIF_ORIENTATION, 1) != 1:
        item = ImageOps.exif_transpose(item)
    if item.mode.startswith(("I", "F")):
        return Image.fromarray(_deep_pixels(item))
    if whitens and "transparency" in item.info:
        coloured = item.convert("RGB").convert("RGBA")
        item = Image.alpha_composite(Image.new("RGBA", item.size, "white"), coloured)
    if item.mode in ("1", "LA"):
        return item.convert("L")
    return item if item.mode in (mode, "L") else item.convert(mode)


def _deep_pixels(image: Any) -> Any:
    """From 0 to 255. Floats run from 0 to 1, and integers from 0 to 65,535."""
    pixels, white = np.asarray(image, np.float32), 1 if image.mode == "F" else 65_535
    low, high = pixels.min(), pixels.max()
    # Pillow has the mode "I" for some files of 16 bits, but also for any array of int32.
    may_have_8_bits = image.mode == "I" and 0 < high <= 255
    if not 0 <= low <= high <= white or may_have_8_bits:
        raise ValueError(
            f'The image has the mode "{image.mode}" and pixels from {low:g} to {high:g}, so it is '
            "not clear which value is white. Give it as uint8, as uint16, or as floats from 0 to 1."
        )
    return pixels * (255 / white)


def _open_file(item: Any) -> Any:
    from PIL import Image

    if isinstance(item, _BYTES):
        item = io.BytesIO(item)
    is_binary_file = hasattr(item, "read") and not isinstance(item, io.TextIOBase)
    if not is_binary_file and not isinstance(item, str | os.PathLike):
        raise TypeError(
            'An image is a path, bytes, a file opened with "rb", a Pillow image or a NumPy array, '
            f"and not {type(item).__name__}."
        )
    try:
        return Image.open(item)
    except Image.DecompressionBombError as error:
        raise ValueError(f"The image is too large: {error}") from error


def _check_size(image: Any) -> None:
    """Before it is decoded, since a file of a few bytes may claim any size."""
    from PIL import Image

    width, height = image.size
    if not width or not height:
        raise ValueError(f"The image is empty: it has {width} by {height} pixels.")
    max_pixels = Image.MAX_IMAGE_PIXELS or np.inf
    if width * height > max_pixels or max(width, height) > _MAX_SIDE_PIXELS:
        raise ValueError(
            f"The image is too large: it has {width:,} by {height:,} pixels. The limits are "
            f"PIL.Image.MAX_IMAGE_PIXELS in all, and {_MAX_SIDE_PIXELS:,} on a side."
        )


def _checked_pixels(pixels: Any, is_bgr: bool) -> Any:
    if pixels.ndim not in (2, 3) or (pixels.ndim == 3 and pixels.shape[2] > _MAX_CHANNELS):
        raise ValueError(
            "An image's array is [height, width, channels] or [height, width], and not "
            f"{list(pixels.shape)}. If its channels come first, pass array.transpose(1, 2, 0). "
            "Pass several grey images as a list."
        )
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    is_grey = pixels.ndim == 2
    if is_bgr and not is_grey and pixels.shape[2] >= 3:
        pixels = pixels[..., 2::-1]
    if pixels.dtype in (np.uint8, np.bool_) or (is_grey and pixels.dtype == np.uint16):
        return pixels
    if pixels.dtype.kind == "f" and ((pixels >= 0) & (pixels <= 1)).all():
        return pixels.astype(np.float32) if is_grey else (pixels * 255).round().astype(np.uint8)
    raise ValueError(
        "An image's array holds uint8, or floats from 0 to 1, or uint16 if it is grey. This one "
        f"holds other values, as {pixels.dtype}. For pixels that are already prepared, use run()."
    )
