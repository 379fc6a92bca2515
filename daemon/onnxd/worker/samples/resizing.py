"""Bring samples to the shape that is timed, so that their values stay real."""

from collections.abc import Iterator

import numpy as np

from onnxd.worker.samples.batches import Samples
from onnxd.worker.samples.context import Context
from onnxd.worker.samples.split import fit
from onnxd.worker.values import Array, Values

# The source must run each batch, to show that it is a valid input.
_MAX_ROWS = 32


def resized_batches(
    samples: Samples, rows: list[int], context: Context, like: Values, size: int
) -> Iterator[Values]:
    """Batches of `size` of those rows, each repeated or cut to the shapes of `like`."""
    for batch in np.resize(rows, (_MAX_ROWS // size**2 or 1, size)).tolist():
        # One row at a time, so that no padding is repeated.
        alone = [_unpadded(fit(samples.feeds([row]), context)) for row in batch]
        yield {
            name: np.concatenate([_resized(feeds[name], array.shape) for feeds in alone])
            for name, array in like.items()
        }


def _unpadded(feeds: Values) -> Values:
    """One row without the padding that it was saved with."""
    mask = feeds.get("attention_mask")
    if mask is None or mask.ndim != 2:
        return feeds
    return {
        name: array[:, mask[0] != 0] if array.shape[:2] == mask.shape else array
        for name, array in feeds.items()
    }


def _resized(row: Array, shape: tuple[int, ...]) -> Array:
    for axis in range(1, row.ndim):
        row = row.take(range(shape[axis]), axis, mode="wrap")
    return row
