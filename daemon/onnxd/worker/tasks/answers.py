"""Read one output as its users would: as values, as vectors or as classes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxd.worker.reference.tolerance import SENTINEL, MismatchError, Rules
from onnxd.worker.samples.batches import Batch
from onnxd.worker.values import Array, is_float, leaves

_MAX_MARGINS = 1024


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


def read_output(
    name: str, rules: Rules, batch: Batch, source: object, candidate: object
) -> Iterator[Answer]:
    wanted, got = _by_row(source), _by_row(candidate)
    if wanted.shape != got.shape:  # Then no sample has the source's answer.
        yield from [Answer(name, "classes", np.zeros(1), np.ones(1))] * batch.rows
        return
    if is_float(got) and not (np.isfinite(got + wanted) | (got == wanted)).all():
        raise MismatchError(f'output "{name}" holds NaN or an infinity')
    if wanted.ndim == 0 or len(wanted) != batch.rows:
        wanted, got = wanted.reshape(1, -1), got.reshape(1, -1)
    mask, kinds = rules.mask(name, batch.feeds, wanted), rules.kinds.get(name, ["vectors"])
    if scores := is_float(wanted):
        for pair in _unpadded(wanted, got, mask):
            a, b = (np.array(values, np.float64) for values in pair)
            marks = (np.abs(a) >= SENTINEL) & (a == b)
            a[marks] = b[marks] = 0
            yield Answer(name, "values", a, b)
            if "vectors" in kinds and a.size:
                a, b = (v.mean(0) if mask is not None and v.ndim > 1 else v for v in (a, b))
                yield Answer(name, "vectors", a, b)
        if "classes" not in kinds or not wanted.size:
            return
        wanted, got = (_classes_last(own, name in rules.probabilities) for own in (wanted, got))
        if mask is not None and wanted.ndim == 2:  # Scores of positions, as for a span.
            wanted, got, mask = np.where(mask, wanted, -np.inf), np.where(mask, got, -np.inf), None
    labels = batch.labels
    labelled = labels is not None and labels.shape == wanted.shape[: wanted.ndim - scores]
    for row, (a, b) in enumerate(_unpadded(wanted, got, mask)):
        label = labels[row] if labels is not None and labelled else None
        if scores:
            yield Answer(name, "classes", a.argmax(-1), b.argmax(-1), label, _margins(a, b))
        else:
            yield Answer(name, "classes", a, b, label)


def _unpadded(wanted: Array, got: Array, mask: Array | None) -> Iterator[tuple[Array, Array]]:
    for row, (a, b) in enumerate(zip(wanted, got, strict=True)):
        yield (a, b) if mask is None else (a[mask[row]], b[mask[row]])


def _by_row(value: object) -> Array:
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return np.array([leaves(row)[1] for row in value])
    if isinstance(value, list | dict) or value is None:
        return np.concatenate([np.zeros(0), *(leaf.ravel() for leaf in leaves(value))])
    return np.asarray(value)


def _classes_last(scores: Array, probability: bool) -> Array:
    """Scores with two or more classes on the last axis. Maps of pixels have them second."""
    scores = scores[:, None] if scores.ndim == 1 else scores
    if scores.ndim > 3 and (scores.shape[-1] > 4 or scores.shape[1] <= scores.shape[-1]):
        scores = np.moveaxis(scores, 1, -1)
    if scores.shape[-1] == 1:  # A binary classifier's lone score, against its threshold.
        return np.concatenate([np.full_like(scores, 0.5 * probability), scores], axis=-1)
    return scores


def _margins(wanted: Array, got: Array) -> Array:
    wanted, got = (scores.reshape(-1, scores.shape[-1])[:_MAX_MARGINS] for scores in (wanted, got))
    best = np.argpartition(wanted, -2, axis=-1)[:, -2:]
    leads = [np.diff(np.take_along_axis(scores, best, -1))[:, 0] for scores in (wanted, got)]
    return np.stack([np.nan_to_num(lead) for lead in leads])
