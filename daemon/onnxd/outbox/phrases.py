"""Figures and verdicts in words, alike on the terminal and in the pages."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from onnxd.catalog.metrics import METRICS, Metric
from onnxd.messages import Evaluation, Port, is_gain

Row = Mapping[str, Any]


def printable(text: object, keep: str = "") -> str:
    """Names and messages come from drops, and must not steer a terminal or turn a line round."""
    return "".join(c if c.isprintable() or c in keep else " " for c in str(text))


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


def figure(metric: Metric, value: float, missed: bool = False) -> str:
    """One that has `missed` its bound must not be rounded up to it."""
    if missed and metric.higher_is_better:
        value = math.floor(value / metric.resolution + 1e-9) * metric.resolution
    return format(value, metric.format)


def measurement(found: Row) -> str:
    metric = METRICS[found["metric"]]
    value = figure(metric, found["value"], found["bound"] is not None and not found["passed"])
    return metric.phrase.format(name=metric.words, value=value)


def with_certainty(found: Row) -> str:
    """With the source's own figure, or else with the worse end of its interval."""
    metric, text = METRICS[found["metric"]], measurement(found)
    word, end = ("least", found["low"]) if metric.higher_is_better else ("most", found["high"])
    if found["source_value"] is not None:
        return f"{text} (float32: {figure(metric, found['source_value'])})"
    return text if end is None else f"{text} (at {word} {figure(metric, end)})"


def leading(measurements: Iterable[Row]) -> Row | None:
    """The measurement that says the most about a result."""
    return next((found for found in measurements if METRICS[found["metric"]].verdict), None)


def refusal(evaluation: Evaluation) -> str:
    """Why it misses the gate; nothing if it does not."""
    for found in evaluation.metrics if not evaluation.fault else ():
        if found.bound is not None and not found.passed:
            metric = METRICS[found.metric]
            percentage = metric.format.endswith("%")
            bound = f"{found.bound * 100:g}%" if percentage else f"{found.bound:.4g}"
            word = "needed" if metric.higher_is_better else "allowed"
            return f"{measurement(asdict(found))}, {bound} {word}"
    return evaluation.fault or ""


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
        proof = metric.verdict.format(name=metric.words, value=value, samples=samples)
    else:
        inputs = "real samples" if winner["evidence"] == "real" else "made-up inputs only"
        proof = f"and matches the source on {inputs}"
    pace = f"takes {duration(winner['p50_ms'])}, {gain(winner)}"
    return f"On {winner['provider']}, {winner['variant']} {pace}, {proof}."


def snippet(folder: str, provider: str, inputs: Sequence[Port]) -> str:
    """Python that loads an artifact."""

    def quoted(text: str) -> str:
        return json.dumps(text, ensure_ascii=not text.isprintable())

    lines = [
        "import sys",
        f"sys.path.insert(0, {quoted(folder)})",
        "import run",
        f"model = run.load({quoted(provider)})",
        "outputs = model.run({",
        *(f"    {quoted(port.name)}: ...,  # {printable(kind(asdict(port)))}" for port in inputs),
        "})",
    ]
    return "\n".join(lines)


def kind(port: Row) -> str:
    shape = "…" if port["shape"] is None else ", ".join(map(str, port["shape"]))
    return f"{port['type']} [{shape}]"
