"""A batch of a caller's items, and rows of numbers as such batches."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from .settings import ItemSettings

_ROWS_PER_BATCH = 64


class Batch(NamedTuple):
    # Of its items, in the caller's list.
    positions: Sequence[int]
    # By input name. Those that the graph does not take are ignored.
    arrays: dict[str, Any]
    # For each item, what decoding its outputs needs: a text's tokens, or an image's placement.
    details: Sequence[Any]


def batch_size(settings: ItemSettings, preferred: int) -> int:
    """The preferred number of rows, as far as the graph allows it."""
    return settings.batch or min(preferred, settings.max_batch or preferred)


def row_batches(arrays: Mapping[str, Any], settings: ItemSettings) -> Iterator[Batch]:
    """`arrays` hold all the rows, by input name."""
    count = len(next(iter(arrays.values()), ()))
    if settings.whole and count:
        yield Batch(range(count), dict(arrays), [None] * count)
        return
    size = batch_size(
        settings, settings.table.rows_per_batch if settings.table else _ROWS_PER_BATCH
    )
    for start in range(0, count, size):
        positions = range(start, min(start + size, count))
        sliced = {name: array[start : start + size] for name, array in arrays.items()}
        yield Batch(positions, sliced, [None] * len(positions))
