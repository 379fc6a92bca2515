"""Split samples with a seed, and write them as batches."""

import itertools
import shutil
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnxd.messages import Port, StageError
from onnxd.runtime.session import with_defaults
from onnxd.worker.samples import batches
from onnxd.worker.samples.batches import Batch, Samples
from onnxd.worker.samples.context import Context
from onnxd.worker.values import Values, shape_label

MAX_SAMPLES = 2000
REAL_PROBES = 3
SMALL_BATCH = 4
_MAX_ROWS = 5000
_MAX_TUNING_ROWS = 128
_MAX_TIMED_ROWS = 128
_MAX_RARE_ROWS = 500
_MAX_PASSAGES = 50
# Rows that stay together: one sample, or the passages of one query.
_Unit = list[int]


@dataclass(frozen=True)
class Batching:
    """`fixed` is the model's own batch, if any. With `wide`, all are also judged at `largest`."""

    fixed: int | None = None
    largest: int = 4
    wide: bool = False
    # Candidates are timed on batches of this many samples, or with 0 on none.
    timed_rows: int = 0
    # If it is given, only batches of this shape are timed.
    timed_shape: str | None = None


@dataclass(frozen=True)
class Splits:
    """The batches that tune candidates and those that judge them, as the numbers of samples."""

    tune: Sequence[list[int]] = ()
    judge: Sequence[list[int]] = ()

    @property
    def tune_samples(self) -> int:
        return _count(self.tune)

    @property
    def judge_samples(self) -> int:
        return _count(self.judge)


def max_rows(min_samples: int) -> int:
    """About how many rows of a long file are read. Repeated rows are then left out."""
    return max(_MAX_ROWS, 5 * min_samples)


def rare_rows(answers: Sequence[Hashable]) -> set[int]:
    """The rows whose answer is less than a tenth as frequent as the commonest, rarest first."""
    counts = Counter(answer for answer in answers if answer is not None)
    commonest = max(counts.values(), default=0)
    rare = [row for row, answer in enumerate(answers) if 0 < counts[answer] * 10 < commonest]
    return set(sorted(rare, key=lambda row: counts[answers[row]])[:_MAX_RARE_ROWS])


def write_splits(
    samples: Samples,
    context: Context,
    batching: Batching,
    min_samples: int,
    rare: Collection[int] = (),
    left_out: Collection[int] = (),
    max_samples: int = MAX_SAMPLES,
) -> Splits:
    """A random draw tunes and judges. The `rare` samples that it misses form another split."""
    # A copy of a sample is no more evidence, and could fall on both sides of the split.
    distinct = list({identity: row for row, identity in enumerate(samples.identities)}.values())
    if repeats := len(samples.identities) - len(distinct):
        context.notes.append(f"{repeats} repeated samples were left out.")
    rng = np.random.default_rng(20262)
    fixed = 1 if samples.one_at_a_time else batching.fixed
    units: dict[Hashable, _Unit] = {}
    for row in rng.permutation([row for row in distinct if row not in left_out]).tolist():
        unit = units.setdefault(samples.groups[row] if samples.groups and not fixed else row, [])
        if len(unit) < _MAX_PASSAGES:
            unit.append(row)
    drawn = _up_to(max(max_samples, 2 * min_samples), units.values())
    undrawn = list(units.values())[len(drawn) :]
    total = _count(drawn)
    tuning = min(
        total // 5, _MAX_TUNING_ROWS, total - min_samples if total >= min_samples else total
    )
    tune = _up_to(tuning - tuning % (batching.fixed or 1), drawn)
    judge = drawn[len(tune) :]

    def grouped(members: list[_Unit], *sizes: int) -> list[_Unit]:
        """Batches in a random order, so that a reader who stops early has seen every length."""
        if lengths := samples.lengths:
            members = sorted(members, key=lambda unit: lengths[unit[0]])
        found = list(_batches(members, [fixed] if fixed else sizes, bool(fixed)))
        return [found[place] for place in rng.permutation(len(found))]

    # Batches have several sizes, so that a candidate that depends on its batch is found out.
    small = [min(size, batching.largest) for size in (1, 3, *[SMALL_BATCH] * 3)]
    splits = {"tune": grouped(tune, *small), "judge": grouped(judge, *small)}
    # One batch of each size leads, since the first few become probes.
    leaders = [*{len(rows): rows for rows in splits["judge"]}.values()][:REAL_PROBES]
    splits["judge"].sort(key=lambda rows: rows not in leaders)
    splits["rare"] = grouped([unit for unit in undrawn if unit[0] in rare], *small)
    if size := batching.timed_rows:
        lone_rows = [[row] for unit in judge for row in unit]
        # A large batch is slow to time, and holds its own mix of easy and hard rows.
        count = _MAX_TIMED_ROWS // size**2 or 1
        splits["timed"] = grouped(lone_rows[: count * size], size)
    if batching.wide and not fixed:
        splits["wide"] = grouped(judge, batching.largest)
        splits["tune-wide"] = grouped(tune, batching.largest)
    elif not fixed:  # One large batch, behind those that every candidate is verified on.
        head, tail = splits["judge"][:REAL_PROBES], splits["judge"][REAL_PROBES:]
        large = _up_to(batching.largest, tail)
        splits["judge"] = [*head, *_batches(large, [batching.largest]), *tail[len(large) :]]
    shutil.rmtree(batches.FOLDER, ignore_errors=True)
    for split, split_batches in splits.items():
        made = (batch_of(samples, rows, context) for rows in split_batches)
        if split == "timed" and batching.timed_shape:
            made = (batch for batch in made if shape_label(batch.feeds) == batching.timed_shape)
        for index, batch in enumerate(made):
            batches.write_batch(split, index, replace(batch, is_rare=split == "rare"))
    if not splits["judge"]:
        message = f"{context.name} holds {total} samples, less than one batch of {fixed or 1}."
        raise StageError("samples", message, "Add samples, or remove the file.")
    return Splits(splits["tune"], splits["judge"])


def batch_of(samples: Samples, rows: list[int], context: Context) -> Batch:
    labels = None if samples.labels is None else samples.labels[rows]
    queries = [samples.groups[row] for row in rows] if samples.groups else None
    groups = np.array([*map(queries.index, queries)]) if queries else None
    return Batch(fit(samples.feeds(rows), context), labels, len(rows), groups)


def _count(units: Iterable[_Unit]) -> int:
    return sum(map(len, units))


def _up_to(count: int, units: Iterable[_Unit]) -> list[_Unit]:
    """The leading units that hold at most `count` rows together."""
    units = list(units)
    totals = itertools.accumulate(map(len, units))
    return [unit for unit, total in zip(units, totals, strict=True) if total <= count]


def _batches(units: list[_Unit], sizes: Sequence[int], exact: bool = False) -> Iterator[_Unit]:
    rows: _Unit = []
    cycle = itertools.cycle(sizes)
    size = next(cycle)
    for unit in units:
        if rows and len(rows) + len(unit) > size:
            yield rows
            rows, size = [], next(cycle)
        rows = rows + unit
    if rows and (len(rows) == size or not exact):
        yield rows


def fit(feeds: Values, context: Context) -> Values:
    """The model's inputs from `feeds`, in its types, or a failure that gives both shapes."""
    feeds = with_defaults(feeds, context.inputs, context.defaults) if context.defaults else feeds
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
        differs = any(dim != size for dim, size in pairs if isinstance(dim, int))
        if array.ndim != len(port.shape) or differs:
            raise refuse(f"has shape {list(array.shape)}, but the model takes {list(port.shape)}")
    if (port.type == "string") != (array.dtype.kind in "OUS"):
        raise refuse(f"holds {array.dtype}, but the model takes {port.type}")
    if port.type == "string":
        return array.astype(str).astype(object)
    cast = array.astype(port.type)
    if cast.dtype.kind in "iub" and not np.array_equal(cast, array):
        raise refuse(f"holds {array.dtype} values that do not fit the model's {port.type}")
    return cast
