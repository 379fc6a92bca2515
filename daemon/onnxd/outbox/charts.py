"""Charts as inline SVG, drawn by pygal. The pages' style sheet colours them."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from xml.etree import ElementTree

import pygal
from markupsafe import Markup
from pygal.etree import etree

from onnxd.outbox.phrases import printable

Format = Callable[[float], str]
# Narrow, so that the text is still legible when a phone scales it down.
_WIDTH_PIXELS = 440
_STYLE = pygal.style.Style(
    label_font_size=13, major_label_font_size=13, title_font_size=13, value_label_font_size=11
)
_CHART_OPTIONS = {
    "js": [],
    "css": [],
    "style": _STYLE,
    "width": _WIDTH_PIXELS,
    "show_legend": False,
    "margin": 6,
}
etree.to_etree()  # Otherwise pygal builds lxml elements wherever lxml is installed.


@dataclass(frozen=True)
class Dot:
    """`kind` is a class in the style sheet."""

    x: float
    y: float
    kind: str
    number: int = 0
    spread: tuple[float, float] | None = None


def _inline(chart: Any, description: str, kinds: Sequence[str]) -> Markup:
    root = chart.render_tree()
    unwanted = ("defs", "desc", "title", ElementTree.Comment)
    for parent in list(root.iter()):
        parent[:] = [
            child
            for child in parent
            if child.tag not in unwanted and "tooltip-overlay" not in child.get("class", "")
        ]
        if (classes := parent.get("class", "")).startswith("series serie-"):
            index = int(classes.split()[1].removeprefix("serie-"))
            parent.set("class", f"series {kinds[index]}")
    root.attrib = {"viewBox": root.get("viewBox"), "role": "img", "aria-label": description}
    return Markup(ElementTree.tostring(root, encoding="unicode"))


def bars(description: str, rows: Sequence[tuple[str, float, str]], unit: Format) -> Markup:
    """Each row is a label, a length and a class."""
    chart = pygal.HorizontalStackedBar(
        **_CHART_OPTIONS,
        height=14 + 25 * len(rows),
        # With room for the figure behind the longest bar.
        range=(0, max(length for _, length, _ in rows) * 1.4 or 1),
        show_x_labels=False,
        print_values=True,
        print_values_position="top",
        # A row has a bar of no length in each series but its own.
        value_formatter=lambda length: unit(length) if length else "",
        truncate_label=24,
    )
    upward, kinds = rows[::-1], sorted({kind for _, _, kind in rows})
    chart.x_labels = [printable(label) for label, _, _ in upward]
    for kind in kinds:
        chart.add(kind, [length if row_kind == kind else None for _, length, row_kind in upward])
    return _inline(chart, description, kinds)


def _ticks(low: float, high: float, unit: Format) -> list[dict[str, Any]]:
    """At most six, at round values."""
    power = 10 ** math.floor(math.log10((high - low) / 6))
    step = next(power * n for n in (1, 2, 5, 10) if (high - low) / (power * n) < 6)
    values = (step * n for n in range(math.ceil(low / step), math.floor(high / step) + 1))
    return [{"label": unit(value), "value": value} for value in values]


def _labelled(dots: Sequence[Dot], width: float, height: float) -> Iterator[tuple[Dot, str]]:
    """Yield each dot with its label. Dots that lie close together share the middle dot's label."""
    clusters: list[list[Dot]] = []
    for dot in dots:
        for cluster in clusters:
            first = cluster[0]
            if abs(first.x - dot.x) < width / 11 and abs(first.y - dot.y) < height / 16:
                cluster.append(dot)
                break
        else:
            clusters.append([dot])
    for cluster in clusters:
        numbers = sorted(dot.number for dot in cluster)
        is_range = len(numbers) > 2 and numbers[-1] - numbers[0] == len(numbers) - 1
        label = f"{numbers[0]}–{numbers[-1]}" if is_range else ",".join(map(str, numbers))
        middle = sorted(cluster, key=lambda dot: dot.x)[len(cluster) // 2]
        for dot in cluster:
            yield dot, label if dot is middle else ""


def _padded(values: Sequence[float], min_span: float) -> tuple[float, float]:
    span = max(values) - min(values)
    margin = max(span * 0.12, (min_span - span) / 2)
    return min(values) - margin, max(values) + margin


def scatter(
    description: str,
    dots: Sequence[Dot],
    gates: Sequence[float],
    noise: float,
    min_span: float,
    unit: Format,
) -> Markup:
    """Plot quality against speed, with a band for timing noise and a line for each gate.

    `min_span` is the smallest span of quality to show.
    """
    speeds = [x for dot in dots for x in dot.spread or (dot.x,)]
    left, right = _padded([*speeds, 1 / noise, noise], 0.2)
    heights = [*gates, *(dot.y for dot in dots)]
    low, high = _padded(heights, min_span)
    chart = pygal.XY(
        **_CHART_OPTIONS,
        height=280,
        margin_right=22,
        xrange=(left, right),
        range=(low, high),
        dots_size=5,
        print_labels=True,
        x_title="speed over the baseline",
    )
    chart.x_labels, chart.y_labels = _ticks(left, right, "{:.3g}×".format), _ticks(low, high, unit)
    band = [(1 / noise, low), (1 / noise, high), (noise, high), (noise, low)]
    lines = [("noise", band), *(("gate", [(left, y), (right, y)]) for y in gates)]
    lines += [("spread", [(x, dot.y) for x in dot.spread]) for dot in dots if dot.spread]
    for kind, points in lines:
        chart.add(kind, points, show_dots=False)
    # The first dot is drawn last, over the others.
    marks = list(_labelled(dots, right - left, high - low))[::-1]
    for dot, label in marks:
        chart.add(dot.kind, [{"value": (dot.x, dot.y), "label": label}], stroke=False)
    kinds = [kind for kind, _ in lines] + [dot.kind for dot, _ in marks]
    return _inline(chart, description, kinds)


def trend(description: str, dots: Sequence[Dot], unit: Format, from_zero: bool) -> Markup:
    """A figure over the versions."""
    heights, versions = [dot.y for dot in dots], [dot.x for dot in dots]
    marks = [0 if from_zero else min(heights), max(heights)]
    chart = pygal.XY(
        **_CHART_OPTIONS,
        height=130,
        xrange=_padded(versions, 0),
        range=_padded(marks, 1e-6 if from_zero else 0.01),
        dots_size=4,
    )
    chart.x_labels = [{"label": f"v{x:g}", "value": x} for x in versions[:: 1 + len(dots) // 9]]
    heights_by_label = {unit(y): y for y in marks}  # Marks that print alike get one label.
    chart.y_labels = [{"label": label, "value": y} for label, y in heights_by_label.items()]
    chart.add("spread", list(zip(versions, heights, strict=True)), show_dots=False)
    for dot in dots:
        chart.add(dot.kind, [(dot.x, dot.y)], stroke=False)
    return _inline(chart, description, ["spread", *(dot.kind for dot in dots)])
