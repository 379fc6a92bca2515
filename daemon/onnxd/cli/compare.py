"""What `onnxd compare` prints and writes."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from onnxd.cli.output import console, grid, write_csv
from onnxd.outbox import phrases
from onnxd.versions.compare import Score


def _row(score: Score, multiplier: float) -> dict[str, Any]:
    quality, timing = score.quality if score.is_real else None, score.timing
    return {
        "model": score.subject.model,
        "version": score.subject.version,
        "variant": score.entry.variant,
        "is_winner": score.entry.is_winner,
        "provider": score.entry.provider,
        "samples": quality and quality.samples,
        "accuracy": quality and quality.accuracy,
        "agreement": quality and quality.agreement,
        "cosine": quality and quality.cosine,
        "error": score.quality and score.quality.error,
        "reference": score.reference,
        "batch_size": timing and timing.batch,
        "latency_ms": timing and timing.p50_ms * multiplier,
        "latency_per_sample_ms": timing and timing.p50_ms * multiplier / timing.batch,
        "latency_is_estimate": multiplier != 1,
        "latency_multiplier": multiplier,
        "size_bytes": score.size_bytes,
        "path": score.entry.runnable.graph,
        "problem": score.problem,
    }


def save(path: Path, scores: Sequence[Score], multiplier: float) -> None:
    rows = [_row(score, multiplier) for score in scores]
    with path.open("w", encoding="utf-8", newline="") as file:
        write_csv(file, list(rows[0]), (list(row.values()) for row in rows))


def _name(score: Score) -> str:
    subject, entry = score.subject, score.entry
    provider = "" if entry.provider == "cpu" else f" on {entry.provider}"
    return (
        f"{subject.name} {entry.variant.replace('+', ' +')}{provider}".strip()
        + " (published)" * entry.is_winner
    )


def _cells(scores: Sequence[Score], multiplier: float) -> Iterator[Sequence[str]]:
    first = _row(scores[0], multiplier)
    for score in scores:
        row = _row(score, multiplier)
        timed = row["latency_ms"] and first["latency_ms"]
        yield (
            _name(score),
            phrases.percent(row["accuracy"]),
            phrases.likeness(row).removesuffix(" agree") if score.reference else "reference",
            "~" * (multiplier != 1) + phrases.ms(row["latency_ms"]),
            phrases.times(first["latency_ms"] / row["latency_ms"] if timed else None),
            phrases.size(score.size_bytes),
        )


def show(scores: Sequence[Score], notes: Sequence[str], multiplier: float) -> None:
    out = console()
    headings = (
        "model",
        "accuracy",
        "agreement",
        "est. ms" if multiplier != 1 else "ms",
        "speed",
        "size",
    )
    for _, group in itertools.groupby((s for s in scores if s.quality), key=lambda s: s.round):
        own = list(group)
        quality, timing = own[0].quality, next((s.timing for s in own if s.timing), None)
        count = f"{quality.samples} samples" if quality and own[0].is_real else "Made-up inputs"
        out.print(
            count + (f"; ms is for one batch of {timing.shape}" if timing else ""), style="bold"
        )
        out.print(grid(_cells(own, multiplier), headings, right=range(1, 6)))
        out.print()
    if multiplier != 1:
        out.print(f"Latency is an estimate: {multiplier:g} times what was measured here.")
    for note in [*dict.fromkeys(notes), *(f"{_name(s)}: {s.problem}" for s in scores if s.problem)]:
        out.print(note)
