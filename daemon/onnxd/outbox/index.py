"""outbox/index.html: the models, their trends, and the failures."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from markupsafe import Markup

from onnxd.files import replace_text
from onnxd.outbox import charts, pages, phrases
from onnxd.outbox.phrases import Row

FILE = "index.html"
MAX_TRENDS = 50


def write_index(outbox: Path, overview: dict[str, Any]) -> None:
    trends = {model: list(_charts(rows)) for model, rows in overview["histories"].items()}
    replace_text(outbox / FILE, pages.render(FILE, **overview, trends=trends))


def _charts(history: Sequence[Row]) -> Iterator[tuple[str, Markup]]:
    ordered = sorted(history, key=lambda row: (row["provider"], row["version"]))
    for provider, group in itertools.groupby(ordered, key=lambda row: row["provider"]):
        rows = list(group)
        for column, title in (("p50_ms", "latency"), ("accuracy", "accuracy")):
            dots = tuple(
                charts.Dot(row["version"], row[column], _kind(row))
                for row in rows
                if row[column] is not None
            )
            if len(dots) > 1:
                yield f"{provider}: {title}", _trend(title, dots)


def _kind(row: Row) -> str:
    """The status whose colour a version's dot gets."""
    if row["regression"]:
        return "rejected"
    return "published" if row["is_latest"] else "passed"


# The page is written after every job, which changes only one model's charts.
@functools.lru_cache(maxsize=4 * MAX_TRENDS)
def _trend(title: str, dots: tuple[charts.Dot, ...]) -> Markup:
    latency = title == "latency"
    unit = phrases.duration if latency else phrases.percent
    return charts.trend(f"The {title} of each version", dots, unit, from_zero=latency)
