"""report.html: what a version's manifest says, for people."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from markupsafe import Markup

from onnxd.catalog.metrics import METRICS, Metric
from onnxd.catalog.recipes import LEVELS
from onnxd.messages import NOISE, Manifest
from onnxd.outbox import charts, pages, phrases
from onnxd.outbox.phrases import Row

FILE = "report.html"
# The candidate that stands for each optimization level, lowest first.
_LEVEL_VARIANTS = {level: LEVELS[level].name for level in reversed(LEVELS)} | {"all": "baseline"}
_STATUS_ORDER = ("published", "passed", "rejected", "failed", "skipped")
_CHARTED_OPERATORS = 5


def write_report(folder: Path, typed: Manifest) -> None:
    manifest, place = asdict(typed), f"outbox/{typed.model}/{typed.version}"
    page = pages.render(
        FILE,
        manifest=manifest,
        providers=[_provider(name, manifest) for name in typed.preference[:-1]],
        unpublished=[row for row in manifest["results"] if row["provider"] not in typed.artifacts],
        snippet=phrases.snippet(place, typed),
    )
    (folder / FILE).write_text(page, encoding="utf-8")


def _provider(name: str, manifest: dict[str, Any]) -> dict[str, Any]:
    """What the template shows of one provider."""
    rows = [row for row in manifest["results"] if row["provider"] == name]
    candidates = sorted(
        phrases.comparable([row for row in rows if row["is_opt"]]),
        key=lambda row: (_STATUS_ORDER.index(row["status"]), -(row["speedup"] or 0)),
    )
    winner, by_name = candidates[0], {row["variant"]: row for row in candidates}
    level_bars, untimed_levels = [], {}
    for level, variant in _LEVEL_VARIANTS.items():
        row = by_name.get(variant)
        if row and row["speedup"]:
            level_bars.append((level, row["speedup"], "passed"))
        else:
            untimed_levels[level] = row
    measure, scatter = _scatter(candidates)
    return {
        "name": name,
        "winner": winner,
        "tried": [row for row in candidates if row["status"] != "skipped"],
        "skipped": [row for row in candidates if row["status"] == "skipped"],
        "shapes": [row for row in rows if row["status"] == "published"],
        "measure": measure,
        "scatter": scatter,
        "levels": _bars("Speed by level", level_bars, phrases.times),
        "untimed_levels": untimed_levels,
        "search": by_name.get("search"),
        "operators": _operators(winner),
        "placement": _placement(winner),
        "loading": _loading(winner),
    }


class _ErrorAxis:
    """The scatter's vertical axis without samples: the error on the probes, smallest on top."""

    name = "error"
    min_span: float = 3

    def height(self, value: float) -> float:
        return -math.log10(max(value, 1e-8))

    def label(self, height: float) -> str:
        return f"{10**-height:.0e}"

    def value_and_style(self, row: Row) -> tuple[float | None, str]:
        return row["error"], row["status"]


class _MetricAxis:
    """The scatter's vertical axis with samples: the leading metric, best on top."""

    def __init__(self, metric: Metric) -> None:
        self._metric, self.name, self.min_span = metric, metric.words, 8 * metric.resolution
        self._sign, self._best = (1, 1.0) if metric.higher_is_better else (-1, 0.0)

    def height(self, value: float) -> float:
        return self._sign * value

    def label(self, height: float) -> str:
        if height >= self._best + 1e-5:  # No value can lie there.
            return ""
        return phrases.figure(self._metric, self._sign * height)

    def value_and_style(self, row: Row) -> tuple[float | None, str]:
        """No value for a candidate that was too slow to be judged."""
        values = {found["metric"]: found["value"] for found in row["metrics"]}
        value = values.get(self._metric.name)
        if value is None and row["status"] == "passed":
            return self._best, "exact"
        return value, row["status"]


def _scatter(candidates: Sequence[Row]) -> tuple[str, Markup | None]:
    """The name of the vertical axis, and the chart. Dots have the numbers of the table's rows."""
    timed = {
        number: row
        for number, row in enumerate(candidates, 1)
        if row["speedup"] and row["error"] is not None
    }
    leading = phrases.leading(found for row in timed.values() for found in row["metrics"])
    axis: _MetricAxis | _ErrorAxis
    if leading:
        axis, bounds = _MetricAxis(METRICS[leading["metric"]]), [leading["bound"]]
    else:
        axis, bounds = _ErrorAxis(), [row["recipe"]["tolerance"] for row in timed.values()]
    dots = []
    for number, row in timed.items():
        value, style = axis.value_and_style(row)
        if value is not None:
            interval = row["speedup_low"], row["speedup_high"]
            dots.append(charts.Dot(row["speedup"], axis.height(value), style, number, interval))
    if not dots:
        return axis.name, None
    gates = sorted({axis.height(bound) for bound in bounds if bound is not None})
    title = f"Each candidate's speed against its {axis.name}"
    return axis.name, charts.scatter(title, dots, gates, NOISE, axis.min_span, axis.label)


def _bars(
    description: str, bars: list[tuple[str, float, str]], unit: charts.Format
) -> Markup | None:
    return charts.bars(description, bars, unit) if bars else None


def _operators(winner: Row) -> Markup | None:
    bars = []
    for style, column in (("before", "baseline_operators"), ("after", "operators")):
        for entry in (winner[column] or ())[:_CHARTED_OPERATORS]:
            bars.append((entry["operator"], entry["ms"], style))
    return _bars("Time by operator", bars, phrases.duration)


def _placement(winner: Row) -> Markup | None:
    nodes = winner["placement"].items()
    bars = [(name.removesuffix("ExecutionProvider"), count, "after") for name, count in nodes]
    return _bars("Nodes by provider", bars, "{:.0f} nodes".format)


def _loading(winner: Row) -> Markup | None:
    bars = []
    for name, prefix, style in (
        ("baseline", "baseline_", "before"),
        ("model.onnx", "", "after"),
        ("model.ort", "ort_", "after"),
    ):
        for label, column in ((f"{name}: load", "load_ms"), ("first run", "first_run_ms")):
            if winner[prefix + column] is not None:
                bars.append((label, winner[prefix + column], style))
    return _bars("Load and first run", bars, phrases.duration)
