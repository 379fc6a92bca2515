"""Figures and verdicts in words, alike on the terminal and in the pages."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from onnxd.catalog.metrics import METRICS, Metric
from onnxd.catalog.tasks import TASKS, UNKNOWN
from onnxd.messages import Evaluation, Manifest, Measurement, is_gain
from onnxd.messages import printable as printable
from onnxd.messages import public as public

Row = Mapping[str, Any]
# A miss is near up to this many times the loss that its bound allows.
_NEAR = 3
_EXAMPLES = {"text": '["A text.", "Another."]', "image": '["photo.jpg"]'}
_EXAMPLES |= {"prompt": '"Once upon a time"', "ids": "[1, 2, 3]", "audio": '"speech.wav"'}


def ms(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def duration(milliseconds: float | None) -> str:
    return f"{ms(milliseconds)} ms"


def size(count: int | None) -> str:
    if count is None:
        return ""
    return f"{count / 1e6:,.1f} MB" if count >= 1e5 else f"{count / 1e3:.1f} kB"


def times(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.2f}×"


def percent(share: float | None) -> str:
    return "" if share is None else f"{share:.1%}"


def accuracy(row: Row) -> str:
    return "" if row["accuracy"] is None else f"{row['accuracy']:.1%} of {row['samples']}"


def figure(metric: Metric, value: float, missed: bool = False) -> str:
    """One that has `missed` its bound must not be rounded up to it."""
    if missed and metric.higher_is_better:
        value = math.floor(value / metric.resolution + 1e-9) * metric.resolution
    return format(value, metric.format)


def measurement(found: Row) -> str:
    metric = METRICS[found["metric"]]
    if found["value"] is None:
        return f"too few samples for {metric.words}"
    value = figure(metric, found["value"], found["bound"] is not None and not found["passed"])
    return metric.phrase.format(name=metric.words, value=value)


def with_certainty(found: Row) -> str:
    """With the source's own figure, or else with the worse end of its interval."""
    metric, text = METRICS[found["metric"]], measurement(found)
    word, end = ("least", found["low"]) if metric.higher_is_better else ("most", found["high"])
    if found["source_value"] is not None:
        return f"{text} (float32: {figure(metric, found['source_value'])})"
    return (
        text
        if end is None or found["value"] is None
        else f"{text} (at {word} {figure(metric, end)})"
    )


def quality(row: Row) -> str:
    return ", ".join(with_certainty(own) for own in row["metrics"] if METRICS[own["metric"]].reads)


def pace(row: Row) -> str:
    """The task's own timings."""
    timings = (own for own in row["metrics"] if not METRICS[own["metric"]].reads)
    return ", ".join(map(with_certainty, timings))


def leading(measurements: Iterable[Row]) -> Row | None:
    """The measurement that says the most about a result."""
    supported = (found for found in measurements if found["value"] is not None)
    return next((found for found in supported if METRICS[found["metric"]].verdict), None)


def _misses(evaluation: Evaluation) -> list[tuple[Metric, Measurement, float, float]]:
    """Each with its bound, and the figure that was held against that."""
    misses = []
    for found in (own for own in evaluation.metrics if own.passed is False):
        metric = METRICS[found.metric]
        end = found.high if metric.higher_is_better else found.low
        misses.append(
            (metric, found, found.bound or 0, (end if metric.lenient else found.value) or 0)
        )
    return misses


def refusal(evaluation: Evaluation, where: str = "") -> str:
    """Why it misses the gate; nothing if it does not. A near miss names bounds that it meets."""
    if evaluation.fault or not (misses := _misses(evaluation)):
        return evaluation.fault or ""
    metric, found, bound, _ = misses[0]
    shown = f"{bound * 100:.4g}%" if metric.format.endswith("%") else f"{bound:.4g}"
    word = "needed" if metric.higher_is_better else "allowed"
    text = f"{measurement(asdict(found))}, {shown} {word}{where}"
    if any(own.loss(value) > _NEAR * own.loss(bound) for own, _, bound, value in misses):
        return text
    lines = (f"{own.key} = {_just_met(own, value):g}" for own, _, _, value in misses)
    return f"{text}; {' and '.join(lines)} would pass those {evaluation.samples} samples"


def _just_met(metric: Metric, value: float) -> float:
    rounded = math.floor if metric.higher_is_better else math.ceil
    return rounded(round(value / metric.resolution, 6)) * metric.resolution


def task_advice(refused: Sequence[Evaluation]) -> str:
    """For a model of no known task, whose faster candidates failed in some reading of it."""
    passed = [{own.metric for own in evaluation.metrics if own.passed} for evaluation in refused]
    fair = [
        f'task = "{row.name}"'
        for row in TASKS.values()
        for needed in [{"relative_error", *row.metrics} - {"f1", "mae", "mae_rise"}]
        if row is not UNKNOWN and any(needed <= own for own in passed)
    ]
    line = " or ".join(fair) or 'a line such as task = "regress"'
    return (
        "as its task is unknown, a faster candidate had to hold in every reading, and did not. "
        f"If that is what it is for, {line} would judge it fairly"
    )


def comparable(rows: Sequence[Row]) -> list[Row]:
    """One provider's candidates, each timed at another moment, at the pace of the winner's."""
    lead = next((row for row in rows if row["status"] == "published"), {})
    usual = lead.get("baseline_p50_ms")

    def scaled(row: Row) -> Row:
        if not usual or not row["speedup"]:
            return row
        if row["variant"] == "baseline":  # It was timed against itself.
            row = {**row, "speedup": 1.0, "speedup_low": 1.0, "speedup_high": 1.0}
        return row if row["status"] == "published" else {**row, "p50_ms": usual / row["speedup"]}

    return list(map(scaled, rows))


def sample_use(winner: Row, tuning: int, judging: int) -> str:
    """Where the samples went that its figures do not count."""
    parts = [f"{tuning} others tuned the candidates"] * bool(tuning)
    if left := judging - winner["samples"]:
        parts.append(f"{left} more were not reached in the time allowed")
    return f"on {winner['samples']} samples" + "".join(f"; {own}" for own in parts)


def likeness(row: Row) -> str:
    """How close a result is to the source."""
    if found := leading(row["metrics"]):
        return measurement(found)
    return "" if row["error"] is None else f"error {row['error']:.1e}"


def speed(row: Row) -> str:
    return times(row["speedup"]) if is_gain(row["speedup_low"]) else "no gain"


def gain(row: Row) -> str:
    if row["speedup"] is None:
        return "the baseline does not run, so there is no speedup to give"
    return speed(row) + " as fast as the baseline" * is_gain(row["speedup_low"])


def verdict(winner: Row) -> str:
    """One sentence on a published result."""
    if winner["evidence"] == "none":
        proof = "but its outputs prove nothing about its answers"
    elif found := leading(winner["metrics"]):
        metric, samples = METRICS[found["metric"]], f"{winner['samples']} real samples"
        value = figure(metric, found["value"])
        proof = metric.verdict.format(
            name=metric.words, value=value, samples=samples, count=found["samples"]
        )
    else:
        inputs = "real samples" if winner["evidence"] == "real" else "made-up inputs only"
        proof = f"and matches the source on {inputs}"
    took = f"takes {duration(winner['p50_ms'])}, {gain(winner)}"
    return f"On {winner['provider']}, {winner['variant']} {took}, {proof}."


def another_try(job_id: int, stage: str) -> list[str]:
    """What to do once the cause of a job's failure is mended."""
    again = "`touch` the model" if stage == "snapshot" else f"run `onnxd retry {job_id}`"
    return [
        "A change to its files in the inbox starts a new job. From elsewhere, submit them again.",
        f"For the same files, {again}. A running daemon needs `onnxd reload` first, if you have "
        "changed config.toml.",
    ]


def snippet(folder: str, manifest: Manifest) -> str:
    """Python that loads the fastest artifact, and calls it."""

    def quoted(text: str) -> str:
        return json.dumps(text, ensure_ascii=not text.isprintable())

    # Not `import run`, which would give a second model the first one's module.
    script, provider = quoted(f"{folder}/run.py"), quoted(manifest.preference[0])
    lines = ["import runpy", f'model = runpy.run_path({script})["load"]({provider})']
    task = manifest.task
    if task and task.serving.get("input") in _EXAMPLES:
        arguments = _EXAMPLES[task.serving["input"]]
        if task.name == "tokens" and len(task.serving["outputs"]) == 2:
            arguments = '[("Who?", "A passage.")]'
        elif task.name == "rank":
            arguments = f'"A query", {arguments}'
        lines.append(f"print(model.{printable(task.serving['method'])}({arguments}))")
    else:
        lines.append("outputs = model.run({")
        for port in manifest.inputs:
            lines.append(f"    {quoted(port.name)}: ...,  # {printable(kind(asdict(port)))}")
        lines.append("})")
    return "\n".join(lines)


def kind(port: Row) -> str:
    shape = "…" if port["shape"] is None else ", ".join(map(str, port["shape"]))
    return f"{port['type']} [{shape}]"
