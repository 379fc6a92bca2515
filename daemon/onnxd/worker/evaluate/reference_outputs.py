"""The reference's outputs on the samples. They are slow to compute, so a job keeps them on disk."""

import functools
import hashlib
from pathlib import Path

import numpy as np

from onnxd.files import digest
from onnxd.messages import WORK, Evaluate, Split
from onnxd.worker import values
from onnxd.worker.samples.batches import Batch, read_batches
from onnxd.worker.values import Values

_MAX_BATCH_BYTES = 16 << 20
# For each split, the one that has the same samples in batches of another size.
_REBATCHED: dict[Split, Split] = {"wide": "judge", "tune": "tune-wide", "tune-wide": "tune"}


class ReferenceOutputs:
    """Those of the request's split, by the index of the batch."""

    def __init__(self, request: Evaluate) -> None:
        self._request = request
        self._written = request.reference.bundle.main.stat().st_mtime_ns

    def _path(self, split: Split, index: int) -> Path:
        key = digest([self._request.reference.bundle, self._written, split])[:16]
        return Path(WORK, "answers", f"{key}-{index}.npz")

    def find(self, index: int, batch: Batch) -> Values | None:
        if (path := self._path(self._request.split, index)).exists():
            return dict(values.load(path))
        if self._rows_in_other_batches and (outputs := self._from_other_batches(batch)):
            self.keep(index, outputs)
            return outputs
        return None

    def keep(self, index: int, outputs: Values) -> None:
        if sum(leaf.nbytes for leaf in values.leaves([*outputs.values()])) < _MAX_BATCH_BYTES:
            values.save(self._path(self._request.split, index), outputs)

    @functools.cached_property
    def _rows_in_other_batches(self) -> dict[str, tuple[Path, int]]:
        """By the digest of a row's inputs, the file that has its outputs and its place there."""
        split = _REBATCHED.get(self._request.split)
        if not split or not self._request.has_independent_rows:
            return {}
        return {
            row_digest: (path, row)
            for index, batch in enumerate(read_batches(split))
            if (path := self._path(split, index)).exists()
            for row, row_digest in enumerate(_row_digests(batch))
        }

    def _from_other_batches(self, batch: Batch) -> Values | None:
        """None unless every row has been run with the same inputs, padding included."""
        rows, load = [], functools.cache(values.load)
        for row_digest in _row_digests(batch):
            if row_digest not in self._rows_in_other_batches:
                return None
            path, row = self._rows_in_other_batches[row_digest]
            rows.append({name: array[row : row + 1] for name, array in load(path).items()})
        return {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}


def _row_digests(batch: Batch) -> list[str]:
    shapes = repr([array.shape[1:] for array in batch.feeds.values()]).encode()
    rows = zip(*batch.feeds.values(), strict=True)
    return [hashlib.sha256(shapes + values.as_bytes(row)).hexdigest() for row in rows]
