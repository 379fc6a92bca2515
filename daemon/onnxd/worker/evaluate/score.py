"""The accuracy gate: a candidate against float32, sample by sample, on real samples."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from onnxd.messages import WORK, Accuracy, Judge, Quality, Runnable
from onnxd.worker import sessions, values
from onnxd.worker.evaluate.reference import load_rules
from onnxd.worker.evaluate.tolerance import SENTINEL, Rules
from onnxd.worker.samples.batches import Batch, read_batches
from onnxd.worker.values import Array, Values, is_float, leaves

_Z = 1.645  # One-sided 95%.
_PRIOR_ANSWERS = 60
_MAX_CACHED = 8 << 20


def answered(share: str, reference: Runnable) -> Iterator[tuple[Batch, Values]]:
    """Each batch with the outputs of the portable model, which export has verified."""
    model = None
    for index, batch in enumerate(read_batches(share)):
        cache = Path(WORK, "answers", f"{share}-{index}.npz")
        if cache.exists():
            yield batch, values.load(cache)
            continue
        model = model or sessions.open_runnable(reference)
        outputs = model.run(batch.feeds)
        if sum(leaf.nbytes for leaf in leaves(list(outputs.values()))) < _MAX_CACHED:
            values.save(cache, outputs)
        yield batch, outputs


def judge(request: Judge) -> Quality:
    model = sessions.open_model(request.graph, sessions.without_spinning(request.session))
    score, end = Score(load_rules()), time.monotonic() + request.seconds
    for batch, expected in answered(request.share, request.reference):
        score.add(batch, expected, model.run(batch.feeds))
        if time.monotonic() > end and score.samples >= request.fewest:
            break
        allowed = (1 - request.accuracy.min_agreement) * (request.most or math.inf)
        if any(len(same) - sum(same) > allowed + 1e-9 for same in score.same.values()):
            break
    return score.quality(request.accuracy)


def _classes_last(scores: Array, probability: bool) -> Array:
    """Scores with two or more classes on the last axis. Maps of pixels have them second."""
    scores = scores[:, None] if scores.ndim == 1 else scores
    if scores.ndim > 3 and (scores.shape[-1] > 4 or scores.shape[1] <= scores.shape[-1]):
        scores = np.moveaxis(scores, 1, -1)
    if scores.shape[-1] == 1:  # A binary classifier's lone score, against its threshold.
        return np.concatenate([np.full_like(scores, 0.5 * probability), scores], axis=-1)
    return scores


class Score:
    def __init__(self, rules: Rules) -> None:
        self.rules, self.samples = rules, 0
        self.same: dict[str, list[float]] = defaultdict(list)
        self.cosines: dict[str, list[float]] = defaultdict(list)
        self.squares: dict[str, Array] = defaultdict(lambda: np.zeros(2))
        self.right: list[Array] = []
        self.margins: dict[str, list[Array]] = defaultdict(list)
        self.broken: str | None = None

    def add(self, batch: Batch, expected: Values, actual: Values) -> None:
        self.samples += batch.rows
        labelled = False
        for name, value in expected.items():
            if name in self.rules.random:
                continue
            wanted, got = _by_row(value), _by_row(actual[name])
            if wanted.shape != got.shape:
                self.same[name] += [0.0] * batch.rows
                continue
            if is_float(got) and not (np.isfinite(got + wanted) | (got == wanted)).all():
                self.broken = f'output "{name}" holds NaN or an infinity'
                continue
            if wanted.ndim == 0 or len(wanted) != batch.rows:
                wanted, got = wanted.reshape(1, -1), got.reshape(1, -1)
            mask = self.rules.mask(name, batch.feeds, wanted)
            if answers := self._add_output(name, wanted, got, mask):
                fits = batch.labels is not None and batch.labels.shape == answers[0].shape
                if fits and not labelled:
                    self.right.append(np.stack([a == batch.labels for a in answers], axis=-1))
                    labelled = True

    def _add_output(
        self, name: str, wanted: Array, got: Array, mask: Array | None
    ) -> tuple[Array, Array] | None:
        measure = self.rules.measures.get(name, "cosine")
        if is_float(wanted):
            for row, pair in enumerate(zip(wanted, got, strict=True)):
                a, b = (np.array(v if mask is None else v[mask[row]], np.float64) for v in pair)
                marks = (np.abs(a) >= SENTINEL) & (a == b)
                a[marks] = b[marks] = 0
                self.squares[name] += np.square(b - a).sum(), np.square(a).sum()
                if measure != "agreement" and a.size:
                    pooled = mask is not None and a.ndim > 1
                    self.cosines[name].append(
                        _cosine(*(v.mean(0) if pooled else v for v in (a, b)))
                    )
            if measure == "cosine" or not wanted.size:
                return None
            probability = name in self.rules.probabilities
            wanted, got = (_classes_last(scores, probability) for scores in (wanted, got))
            if mask is not None and wanted.ndim == 2:  # Scores of positions, as for a span.
                wanted, got, mask = (
                    np.where(mask, wanted, -np.inf),
                    np.where(mask, got, -np.inf),
                    None,
                )
            self.margins[name].append(_margins(wanted, got, mask))
            wanted, got = wanted.argmax(-1), got.argmax(-1)
        for row, same in enumerate(wanted == got):
            kept = np.asarray(same if mask is None else same[mask[row]])
            self.same[name].append(float(kept.mean()) if kept.size else 1.0)
        return wanted, got

    def rights(self) -> Array | None:
        """For each labelled sample, whether the source is right, and whether the candidate is."""
        return np.concatenate([r.reshape(-1, 2) for r in self.right]) if self.right else None

    def error(self) -> float:
        """Relative L2 error over all samples, on the worst output."""
        errors = [math.sqrt(off / size if size else off) for off, size in self.squares.values()]
        return max(errors, default=0.0)

    def budget_used(self, gate: Accuracy) -> float:
        strains = [self.error() / gate.max_relative_error]
        for found in self.cosines.values():
            loss = max(1 - float(np.mean(found)), 0)
            strains.append(math.sqrt(loss / max(1 - gate.min_cosine, 1e-9)))
        for name, same in self.same.items():
            flips = _likely_flips(self.margins[name]) if name in self.margins else 1 - np.mean(same)
            strains.append(float(flips) / max(1 - gate.min_agreement, 1e-4))
        return 1e6 if self.broken else max(strains)

    def quality(self, gate: Accuracy) -> Quality:
        same = min(self.same.values(), key=np.mean, default=None)
        cosines = min(self.cosines.values(), key=np.mean, default=None)
        agreement = float(np.mean(same)) if same else None
        cosine = float(np.mean(cosines)) if cosines else None
        refusal = self.broken
        if agreement is not None and not agreement >= gate.min_agreement - 1e-12:
            shown = math.floor(agreement * 1000) / 10
            refusal = f"{shown:g}% agree, {gate.min_agreement * 100:g}% needed"
        elif cosine is not None and not cosine >= gate.min_cosine - 1e-12:
            refusal = f"cosine {math.floor(cosine * 1e4) / 1e4:g}, {gate.min_cosine:g} needed"
        elif not self.error() <= gate.max_relative_error:
            refusal = f"relative error {self.error():.3g}, {gate.max_relative_error:.3g} allowed"
        right = self.rights()
        return Quality(
            samples=self.samples,
            error=self.error(),
            agreement=agreement,
            agreement_low=_wilson(float(np.mean(same)), len(same)) if same else None,
            cosine=cosine,
            cosine_low=_mean_low(cosines) if cosines else None,
            accuracy=None if right is None else float(right[:, 1].mean()),
            source_accuracy=None if right is None else float(right[:, 0].mean()),
            budget_used=self.budget_used(gate),
            refusal=refusal,
        )


def _by_row(value: object) -> Array:
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return np.array([leaves(row)[1] for row in value])
    if isinstance(value, list | dict) or value is None:
        return np.concatenate([np.zeros(0), *(leaf.ravel() for leaf in leaves(value))])
    return np.asarray(value)


def _margins(wanted: Array, got: Array, mask: Array | None) -> Array:
    """For each answer, its lead over the runner-up in the source and in the candidate."""
    if mask is not None:
        wanted, got = wanted[mask], got[mask]
    wanted, got = (scores.reshape(-1, scores.shape[-1])[:4096] for scores in (wanted, got))
    best = np.argpartition(wanted, -2, axis=-1)[:, -2:]
    leads = [np.diff(np.take_along_axis(scores, best, -1))[:, 0] for scores in (wanted, got)]
    return np.stack([np.nan_to_num(lead) for lead in leads])


def _likely_flips(margins: list[Array]) -> float:
    """Try every observed shift on every lead: far steadier than counting the few that flip."""
    leads, shifted = np.concatenate(margins, axis=1).astype(np.float64)
    shifts = np.sort(np.abs(shifted - leads))
    seen = np.mean(1 - np.searchsorted(shifts, leads, "right") / len(shifts))
    # Among few leads, one close call would decide. So lean on what exponential leads would give.
    smooth = np.mean(-np.expm1(-shifts / max(leads.mean(), 1e-30)))
    return float(np.average([seen, smooth], weights=[len(leads), _PRIOR_ANSWERS])) / 2


def _cosine(a: Array, b: Array) -> float:
    norms = float(np.linalg.norm(a) * np.linalg.norm(b))
    return float(np.vdot(a, b)) / norms if norms else float(np.array_equal(a, b))


def _mean_low(found: list[float]) -> float:
    return float(np.mean(found) - _Z * np.std(found) / math.sqrt(len(found)))


def _wilson(share: float, count: int) -> float:
    spread = _Z * math.sqrt(share * (1 - share) / count + _Z**2 / (4 * count**2))
    return (share + _Z**2 / (2 * count) - spread) / (1 + _Z**2 / count)
