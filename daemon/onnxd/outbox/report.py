"""report.html: what a version's manifest says, for people."""

from __future__ import annotations

import math
from collections import Counter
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

    units: dict[str, charts.Format] = {
        "agreement": phrases.percent,
        "cosine": "{:.4f}".format,
        "error": lambda y: f"{10**-y:.0e}",
    }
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
        dots.append(charts.Dot(row["speedup"], y, kind, str(number), spread))
    if measure == "error":
        gates = [height(row["recipe"]["tolerance"]) for row in timed.values()]
    else:
        gates = [manifest["options"]["accuracy"][f"min_{measure}"]]
    title = f"Each candidate's speed against its {measure}"
    dots.reverse()  # The winner is drawn last, over the others.
    return measure, charts.scatter(
        title, dots, sorted(set(gates)), manifest["noise"], units[measure]
    )


def _levels(levels: dict[str, Row | None]) -> Markup | None:
    timed = {level: row["speedup"] for level, row in levels.items() if row and row["speedup"]}
    series = {"after": list(timed.values())}
    return charts.bars("Speed by level", list(timed), series, phrases.times) if timed else None


def _in_ms(value: float) -> str:
    return f"{phrases.ms(value)} ms"


def _operators(winner: Row) -> Markup | None:
    spent = {"before": Counter[str](), "after": Counter[str]()}
    for side, key in (("before", "baseline_operators"), ("after", "operators")):
        for entry in winner[key] or ():
            spent[side][entry["operator"]] += entry["ms"]
    names = [name for name, _ in (spent["before"] | spent["after"]).most_common(8)]
    series = {side: [own.get(name) for name in names] for side, own in spent.items()}
    return charts.bars("Time by operator", names, series, _in_ms) if names else None


def _placement(winner: Row) -> Markup | None:
    nodes = winner["placement"]
    names = [name.removesuffix("ExecutionProvider") for name in nodes]
    series = {"after": list(nodes.values())}
    return charts.bars("Nodes by provider", names, series, "{:.0f} nodes".format) if nodes else None


def _loading(winner: Row) -> Markup:
    starts = {"baseline": "baseline_", "model.onnx": "", "model.ort": "ort_"}
    known = {name: key for name, key in starts.items() if winner[f"{key}load_ms"] is not None}
    series = {
        kind: [winner[key + column] for key in known.values()]
        for kind, column in (("after", "load_ms"), ("before", "first_run_ms"))
    }
    return charts.bars("Load and first run", list(known), series, _in_ms)
