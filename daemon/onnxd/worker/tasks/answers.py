"""Read one output as its users would. docs/tasks.md lists the readings."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxd.worker.reference.tolerance import SENTINEL, MismatchError, Rules
from onnxd.worker.samples.batches import Batch
from onnxd.worker.values import Array, is_float, leaves

_MAX_MARGINS = 1024
_MAX_ORDERED = 64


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
    labels = batch.labels
    if name in rules.unbatched or wanted.shape[:1] != (batch.rows,):
        wanted, got, labels = wanted[None], got[None], labels if batch.rows == 1 else None
    mask = rules.mask(name, batch.feeds, wanted)
    for row, (a, b) in enumerate(zip(wanted, got, strict=True)):
        label = None if labels is None else labels[row]
        own = None if mask is None else mask[row]
        if not is_float(a):
            a, b = (a, b) if own is None else (a[own], b[own])
            yield Answer(name, "classes", a, b, _class_label(label, a))
        elif a.size:
            yield from _magnitudes(name, rules, a, b, own, label)
            yield from _decisions(name, rules, a, b, own, label)


def _class_label(label: Any, answer: Any) -> Any:
    return label if np.asarray(label).dtype.kind == "i" and np.ndim(answer) == 0 else None


def _unmarked(a: Array, b: Array, least: float) -> tuple[Array, Array]:
    marks = (np.abs(a) >= least) & (a == b)
    return np.where(marks, 0, a).astype(np.float64), np.where(marks, 0, b).astype(np.float64)


def _magnitudes(
    name: str, rules: Rules, a: Array, b: Array, mask: Array | None, label: Any
) -> Iterator[Answer]:
    kinds = rules.kinds.get(name, ["vectors"])
    a, b = (np.atleast_1d(own) if mask is None else own[mask] for own in (a, b))
    x, y = _unmarked(a, b, SENTINEL)
    yield Answer(name, "values", x, y)
    for kind, token in (("first", 0), ("last", -1)):
        if kind in kinds and x.ndim == 2 and len(x):
            yield Answer(f"{name}, {kind} token", "vectors", x[token], y[token])
    pooled = [own.mean(0) if mask is not None and own.ndim > 1 else own for own in (x, y)]
    if "vectors" in kinds and x.size:
        yield Answer(name, "vectors", pooled[0], pooled[1])
    if "embeddings" in kinds and pooled[0].shape == (rules.channels.get(name),):
        yield Answer(name, "embeddings", pooled[0], pooled[1])
    if "numbers" in kinds or "ordered" in kinds:
        # A large offset is no mark here, where it is set against the spread.
        x, y, channels = *_unmarked(a, b, 1e9), rules.channels.get(name, 1)
        if x.size != channels:
            x, y = (np.moveaxis(own, class_axis(own.shape), -1) for own in (x, y))
        channels = channels if channels in (x.size, x.shape[-1]) else 1
        x, y = x.reshape(-1, channels), y.reshape(-1, channels)
        is_target = np.asarray(label).dtype.kind == "f" and np.size(label) == x.size == channels
        if "numbers" in kinds:
            target = np.ravel(label) if is_target else None
            yield Answer(f"{name}, {channels} channels", "numbers", x, y, target)
        if "ordered" in kinds and a.shape == (channels,) and channels <= _MAX_ORDERED:
            yield Answer(f"{name}, {channels} channels", "ordered", x[0], y[0])


def _decisions(
    name: str, rules: Rules, a: Array, b: Array, mask: Array | None, label: Any
) -> Iterator[Answer]:
    kinds, threshold = rules.kinds.get(name, ()), 0.5 * (name in rules.probabilities)
    a, b = np.atleast_1d(a, b)
    if mask is not None:  # With one axis, these are scores of positions, as for a span.
        a, b = (own[mask] if own.ndim > 1 else np.where(mask, own, -np.inf) for own in (a, b))
    axis = class_axis(a.shape) if rules.class_axis is None else rules.class_axis
    a, b = (np.moveaxis(own, axis if own.ndim > 2 else -1, -1) for own in (a, b))
    if "tags" in kinds:
        is_tags = np.asarray(label).dtype == bool and np.shape(label) == a.shape
        yield Answer(name, "tags", a > threshold, b > threshold, label if is_tags else None)
    if "rows" in kinds and a.ndim == 2 and mask is None:
        yield Answer(f"{name}, best rows", "classes", a.argmax(0), b.argmax(0))
    if a.shape[-1] == 1:  # A lone score decides against its threshold.
        a, b = (np.concatenate([np.full_like(own, threshold), own], -1) for own in (a, b))
    if "masks" in kinds:
        yield Answer(name, "masks", a.argmax(-1), b.argmax(-1))
    if "classes" in kinds and a.size:
        top = a.argmax(-1)
        yield Answer(name, "classes", top, b.argmax(-1), _class_label(label, top), margins(a, b))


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
    wanted, got = (scores.reshape(-1, scores.shape[-1])[:_MAX_MARGINS] for scores in (wanted, got))
    best = np.argpartition(wanted, -2, axis=-1)[:, -2:]
    leads = [np.diff(np.take_along_axis(scores, best, -1))[:, 0] for scores in (wanted, got)]
    return np.stack([np.nan_to_num(lead) for lead in leads])
