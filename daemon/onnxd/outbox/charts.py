"""Charts as inline SVG, drawn by pygal. The pages' style sheet colours them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from xml.etree import ElementTree

import pygal
from markupsafe import Markup
from pygal.etree import etree

from onnxd.outbox.phrases import printable

Format = Callable[[float], str]
# Narrow, so that the text is still legible when a phone scales it down.
_WIDTH = 440
_STYLE = pygal.style.Style(
    label_font_size=13, major_label_font_size=13, title_font_size=13, value_label_font_size=11
)
_COMMON = {"js": [], "css": [], "style": _STYLE, "width": _WIDTH, "show_legend": False, "margin": 6}
etree.to_etree()  # Or its elements would be lxml's, wherever that happens to be installed.


@dataclass(frozen=True)
class Dot:
    """`kind` is a class in the style sheet."""

    x: float
    y: float
    kind: str
    label: str = ""
    spread: tuple[float, float] | None = None


def _inline(chart: Any, description: str, kinds: Sequence[str]) -> Markup:
    root = chart.render_tree()
    unwanted = ("defs", "desc", "title", ElementTree.Comment)
    for parent in list(root.iter()):
        parent[:] = [
            c
            for c in parent
            if c.tag not in unwanted and "tooltip-overlay" not in c.get("class", "")
        ]
        if (classes := parent.get("class", "")).startswith("series serie-"):
            parent.set("class", f"series {kinds[int(classes.split()[1].removeprefix('serie-'))]}")
    root.attrib = {"viewBox": root.get("viewBox"), "role": "img", "aria-label": description}
    return Markup(ElementTree.tostring(root, encoding="unicode"))


def bars(
    description: str,
    labels: Sequence[str],
    series: Mapping[str, Sequence[float | None]],
    unit: Format,
) -> Markup:
    """A row for each label, with a bar for each of the `series`, whose keys are classes."""
    most = max((value or 0 for values in series.values() for value in values), default=0)
    chart = pygal.HorizontalBar(
        **_COMMON,
        height=14 + len(labels) * (10 + 17 * len(series)),
        range=(0, most * 1.35 or 1),  # Room for the figure behind the longest bar.
        show_x_labels=False,
        print_values=True,
        print_values_position="top",
        value_formatter=unit,
        truncate_label=22,
    )
    # It draws from the bottom up.
    chart.x_labels = [printable(label) for label in reversed(labels)]
    for kind in reversed(list(series)):
        chart.add(kind, list(reversed(series[kind])))
    return _inline(chart, description, list(reversed(list(series))))


def _padded(values: Sequence[float], least: float) -> tuple[float, float]:
    margin = max(max(values) - min(values), least) * 0.1
    return min(values) - margin, max(values) + margin


def scatter(
    description: str, dots: Sequence[Dot], gates: Sequence[float], noise: float, unit: Format
) -> Markup:
    """Speed across, with the band that is noise; quality upward, with a line for each gate."""
    speeds = [x for dot in dots for x in dot.spread or (dot.x,)]
    left, right = _padded([*speeds, 1 / noise, noise], 0.2)
    heights = [*gates, *(dot.y for dot in dots)]
    low, high = _padded(heights, 1e-4)
    chart = pygal.XY(
        **_COMMON,
        height=280,
        margin_right=22,
        xrange=(left, right),
        range=(low, high),
        max_scale=5,
        dots_size=5,
        print_labels=True,
        x_value_formatter=lambda x: f"{x:.3g}×",
        x_title="speed over the baseline",
    )
    steps = (min(heights) + (max(heights) - min(heights)) * step / 4 for step in range(5))
    chart.y_labels = [
        {"label": text, "value": y} for text, y in {unit(y): y for y in steps}.items()
    ]
    band = [(1 / noise, low), (1 / noise, high), (noise, high), (noise, low)]
    lines = [("noise", band), *(("gate", [(left, y), (right, y)]) for y in gates)]
    lines += [("spread", [(x, dot.y) for x in dot.spread]) for dot in dots if dot.spread]
    for kind, points in lines:
        chart.add(kind, points, show_dots=False)
    for dot in dots:
        chart.add(dot.kind, [{"value": (dot.x, dot.y), "label": dot.label}], stroke=False)
    return _inline(chart, description, [*(kind for kind, _ in lines), *(dot.kind for dot in dots)])


def trend(description: str, dots: Sequence[Dot], unit: Format, from_zero: bool) -> Markup:
    """A figure over the versions."""
    heights, versions = [dot.y for dot in dots], [dot.x for dot in dots]
    marks = [0 if from_zero else min(heights), max(heights)]
    chart = pygal.XY(
        **_COMMON,
        height=130,
        xrange=_padded(versions, 1),
        range=_padded(marks, 0.01 * (not from_zero)),
        dots_size=4,
    )
    chart.x_labels = [{"label": f"v{x:g}", "value": x} for x in versions[:: 1 + len(dots) // 9]]
    chart.y_labels = [
        {"label": text, "value": y} for text, y in {unit(y): y for y in marks}.items()
    ]
    chart.add("spread", list(zip(versions, heights, strict=True)), show_dots=False)
    for dot in dots:
        chart.add(dot.kind, [(dot.x, dot.y)], stroke=False)
    return _inline(chart, description, ["spread", *(dot.kind for dot in dots)])
