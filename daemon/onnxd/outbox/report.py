"""report.html: what a version's manifest says, for people."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from markupsafe import Markup

from onnxd.outbox import charts, pages, phrases
from onnxd.outbox.phrases import Row

FILE = "report.html"
_LEVELS = {
    "disabled": "level-disabled",
    "basic": "level-basic",
    "extended": "level-extended",
    "all": "baseline",
}
_ORDER = ("published", "passed", "rejected", "failed", "skipped")
# For each measure of quality, its labels and the smallest span of its axis.
_AXES: dict[str, tuple[charts.Format, float]] = {
    "agreement": (lambda y: f"{y:.1%}" * (y < 1.0001), 0.006),
    "cosine": (lambda y: f"{y:.4f}" * (y < 1.00001), 0.001),
    "error": (lambda y: f"{10**-y:.0e}", 3),
}


def write_report(folder: Path, manifest: dict[str, Any]) -> None:
    providers = [_provider(name, manifest) for name in manifest["preference"][:-1]]
    place = f"outbox/{manifest['model']}/{manifest['version']}"
    page = pages.render(
        "report.html",
        manifest=manifest,
        providers=providers,
        unpublished=[r for r in manifest["results"] if r["provider"] not in manifest["artifacts"]],
        snippet=phrases.snippet(place, providers[0]["name"], manifest["inputs"]),
    )
    (folder / FILE).write_text(page, encoding="utf-8")


def _provider(name: str, manifest: dict[str, Any]) -> dict[str, Any]:
    rows = [row for row in manifest["results"] if row["provider"] == name]
    candidates = sorted(
        (row for row in rows if row["is_opt"]),
        key=lambda row: (_ORDER.index(row["status"]), -(row["speedup"] or 0)),
    )
    winner, by_name = candidates[0], {row["variant"]: row for row in candidates}
    levels = {level: by_name.get(variant) for level, variant in _LEVELS.items()}
    measure, scatter = _scatter(candidates, manifest)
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


def _scatter(candidates: Sequence[Row], manifest: dict[str, Any]) -> tuple[str, Markup | None]:
    timed = {n: r for n, r in enumerate(candidates, 1) if r["speedup"] and r["error"] is not None}
    scored = (
        key for key in ("agreement", "cosine") if any(r[key] is not None for r in timed.values())
    )
    measure = next(scored, "error")
    if not timed:
        return measure, None

    def height(error: float) -> float:
        return -math.log10(max(error, 1e-8))

    dots = []
    for number, row in timed.items():
        spread = row["speedup_low"], row["speedup_high"]
        if measure == "error":
            y, kind = height(row["error"]), row["status"]
        elif row[measure] is not None:
            y, kind = row[measure], row["status"]
        elif row["status"] == "passed":
            y, kind = 1.0, "exact"
        else:  # It was too slow to be judged, so it has no place on this axis.
            continue
        dots.append(charts.Dot(row["speedup"], y, kind, number, spread))
    if measure == "error":
        gates = [height(row["recipe"]["tolerance"]) for row in timed.values()]
    else:
        gates = [manifest["options"]["accuracy"][f"min_{measure}"]]
    title = f"Each candidate's speed against its {measure}"
    unit, min_span = _AXES[measure]
    return measure, charts.scatter(
        title, dots, sorted(set(gates)), manifest["noise"], min_span, unit
    )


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
