"""report.html: what a version's manifest says, for people."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from markupsafe import Markup

from onnxd.catalog.metrics import METRICS
from onnxd.messages import NOISE, Manifest
from onnxd.outbox import charts, pages, phrases
from onnxd.outbox.phrases import Row

FILE = "report.html"
_LEVELS = {own: f"level-{own}" for own in ("disabled", "basic", "extended")} | {"all": "baseline"}
_ORDER = ("published", "passed", "rejected", "failed", "skipped")


def write_report(folder: Path, typed: Manifest) -> None:
    manifest, place = asdict(typed), f"outbox/{typed.model}/{typed.version}"
    page = pages.render(
        FILE,
        manifest=manifest,
        providers=[_provider(name, manifest) for name in typed.preference[:-1]],
        unpublished=[r for r in manifest["results"] if r["provider"] not in typed.artifacts],
        snippet=phrases.snippet(place, typed),
    )
    (folder / FILE).write_text(page, encoding="utf-8")


def _provider(name: str, manifest: dict[str, Any]) -> dict[str, Any]:
    rows = [row for row in manifest["results"] if row["provider"] == name]
    candidates = sorted(
        phrases.comparable([row for row in rows if row["is_opt"]]),
        key=lambda row: (_ORDER.index(row["status"]), -(row["speedup"] or 0)),
    )
    winner, by_name = candidates[0], {row["variant"]: row for row in candidates}
    levels = {level: by_name.get(variant) for level, variant in _LEVELS.items()}
    measure, scatter = _scatter(candidates)
    return {
        "name": name,
        "winner": winner,
        "candidates": candidates,
        "shapes": [row for row in rows if row["status"] == "published"],
        "measure": measure,
        "scatter": scatter,
        "levels": _levels(levels),
        "untimed_levels": {k: row for k, row in levels.items() if not (row and row["speedup"])},
        "search": by_name.get("search"),
        "operators": _operators(winner),
        "placement": _placement(winner),
        "loading": _loading(winner),
    }


def _scatter(candidates: Sequence[Row]) -> tuple[str, Markup | None]:
    """Upward is the leading metric, or without samples the error on the probes."""
    timed = {n: r for n, r in enumerate(candidates, 1) if r["speedup"] and r["error"] is not None}
    lead = phrases.leading(found for row in timed.values() for found in row["metrics"])
    metric = METRICS[lead["metric"]] if lead else None
    sign = -1 if metric and not metric.higher_is_better else 1

    def height(value: float) -> float:
        return sign * value if metric else -math.log10(max(value, 1e-8))

    def label(y: float) -> str:
        if not metric:
            return f"{10**-y:.0e}"
        return phrases.figure(metric, sign * y) * (y < metric.higher_is_better + 1e-5)

    dots = []
    for number, row in timed.items():
        values = {found["metric"]: found["value"] for found in row["metrics"]}
        value, kind = values.get(metric.name) if metric else row["error"], row["status"]
        if metric and value is None and kind == "passed":
            value, kind = float(metric.higher_is_better), "exact"
        if value is not None:  # Else it was too slow to be judged, and has no place on this axis.
            spread = row["speedup_low"], row["speedup_high"]
            dots.append(charts.Dot(row["speedup"], height(value), kind, number, spread))
    bounds = [lead["bound"]] if lead else [row["recipe"]["tolerance"] for row in timed.values()]
    gates = sorted({height(bound) for bound in bounds if bound is not None})
    name, min_span = (metric.words, 8 * metric.resolution) if metric else ("error", 3)
    title = f"Each candidate's speed against its {name}"
    return name, charts.scatter(title, dots, gates, NOISE, min_span, label) if dots else None


def _bars(
    description: str, rows: list[tuple[str, float, str]], unit: charts.Format
) -> Markup | None:
    return charts.bars(description, rows, unit) if rows else None


def _levels(levels: dict[str, Row | None]) -> Markup | None:
    rows = [
        (name, row["speedup"], "passed") for name, row in levels.items() if row and row["speedup"]
    ]
    return _bars("Speed by level", rows, phrases.times)


def _operators(winner: Row) -> Markup | None:
    rows = [
        (entry["operator"], entry["ms"], kind)
        for kind, key in (("before", "baseline_operators"), ("after", "operators"))
        for entry in (winner[key] or ())[:5]
    ]
    return _bars("Time by operator", rows, phrases.duration)


def _placement(winner: Row) -> Markup | None:
    nodes = winner["placement"].items()
    rows = [(name.removesuffix("ExecutionProvider"), count, "after") for name, count in nodes]
    return _bars("Nodes by provider", rows, "{:.0f} nodes".format)


def _loading(winner: Row) -> Markup | None:
    starts = {"baseline": "baseline_", "model.onnx": "", "model.ort": "ort_"}
    rows = [
        (label, winner[key + column], "before" if name == "baseline" else "after")
        for name, key in starts.items()
        for label, column in ((f"{name}: load", "load_ms"), ("first run", "first_run_ms"))
        if winner[key + column] is not None
    ]
    return _bars("Load and first run", rows, phrases.duration)
