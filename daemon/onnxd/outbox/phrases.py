"""Format figures and verdicts, so that the terminal and the HTML pages word them the same."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

from onnxd.catalog.metrics import METRICS, Metric
from onnxd.catalog.tasks import TASKS, UNKNOWN
from onnxd.messages import Evaluation, Manifest, Measurement, is_gain
from onnxd.messages import printable as printable
from onnxd.messages import public as public

Row = Mapping[str, Any]
# A near miss has at most this many times the loss that its bound allows.
_MAX_NEAR_MISS_RATIO = 3
_EXAMPLES = {"text": '["A text.", "Another."]', "image": '["photo.jpg"]', "sound": '["speech.wav"]'}
_EXAMPLES |= {"prompt": '"Once upon a time"', "ids": "[1, 2, 3]", "audio": '"speech.wav"'}


def ms(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def duration(milliseconds: float | None) -> str:
    return f"{ms(milliseconds)} ms"


def mean_ms(row: Row) -> str:
    """The mean latency. It exceeds the median if recheck runs some rows twice."""
    return ms(1000 * row["batch"] / row["throughput"]) if row["throughput"] else ""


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


def _rounded_to_worse(metric: Metric, value: float) -> float:
    rounded = math.floor if metric.higher_is_better else math.ceil
    return rounded(round(value / metric.resolution, 6)) * metric.resolution


def figure(metric: Metric, value: float, missed: bool = False) -> str:
    """Format a metric's value. One that has `missed` its bound is never rounded to it."""
    has_fixed_decimals = not metric.format.endswith("g")
    if missed and has_fixed_decimals and math.isfinite(value):
        value = _rounded_to_worse(metric, value)
    return format(value, metric.format)


def measurement(row: Row) -> str:
    metric = METRICS[row["metric"]]
    if row["value"] is None:
        return f"too few samples for {metric.words}"
    value = figure(metric, row["value"], row["bound"] is not None and not row["passed"])
    return metric.phrase.format(name=metric.words, value=value)


def with_certainty(row: Row) -> str:
    """The measurement, followed by its float32 value or else its worse confidence bound."""
    metric, text = METRICS[row["metric"]], measurement(row)
    if row["source_value"] is not None:
        return f"{text} (float32: {figure(metric, row['source_value'])})"
    word, end = ("least", row["low"]) if metric.higher_is_better else ("most", row["high"])
    if end is None or row["value"] is None:
        return text
    return f"{text} (at {word} {figure(metric, end, row['passed'] is not None)})"


def quality(row: Row) -> str:
    scores = (measured for measured in row["metrics"] if METRICS[measured["metric"]].reads)
    return ", ".join(map(with_certainty, scores))


def pace(row: Row) -> str:
    """The task's own timings, such as tokens a second."""
    timings = (measured for measured in row["metrics"] if not METRICS[measured["metric"]].reads)
    return ", ".join(map(with_certainty, timings))


def leading(measurements: Iterable[Row]) -> Row | None:
    """The first measurement that has a value and whose metric has a verdict."""
    supported = (row for row in measurements if row["value"] is not None)
    return next((row for row in supported if METRICS[row["metric"]].verdict), None)


class _Miss(NamedTuple):
    """A measurement that missed its bound. `judged` is the figure that was compared with it."""

    metric: Metric
    measurement: Measurement
    bound: float
    judged: float

    @property
    def is_near(self) -> bool:
        return self.metric.loss(self.judged) <= _MAX_NEAR_MISS_RATIO * self.metric.loss(self.bound)

    @property
    def passing_option(self) -> str:
        """The line for [accuracy] that sets the strictest bound that this measurement meets."""
        return f"{self.metric.key} = {_rounded_to_worse(self.metric, self.judged):g}"


def _misses(evaluation: Evaluation, on_bounds: bool) -> list[_Miss]:
    misses = []
    for measured in evaluation.metrics:
        if measured.passed is False:
            metric = METRICS[measured.metric]
            worse_end = measured.low if metric.higher_is_better else measured.high
            judged = worse_end if on_bounds and worse_end is not None else measured.value
            misses.append(_Miss(metric, measured, measured.bound or 0, judged or 0))
    return misses


def _limit(metric: Metric, bound: float) -> str:
    return f"{bound * 100:.4g}%" if metric.format.endswith("%") else f"{bound:.4g}"


def refusal(evaluation: Evaluation, where: str = "", on_bounds: bool = False) -> str:
    """Why the candidate fails the gate, or "". For a near miss, add limits that would pass."""
    if evaluation.fault:
        return evaluation.fault
    misses = _misses(evaluation, on_bounds)
    if not misses:
        return ""
    metric, first_miss, bound, judged = misses[0]
    word = "needed" if metric.higher_is_better else "allowed"
    # A rare class is judged on its confidence bound even where other metrics are not.
    shows_bound = on_bounds or metric.loss(judged) <= metric.loss(bound)
    measured = (with_certainty if shows_bound else measurement)(asdict(first_miss))
    text = f"{measured}, {_limit(metric, bound)} {word}{where}"
    if not on_bounds or not all(miss.is_near for miss in misses):
        return text
    options = " and ".join(miss.passing_option for miss in misses)
    return f"{text}; {options} would pass those {evaluation.samples} samples"


def task_advice(refused: Sequence[Evaluation]) -> str:
    """For a model of no known task: the tasks under which a rejected candidate would pass."""
    passed_metrics = [
        {measured.metric for measured in evaluation.metrics if measured.passed}
        for evaluation in refused
    ]
    lines = []
    for task in TASKS.values():
        # f1, mae and mae_rise need labels, which the samples may lack.
        needed = {"relative_error", *task.metrics} - {"f1", "mae", "mae_rise"}
        if task is not UNKNOWN and any(needed <= passed for passed in passed_metrics):
            lines.append(f'task = "{task.name}"')
    line = " or ".join(lines) or 'a line such as task = "regress"'
    return (
        "the task is unknown, so every metric applied, and a faster candidate failed one. "
        f"If it describes the model, {line} applies only that task's metrics"
    )


def comparable(rows: Sequence[Row]) -> list[Row]:
    """One provider's candidates, with their times scaled to the winner's timing of the baseline.

    Each was timed at another moment, when the machine may have been faster or slower.
    """
    winner = next((row for row in rows if row["status"] == "published"), {})
    baseline_ms = winner.get("baseline_p50_ms")

    def scaled(row: Row) -> Row:
        if not baseline_ms or not row["speedup"]:
            return row
        if row["variant"] == "baseline":  # It was timed against itself.
            row = {**row, "speedup": 1.0, "speedup_low": 1.0, "speedup_high": 1.0}
        if row["status"] == "published":
            return row
        return {**row, "p50_ms": baseline_ms / row["speedup"]}

    return list(map(scaled, rows))


def sample_use(winner: Row, tuning: int, judging: int) -> str:
    """How many samples the winner's figures count, and what became of the others."""
    parts = [f"on {winner['samples']} samples"]
    if tuning:
        parts.append(f"{tuning} others tuned the candidates")
    if unused := judging - winner["samples"]:
        parts.append(f"{unused} more were not reached in the time allowed")
    return "; ".join(parts)


def likeness(row: Row) -> str:
    """How close a result is to the source."""
    if headline := leading(row["metrics"]):
        return measurement(headline)
    return "" if row["error"] is None else f"error {row['error']:.1e}"


def speed(row: Row) -> str:
    return times(row["speedup"]) if is_gain(row["speedup_low"]) else "no gain"


def over_library(speed: Row) -> str:
    """Of a LibrarySpeed."""
    rows = "one row" if speed["rows"] == 1 else f"{speed['rows']:,} rows"
    return (
        f"For {rows} the library takes {duration(speed['library_ms'])}. predict() has "
        f"{times(speed['predict_speedup'])} its speed, and run() {times(speed['run_speedup'])}."
    )


def gain(row: Row) -> str:
    if row["speedup"] is None:
        return "the baseline does not run, so there is no speedup to give"
    if not is_gain(row["speedup_low"]):
        return "no gain"
    return f"{times(row['speedup'])} as fast as the baseline"


def verdict(winner: Row) -> str:
    """One sentence on a published result."""
    if winner["evidence"] == "none":
        proof = "but its outputs prove nothing about its answers"
    elif headline := leading(winner["metrics"]):
        metric, samples = METRICS[headline["metric"]], f"{winner['samples']} real samples"
        value = figure(metric, headline["value"])
        proof = metric.verdict.format(
            name=metric.words, value=value, samples=samples, count=headline["samples"]
        )
    else:
        inputs = "real samples" if winner["evidence"] == "real" else "made-up inputs only"
        proof = f"and matches the source on {inputs}"
    took = f"takes {duration(winner['p50_ms'])}, {gain(winner)}"
    return f"On {winner['provider']}, {winner['variant']} {took}, {proof}.{_shortfall(winner)}"


def _shortfall(winner: Row) -> str:
    """A sentence on what the samples prove, if they are too few to prove the limit; else "".

    A lossy winner passes on so few samples only by changing no answer.
    """
    headline = leading(winner["metrics"])
    if not headline or not winner["recipe"].get("is_lossy") or headline["bound"] is None:
        return ""
    metric = METRICS[headline["metric"]]
    word, end = (
        ("least", headline["low"]) if metric.higher_is_better else ("most", headline["high"])
    )
    if not metric.counts_decisions or metric.loss(end) <= metric.loss(headline["bound"]):
        return ""
    needed = metric.samples_to_prove(headline["bound"])
    return (
        f" So few prove at {word} {figure(metric, end, missed=True)}; it takes {needed:,} judging "
        f"samples to prove {_limit(metric, headline['bound'])}."
    )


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
