"""Resize an image with the filter and the rounding of the model's own library.

Rounding some pixels the other way is enough to move a score across its threshold.
"""

import math
from typing import Any

import numpy as np

from .settings import ImageInput

# A thin image grows without limit when only its shorter side is set. This is 520 by 8,000.
MAX_ENLARGED_PIXELS = 1 << 22
# If the crop keeps less than this share of the resized image, only the crop is computed.
_MIN_SHARE_TO_RESIZE_WHOLE = 1 / 16
_NEAREST, _LANCZOS, _BILINEAR, _BICUBIC = range(4)
# PyTorch gives a filter's weights as many fractional bits as fit into int16, up to this many.
_MAX_WEIGHT_BITS = 22
_MAX_SIDE_FOR_WEIGHTS = 1 << 16
# So many products at a time stay in the cache.
_PRODUCTS_PER_BLOCK = 1 << 18


def _cubic(x: Any) -> Any:
    return np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5)


# Each filter's radius, and its weight at a distance within that.
_FILTERS: dict[int, tuple[int, Any]] = {
    _BILINEAR: (1, lambda x: 1 - x),
    _BICUBIC: (2, _cubic),
    _LANCZOS: (3, lambda x: np.sinc(x) * np.sinc(x / 3)),
}


def interpolate(plane: Any, positions: Any, axis: int) -> Any:
    """The values at these fractional positions along one axis, as floats."""
    positions = positions.clip(0, plane.shape[axis] - 1)
    low = positions.astype(int)
    before = plane.take(low, axis).astype(np.float32, copy=False)
    after = plane.take(low + 1, axis, mode="clip")
    weights = (positions - low).astype(np.float32).reshape(-1, *[1] * (plane.ndim - 1 - axis))
    return before + (after - before) * weights


def resized_part(
    image: Any, size: tuple[int, int], columns: range, rows: range, steps: ImageInput
) -> Any:
    """These columns and rows of the image, once it is resized to `size`."""
    across, down = image.width / size[0], image.height / size[1]
    has_bytes = image.mode != "F"
    if has_bytes and steps.pixel_rounding == "none":
        planes = (band.convert("F") for band in image.split())
        return np.dstack([resized_part(plane, size, columns, rows, steps) for plane in planes])
    if has_bytes and steps.pixel_rounding == "opencv" and steps.resample != _NEAREST:
        return _like_opencv(np.atleast_3d(image), size, columns, rows)
    if not steps.antialias:
        return _sampled(image, (across, down), columns, rows, steps)
    if has_bytes and steps.pixel_rounding == "pytorch" and not _is_too_thin(image, size, columns):
        # Each pass rounds, so the width must come first.
        narrowed = _like_pytorch(_transposed(image), size[0], columns, steps.resample)
        return _like_pytorch(_transposed(narrowed), size[1], rows, steps.resample)
    if len(columns) * len(rows) < _MIN_SHARE_TO_RESIZE_WHOLE * size[0] * size[1]:
        right = min(columns.stop * across, image.width)
        bottom = min(rows.stop * down, image.height)
        box = columns.start * across, rows.start * down, right, bottom
        return np.asarray(image.resize((len(columns), len(rows)), steps.resample, box))
    whole = np.asarray(image.resize(size, steps.resample))
    return whole[rows.start : rows.stop, columns.start : columns.stop]


def _sampled(
    image: Any, strides: tuple[float, float], columns: range, rows: range, steps: ImageInput
) -> Any:
    """Resize without smoothing. `strides` are the image's pixels for each new pixel."""
    pixels = np.asarray(image)
    for axis, (wanted, stride) in enumerate([(rows, strides[1]), (columns, strides[0])]):
        centres = np.array(wanted) + 0.5
        if steps.resample == _NEAREST:  # PyTorch computes the positions in float32.
            positions = centres.astype(np.float32) * np.float32(stride)
            pixels = pixels.take(positions.astype(int), axis, mode="clip")
        else:
            pixels = interpolate(pixels, centres * stride - 0.5, axis)
    return pixels


def _neighbours(length: int, new_length: int, wanted: range) -> tuple[Any, Any]:
    """For each new pixel, the index of the pixel before it, and how far past that it lies."""
    positions = ((np.array(wanted) + 0.5) * (1 / (new_length / length)) - 0.5).astype(np.float32)
    before = np.floor(positions)
    return before.astype(int), positions - before


def _like_opencv(pixels: Any, size: tuple[int, int], columns: range, rows: range) -> Any:
    """OpenCV's bilinear filter. Its weights have 11 bits, and it drops bits from each product."""
    height, width, _ = pixels.shape
    left, across = _neighbours(width, size[0], columns)
    above, down = _neighbours(height, size[1], rows)
    across[(left < 0) | (left >= width - 1)] = 0

    def weighted(values: Any, shares: Any) -> Any:
        return values * np.rint(shares * 2**11).astype(np.int32)

    def blended(row_indices: Any, shares: Any) -> Any:
        lines = pixels.take(row_indices, 0, mode="clip")
        sums = weighted(lines.take(left, 1, mode="clip"), 1 - across[:, None])
        sums += weighted(lines.take(left + 1, 1, mode="clip"), across[:, None])
        return weighted(sums >> 4, shares[:, None, None]) >> 16

    return (blended(above, 1 - down) + blended(above + 1, down) + 2) >> 2


def _is_too_thin(image: Any, size: tuple[int, int], columns: range) -> bool:
    """Whether PyTorch's weights, or its first pass, would take far more memory than the image."""
    is_enlarged = len(columns) > image.width and len(columns) * image.height > MAX_ENLARGED_PIXELS
    return is_enlarged or max(size) > _MAX_SIDE_FOR_WEIGHTS


def _transposed(pixels: Any) -> Any:
    """Pillow does this several times as fast as NumPy."""
    from PIL import Image

    image = Image.fromarray(pixels) if isinstance(pixels, np.ndarray) else pixels
    return np.asarray(image.transpose(Image.Transpose.TRANSPOSE))


def _taps(length: int, new_length: int, resample: int) -> tuple[Any, Any]:
    """For each new pixel, the indices of the pixels that it averages, and their weights."""
    radius, weight_at = _FILTERS[resample]
    stride = length / new_length
    stretch = max(stride, 1)
    reach, centres = radius * stretch, (np.arange(new_length)[:, None] + 0.5) * stride
    starts = (centres - reach + 0.5).astype(int).clip(min=0)
    stops = (centres + reach + 0.5).astype(int).clip(max=length)
    indices = starts + np.arange(2 * math.ceil(reach) + 1)
    distances = np.abs(indices - centres + 0.5) * (1 / stretch)
    weights = np.where((indices < stops) & (distances < radius), weight_at(distances), 0)
    return indices.clip(max=length - 1), weights / weights.sum(1, keepdims=True)


def _like_pytorch(pixels: Any, new_height: int, rows: range, resample: int) -> Any:
    """These rows of uint8 pixels at a new height, in PyTorch's 16-bit arithmetic."""
    if new_height == len(pixels):
        return pixels[rows.start : rows.stop]
    indices, exact = _taps(len(pixels), new_height, resample)
    peak = exact.max()
    bits = max(count for count in range(_MAX_WEIGHT_BITS + 1) if peak * 2**count + 0.5 < 2**15)
    weights = (exact * 2**bits + np.copysign(0.5, exact)).astype(np.int32)
    lines, blocks = pixels.reshape(len(pixels), -1), []
    step = max(_PRODUCTS_PER_BLOCK // (lines.shape[1] * indices.shape[1]), 1)
    for start in rows[::step]:
        block = slice(start, min(start + step, rows.stop))
        sums = np.einsum("rt,rtx->rx", weights[block], lines[indices[block]])
        blocks.append(((sums + 2 ** (bits - 1)) >> bits).clip(0, 255).astype(np.uint8))
    return np.concatenate(blocks).reshape(-1, *pixels.shape[1:])
