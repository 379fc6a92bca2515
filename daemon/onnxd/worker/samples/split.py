"""Choose the reader for a drop's samples, split them with a seed, and write the batches."""

import itertools
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from onnxd.messages import SNAPSHOT, Port, Preprocess, StageError
from onnxd.worker.samples import arrays, batches, images, text
from onnxd.worker.samples.batches import Batch, Samples
from onnxd.worker.samples.context import Context
from onnxd.worker.values import Values

MAX_SAMPLES = 2000
_MAX_TUNING = 128


def read_samples(context: Context, preprocess: Preprocess) -> Samples:
    path = Path(SNAPSHOT, context.name)
    if path.is_file():
        is_text = path.suffix.lower() in text.SUFFIXES
        return text.read_text([path], context) if is_text else arrays.read_arrays(path, context)
    files = sorted(_visible_files(path))
    if pictures := [file for file in files if file.suffix.lower() in images.SUFFIXES]:
        return images.read_images(path, pictures, context, preprocess)
    if tables := [file for file in files if file.suffix.lower() in text.SUFFIXES]:
        return text.read_text(tables, context)
    raise StageError(
        "samples",
        f"{context.name} holds no samples that onnxd can read.",
        f"Put text ({', '.join(text.SUFFIXES)}) or images there, or drop an .npz in its place.",
    )


def _visible_files(folder: Path) -> Iterator[Path]:
    """A snapshot has no links or hidden files, but a folder that `compare` is given may."""
    for path in folder.glob("[!.]*"):
        yield from _visible_files(path) if path.is_dir() else [path]


def write_splits(
    samples: Samples, context: Context, rows_per_batch: int | None, min_samples: int
) -> tuple[int, int]:
    """Return how many samples tune and judge. `rows_per_batch` is set if the model fixes it."""
    # A copy of a sample is no more evidence, and could fall on both sides of the split.
    distinct = list({identity: row for row, identity in enumerate(samples.identities)}.values())
    if repeats := len(samples.identities) - len(distinct):
        context.notes.append(f"{repeats} repeated samples were left out.")
    rng = np.random.default_rng(20262)
    rows = rng.permutation(distinct)[: max(MAX_SAMPLES, 2 * min_samples)].tolist()
    tuning = min(len(rows) // 5, _MAX_TUNING)
    if len(rows) >= min_samples:
        tuning = min(tuning, len(rows) - min_samples)
    if rows_per_batch:
        tuning -= tuning % rows_per_batch

    shutil.rmtree(batches.FOLDER, ignore_errors=True)
    counts = []
    for split, own in (("tune", rows[:tuning]), ("judge", rows[tuning:])):
        if samples.lengths:
            own.sort(key=samples.lengths.__getitem__)
        groups = list(_groups(own, 1 if samples.one_at_a_time else rows_per_batch))
        # Shuffled again, so that a reader who stops early has seen every length.
        for index, place in enumerate(rng.permutation(len(groups))):
            group = groups[place]
            feeds = fit(samples.feeds(group), context)
            labels = None if samples.labels is None else samples.labels[group]
            batches.write_batch(split, index, Batch(feeds, labels, len(group)))
        counts.append(sum(map(len, groups)))
    if not counts[1]:
        raise StageError(
            "samples",
            f"{context.name} holds {len(rows)} samples, less than one batch of "
            f"{rows_per_batch or 1}.",
            "Add samples, or remove the file.",
        )
    return counts[0], counts[1]


def _groups(rows: Sequence[int], fixed: int | None) -> Iterator[list[int]]:
    """Batches of several sizes, so that a candidate that depends on its batch is found out."""
    remaining = iter(rows)
    for size in itertools.cycle([fixed] if fixed else [1, 3, 4, 4, 4]):
        group = list(itertools.islice(remaining, size))
        if len(group) < (fixed or 1):
            return
        yield group


def fit(feeds: Values, context: Context) -> Values:
    """The model's inputs from `feeds`, in its types, or a failure that gives both shapes."""
    if absent := [port.name for port in context.inputs if port.name not in feeds]:
        raise StageError(
            "samples",
            f"{context.name} gives {', '.join(feeds) or 'nothing'}, and lacks {', '.join(absent)}.",
            context.npz_hint(),
        )
    return {port.name: _fit(np.asarray(feeds[port.name]), port, context) for port in context.inputs}


def _fit(array: np.ndarray, port: Port, context: Context) -> np.ndarray:
    def refuse(problem: str) -> StageError:
        return StageError(
            "samples", f'"{port.name}" in {context.name} {problem}.', context.npz_hint()
        )

    if port.shape is not None:
        pairs = zip(port.shape, array.shape, strict=False)
        if array.ndim != len(port.shape) or any(a != b for a, b in pairs if isinstance(a, int)):
            raise refuse(f"has shape {list(array.shape)}, but the model takes {list(port.shape)}")
    if (port.type == "string") != (array.dtype.kind in "OUS"):
        raise refuse(f"holds {array.dtype}, but the model takes {port.type}")
    if port.type == "string":
        return array.astype(str).astype(object)
    cast = array.astype(port.type)
    if cast.dtype.kind in "iub" and not np.array_equal(cast, array):
        raise refuse(f"holds {array.dtype} values that do not fit the model's {port.type}")
    return cast
