"""Samples as batches on disk, ready to feed."""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from onnxd.messages import WORK
from onnxd.runtime.table import Table
from onnxd.worker import values
from onnxd.worker.values import Array, Values

FOLDER = Path(WORK, "samples")


@dataclass(frozen=True)
class Samples:
    """What a reader gives: `feeds(rows)` makes the model's inputs for those samples."""

    identities: Sequence[Hashable]
    feeds: Callable[[list[int]], Values]
    labels: Array | None = None
    # Samples of similar length go together, so that little is spent on padding.
    lengths: Sequence[int] | None = None
    one_at_a_time: bool = False
    # For each sample, the query that it is ranked for.
    groups: Sequence[Hashable] | None = None
    with_nan: Sequence[int] = ()
    # Each sample as a user would give it to the task's method, such as a text or an image's path.
    items: Sequence[object] = ()
    # For samples from a table: the model's columns, with the names that the table gave them.
    table: Table | None = None

    @property
    def is_grouped(self) -> bool:
        return bool(self.groups and 2 * len({*self.groups}) <= len(self.groups))


@dataclass(frozen=True)
class Batch:
    feeds: Values
    labels: Array | None
    rows: int
    groups: Array | None = None
    # Its samples were picked for their rare answers, and are no part of the random draw.
    is_rare: bool = False


def _path(split: str, index: int) -> Path:
    return FOLDER / f"{split}-{index}.npz"


def write_batch(split: str, index: int, batch: Batch) -> None:
    values.save(_path(split, index), vars(batch))


def read_batch(split: str, index: int) -> Batch:
    return Batch(**values.load(_path(split, index)))


def read_batches(split: str) -> Iterator[Batch]:
    indices = itertools.takewhile(lambda index: _path(split, index).exists(), itertools.count())
    return (read_batch(split, index) for index in indices)
