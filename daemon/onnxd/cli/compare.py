"""`onnxd compare`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from onnxd.cli.common import ConfigFile, configured, stop
from onnxd.cli.output import console, grid, spinner, write_csv
from onnxd.outbox import phrases

if TYPE_CHECKING:
    from onnxd.versions.compare import Score


def compare(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[MODEL|PATH]...",
            help="MODEL, MODEL/VERSION, an ONNX file or a folder. Default: the whole outbox.",
        ),
    ] = None,
    config: ConfigFile = None,
    data: Annotated[
        Path | None,
        typer.Option(exists=True, help="Samples in any format. Default: each model's own."),
    ] = None,
    threads: Annotated[int | None, typer.Option(min=1, max=1024, help="For every model.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Use only this many samples.")] = None,
    batch_size: Annotated[int, typer.Option(min=1, help="Samples in one run.")] = 64,
    output_csv: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Write the figures here too.")
    ] = None,
    use_cpu: Annotated[bool, typer.Option("--use-cpu", help="Use no other provider.")] = False,
    latency_multiplier: Annotated[
        float, typer.Option(help="Scale latency, to estimate a slower device.")
    ] = 1,
    include_old_folders: Annotated[
        bool, typer.Option("--include-old-folders", help="Look into folders named old_* too.")
    ] = False,
) -> None:
    """Set accuracy, agreement, latency and size side by side."""
    from onnxd.versions import subjects
    from onnxd.versions.compare import Comparison, Settings

    if not 0 < latency_multiplier < math.inf:
        stop("--latency-multiplier must be above 0.")
    if output_csv and not output_csv.absolute().parent.is_dir():
        stop(f"there is no folder {output_csv.parent} for --output-csv.")
    with configured(config) as settings:
        try:
            to_compare = subjects.find(settings, names or [], include_old_folders)
        except LookupError as error:
            stop(error)
        chosen = Settings(data and data.absolute(), threads, limit, batch_size, use_cpu)
        with spinner() as tell:
            comparison = Comparison(settings, chosen, tell)
            scores = comparison.run(to_compare)
        _show(scores, comparison.notes, latency_multiplier)
        if output_csv:
            _save(output_csv, scores, latency_multiplier)
    # If no model was named, one measured model is enough: the others may not suit the data.
    measured = {score.subject.entries[0].runnable.bundle for score in scores if score.timing}
    raise typer.Exit(0 if len(measured) >= (len(to_compare) if names else 1) else 1)


def _row(score: Score, multiplier: float) -> dict[str, Any]:
    evaluation, timing = score.evaluation, score.timing
    scores = {}
    if evaluation and score.is_real:
        scores = evaluation.columns()
        values = {measurement.metric: measurement.value for measurement in evaluation.metrics}
        scores["agreement"] = values.get("token_agreement", scores["agreement"])
    return {
        "model": score.subject.model,
        "version": score.subject.version,
        "variant": score.entry.variant,
        "is_winner": score.entry.is_winner,
        "provider": score.entry.provider,
        **{key: scores.get(key) for key in ("samples", "accuracy", "agreement", "cosine")},
        "error": evaluation and evaluation.error,
        "reference": score.reference,
        "batch_size": timing and timing.batch,
        "latency_ms": timing and timing.p50_ms * multiplier,
        "latency_per_sample_ms": timing and timing.p50_ms * multiplier / timing.batch,
        "latency_is_estimate": multiplier != 1,
        "latency_multiplier": multiplier,
        "size_bytes": score.size_bytes,
        "path": str(score.entry.runnable.bundle.main),
        "problem": score.problem,
    }


def _save(path: Path, scores: Sequence[Score], multiplier: float) -> None:
    rows = [_row(score, multiplier) for score in scores]
    with path.open("w", encoding="utf-8", newline="") as file:
        write_csv(file, list(rows[0]), (list(row.values()) for row in rows))


def _name(score: Score) -> str:
    subject, entry = score.subject, score.entry
    name = f"{subject.name} {entry.variant.replace('+', ' +')}".strip()
    if entry.provider != "cpu":
        name += f" on {entry.provider}"
    return f"{name} (published)" if entry.is_winner else name


def _likeness(score: Score) -> str:
    assert score.evaluation
    headline = phrases.leading(map(asdict, score.evaluation.metrics)) if score.is_real else None
    if headline and headline["metric"] == "agreement":  # The column's heading names it.
        return phrases.percent(headline["value"])
    return phrases.likeness(
        {"metrics": [headline] if headline else [], "error": score.evaluation.error}
    )


def _cells(scores: Sequence[Score], multiplier: float) -> Iterator[Sequence[str]]:
    first = _row(scores[0], multiplier)
    estimate_mark = "" if multiplier == 1 else "~"
    for score in scores:
        row = _row(score, multiplier)
        timed = row["latency_ms"] and first["latency_ms"]
        yield (
            _name(score),
            phrases.percent(row["accuracy"]),
            _likeness(score) if score.reference else "reference",
            estimate_mark + phrases.ms(row["latency_ms"]),
            phrases.times(first["latency_ms"] / row["latency_ms"] if timed else None),
            phrases.size(score.size_bytes),
        )


def _caption(table: Sequence[Score]) -> str:
    first = table[0]
    caption = "Made-up inputs"
    if first.evaluation and first.is_real:
        caption = f"{first.evaluation.samples} samples"
    timing = next((score.timing for score in table if score.timing), None)
    return f"{caption}; ms is for one batch of {timing.shape}" if timing else caption


def _show(scores: Sequence[Score], notes: Sequence[str], multiplier: float) -> None:
    out = console()
    ms = "est. ms" if multiplier != 1 else "ms"
    headings = ("model", "accuracy", "agreement", ms, "speed", "size")
    evaluated = [score for score in scores if score.evaluation]
    for _, group in itertools.groupby(evaluated, key=lambda score: score.round):
        table = list(group)
        out.print(_caption(table), style="bold")
        out.print(grid(_cells(table, multiplier), headings, right=range(1, 6)))
        out.print()
    if multiplier != 1:
        out.print(f"Latency is an estimate: {multiplier:g} times what was measured here.")
    for note in dict.fromkeys(notes):
        out.print(note)
    for score in scores:
        if score.problem:
            out.print(f"{_name(score)}: {score.problem}")
