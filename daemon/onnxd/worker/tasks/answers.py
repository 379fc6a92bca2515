"""Read one output as its users would. docs/tasks.md lists the readings."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxd.worker.reference.tolerance import SENTINEL, MismatchError, Rules
from onnxd.worker.samples.batches import Batch
from onnxd.worker.tasks import patterns
from onnxd.worker.values import Array, is_float, leaves

_MAX_MARGINS_PER_SAMPLE = 1024
_MAX_ORDERED_CHANNELS = 64
# Numbers are set against their spread, so a large offset in them is not taken for a sentinel.
_MIN_SENTINEL_IN_NUMBERS = 1e9


@dataclass(frozen=True)
class Answer:
    """The source's and the candidate's answer on one sample, without its padding."""

    output: str
    kind: str
    source: Any
    candidate: Any
    label: Any = None
    # For each class that the source chose, its lead over the runner-up in either model.
    margins: Array | None = None

    @property
    def both(self) -> tuple[Any, Any]:
        return self.candidate, self.source


def require_finite(name: str, source: Array, candidate: Array) -> None:
    explained = source.shape == candidate.shape and source == candidate
    if is_float(candidate) and not (np.isfinite(candidate) | explained).all():
        raise MismatchError(f'output "{name}" holds NaN or an infinity')
    if is_float(source) and not (np.isfinite(source) | explained).all():
        raise MismatchError(f'output "{name}" is finite where the source\'s is not')


def read_output(
    name: str, rules: Rules, batch: Batch, source: object, candidate: object
) -> Iterator[Answer]:
    wanted, got = _by_row(source), _by_row(candidate)
    if wanted.shape != got.shape:  # Then no sample has the source's answer.
        yield from [Answer(name, "classes", np.zeros(1), np.ones(1))] * batch.rows
        return
    require_finite(name, wanted, got)
    if name in rules.copies and (given := batch.feeds[rules.copies[name]]).shape == wanted.shape:
        yield from _changes(name, given, wanted, got, rules.mask(name, batch.feeds, wanted))
    labels = batch.labels
    if name in rules.time_first and wanted.shape[1:2] == (batch.rows,):
        wanted, got = wanted.swapaxes(0, 1), got.swapaxes(0, 1)
    elif name in rules.unbatched or wanted.shape[:1] != (batch.rows,):
        wanted, got, labels = wanted[None], got[None], labels if batch.rows == 1 else None
    mask = rules.mask(name, batch.feeds, wanted)
    for row, pair in enumerate(zip(wanted, got, strict=True)):
        label = None if labels is None else labels[row]
        row_mask = None if mask is None else mask[row]
        if not is_float(wanted):  # A row of a vector of strings is a plain str.
            exact = _exact_answer(name, np.asarray(pair[0]), np.asarray(pair[1]), row_mask, label)
            yield from _with_text(exact)
        elif pair[0].size:
            yield from _magnitudes(name, rules, pair[0], pair[1], row_mask, label)
            yield from _decisions(name, rules, pair[0], pair[1], row_mask, label)


def _changes(
    name: str, given: Array, wanted: Array, got: Array, mask: Array | None
) -> Iterator[Answer]:
    """An autoencoder's anomaly score comes from these, which are tiny beside its output."""
    is_known = np.isfinite(given) & np.isfinite(wanted)
    if mask is not None:
        is_known[~mask] = False
    for known, before, *afters in zip(*np.atleast_1d(is_known, given, wanted, got), strict=True):
        if known.any():
            changes = (np.subtract(after, before, dtype=float)[known] for after in afters)
            yield Answer(f"{name}, less its input", "numbers", *(c[:, None] for c in changes))


def _exact_answer(name: str, wanted: Array, got: Array, mask: Array | None, label: Any) -> Answer:
    if mask is not None:
        wanted, got = wanted[mask], got[mask]
    is_text = wanted.dtype.kind in "OU"  # A label is an index, which says nothing of a text.
    return Answer(name, "classes", wanted, got, None if is_text else _class_label(label, wanted))


def _with_text(frames: Answer) -> Iterator[Answer]:
    """These classes, and any text that they spell.

    One changed frame hardly counts among many, yet it changes the whole text.
    """
    yield frames
    if texts := patterns.texts(frames.source, frames.candidate):
        yield Answer(f"{frames.output}, as text", "texts", *texts)


def _class_label(label: Any, answer: Any) -> Any:
    return label if np.asarray(label).dtype.kind == "i" and np.ndim(answer) == 0 else None


def _without_sentinels(wanted: Array, got: Array, least: float) -> list[Array]:
    """Both as float64, with zeros where both mark a masked entry by the same huge value."""
    is_sentinel = (np.abs(wanted) >= least) & (wanted == got)
    return [np.where(is_sentinel, 0, values).astype(np.float64) for values in (wanted, got)]


def _magnitudes(
    name: str, rules: Rules, wanted: Array, got: Array, mask: Array | None, label: Any
) -> Iterator[Answer]:
    kinds = rules.kinds.get(name, ["vectors"])
    wanted, got = np.atleast_1d(wanted, got) if mask is None else (wanted[mask], got[mask])
    source, candidate = _without_sentinels(wanted, got, SENTINEL)
    yield Answer(name, "values", source, candidate)
    for kind, token in (("first", 0), ("last", -1)):
        if kind in kinds and source.ndim == 2 and len(source):
            yield Answer(f"{name}, {kind} token", "vectors", source[token], candidate[token])
    has_values = source.size > 0
    if mask is not None and source.ndim > 1:
        source, candidate = source.mean(0), candidate.mean(0)
    if "vectors" in kinds and has_values:
        yield Answer(name, "vectors", source, candidate)
    if "embeddings" in kinds and source.shape == (rules.channels.get(name),):
        yield Answer(name, "embeddings", source, candidate)
    if "numbers" in kinds or "ordered" in kinds:
        yield from _by_channel(name, rules, wanted, got, label)
    if "numbers" in kinds and mask is None and wanted.size:
        for axis in rules.channel_axes.get(name, ()):
            count, pair = (
                wanted.shape[axis],
                _without_sentinels(wanted, got, _MIN_SENTINEL_IN_NUMBERS),
            )
            columns = (np.moveaxis(values, axis, -1).reshape(-1, count) for values in pair)
            yield Answer(f"{name}, {count} along axis {axis}", "numbers", *columns)


def _by_channel(name: str, rules: Rules, wanted: Array, got: Array, label: Any) -> Iterator[Answer]:
    kinds, channels = rules.kinds[name], rules.channels.get(name, 1)
    source, candidate = _without_sentinels(wanted, got, _MIN_SENTINEL_IN_NUMBERS)
    if source.size != channels:
        axis = class_axis(source.shape)
        source, candidate = np.moveaxis(source, axis, -1), np.moveaxis(candidate, axis, -1)
    if channels not in (source.size, source.shape[-1]):
        channels = 1
    source, candidate = source.reshape(-1, channels), candidate.reshape(-1, channels)
    output = f"{name}, {channels} channels"
    if "numbers" in kinds:
        is_target = (
            np.asarray(label).dtype.kind == "f" and np.size(label) == source.size == channels
        )
        yield Answer(output, "numbers", source, candidate, np.ravel(label) if is_target else None)
    if "ordered" in kinds and wanted.shape == (channels,) and channels <= _MAX_ORDERED_CHANNELS:
        yield Answer(output, "ordered", source[0], candidate[0])


def _classes_last(scores: Array, mask: Array | None, axis: int | None) -> Array:
    """One sample's scores without padding, and with the classes on the last axis."""
    scores = np.atleast_1d(scores)
    if mask is not None:  # With one axis, these are scores of positions, as for a span.
        scores = scores[mask] if scores.ndim > 1 else np.where(mask, scores, -np.inf)
    return np.moveaxis(scores, class_axis(scores.shape) if axis is None else axis, -1)


def _decisions(
    name: str, rules: Rules, wanted: Array, got: Array, mask: Array | None, label: Any
) -> Iterator[Answer]:
    kinds, threshold = rules.kinds.get(name, ()), 0.5 if name in rules.probabilities else 0.0
    wanted, got = (_classes_last(s, mask, rules.class_axes.get(name)) for s in (wanted, got))
    if "tags" in kinds:
        is_tags = np.asarray(label).dtype == bool and np.shape(label) == wanted.shape
        yield Answer(name, "tags", wanted > threshold, got > threshold, label if is_tags else None)
    if "rows" in kinds and wanted.ndim == 2 and mask is None:
        rows = Answer(f"{name}, best rows", "classes", wanted.argmax(0), got.argmax(0))
        yield from _with_text(rows)
    if "peaks" in kinds and wanted.ndim > 1 and mask is None:
        yield Answer(name, "peaks", *patterns.peaks(wanted, got, name in rules.probabilities))
    if wanted.shape[-1] == 1:  # A lone score decides against its threshold.
        wanted, got = (
            np.concatenate([np.full_like(scores, threshold), scores], -1)
            for scores in (wanted, got)
        )
    if "masks" in kinds:
        yield Answer(name, "masks", wanted.argmax(-1), got.argmax(-1))
    if "classes" in kinds and wanted.size:
        top = wanted.argmax(-1)
        label = _class_label(label, top)
        classes = Answer(name, "classes", top, got.argmax(-1), label, margins(wanted, got))
        yield from _with_text(classes)


def class_axis(shape: tuple[int, ...]) -> int:
    """Of one sample. In a map, it is the axis that is unlike the two of the picture."""
    if len(shape) < 3:
        return -1
    if (shape[0] == shape[1]) != (shape[-2] == shape[-1]):
        return -1 if shape[0] == shape[1] else 0
    return 0 if shape[0] <= shape[-1] else -1


def _by_row(value: object) -> Array:
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return np.array([leaves(row)[1] for row in value])
    if isinstance(value, list | dict) or value is None:
        return np.concatenate([np.zeros(0), *(leaf.ravel() for leaf in leaves(value))])
    return np.asarray(value)


def margins(wanted: Array, got: Array) -> Array:
    wanted, got = (
        scores.reshape(-1, scores.shape[-1])[:_MAX_MARGINS_PER_SAMPLE] for scores in (wanted, got)
    )
    best = np.argpartition(wanted, -2, axis=-1)[:, -2:]
    leads = [np.diff(np.take_along_axis(scores, best, -1))[:, 0] for scores in (wanted, got)]
    return np.stack([np.nan_to_num(lead) for lead in leads])
