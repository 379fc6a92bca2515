"""Boxes around objects, in any order and any number."""

import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from onnxd.messages import Port
from onnxd.runtime.detect import detections
from onnxd.runtime.settings import DetectSettings
from onnxd.worker.reference.tolerance import Rules
from onnxd.worker.samples.batches import Batch
from onnxd.worker.tasks.answers import Answer, require_finite
from onnxd.worker.tasks.base import BaseTask, Clues
from onnxd.worker.values import Array, Values

# Users set thresholds of their own. A box this close to one may fall on either side of it.
_THRESHOLDS, _SLACK = (0.25, 0.5, 0.75), 0.05


def _named(clues: Clues, *patterns: str) -> list[Port]:
    found = ([port for port in clues.outputs if re.search(own, port.name)] for own in patterns)
    return [ports[0] for ports in found if ports]


def _layout(clues: Clues) -> tuple[str, list[Port]]:
    ports, classes = _named(clues, "^logits$", "^pred_boxes$"), len(clues.names())
    if [len(clues.shape(port)) for port in ports] == [3, 3]:
        # With no class for "nothing", each class has a sigmoid of its own.
        return "detr-sigmoid" if clues.shape(ports[0])[-1] == classes else "detr", ports
    ports = _named(clues, "(?i)box", "(?i)score|conf", "(?i)label|class")
    shapes = [clues.shape(port) for port in ports]
    are_numbers = all(port.type.startswith(("float", "int")) for port in ports)
    if len(ports) > 1 and are_numbers and all(own and shapes[0] == (*own, 4) for own in shapes[1:]):
        return "rows", ports
    if not (port := clues.first(2, 3)):
        return "", []
    shape = clues.shape(port)
    if shape[-1] in (5, 6):
        return "rows", [port]
    # A column for each box: its middle, its size, and a score for each class.
    is_short = isinstance(shape[1], int) and (isinstance(shape[-1], str) or shape[1] < shape[-1])
    is_yolo = len(shape) == 3 and (shape[1] == 4 + classes if classes else is_short)
    return ("yolo", [port]) if is_yolo and "detect" in (clues.stated, clues.wanted) else ("", [])


def _holds_corners(rows: Array) -> bool:
    scores, classes = rows[:, 4], rows[:, 5]
    ordered = (rows[:, 2:4] >= rows[:, :2]).all()
    return bool(ordered and ((scores >= 0) & (scores <= 1)).all() and not (classes % 1).any())


class Task(BaseTask):
    needs = "boxes and scores as DETR, torchvision or Ultralytics gives them, or rows of 5 or 6"

    def outputs(self, clues: Clues) -> list[Port]:
        return _layout(clues)[1]

    def recognize(self, clues: Clues) -> str | None:
        layout, ports = _layout(clues)
        if clues.stated:
            return "its metadata or architecture says so" if clues.stated == "detect" else None
        if layout != "rows":
            return "its outputs are DETR's logits and boxes"
        how = self.settings(clues)
        seen = (
            detections(row, how, -np.inf) for own in clues.examples for row in _images(own, how)
        )
        named = re.search("(?i)det|box", ports[0].name)
        fits = named and clues.examples and all(map(_holds_corners, seen))
        return "its outputs are boxes with scores" if fits else None

    def settings(self, clues: Clues) -> DetectSettings:
        layout, ports = _layout(clues)
        scores = replace(self.score_settings(clues), unbatched=len(clues.shape(ports[0])) == 2)
        threshold = 0.25 if clues.stated == "detect" and len(ports) == 1 else 0.5
        return DetectSettings(**vars(scores), layout=layout, threshold=threshold)  # type: ignore[arg-type]

    def obstacle(self, clues: Clues) -> str | None:
        layout, ports = _layout(clues)
        boxes = [own[ports[0].name][..., :4] for own in clues.examples] if layout == "rows" else []
        # Boxes from 0 to 1 may have either axis first, so nothing places them in an image.
        is_relative = 0 < max((own.max(initial=0) for own in boxes), default=0) < 2
        return "its boxes are not in pixels" if is_relative else None

    def answers(
        self, rules: Rules, batch: Batch, source: Values, candidate: Values
    ) -> Iterator[Answer]:
        how, least = rules.read_settings(DetectSettings), min(_THRESHOLDS) - _SLACK
        others = {name: value for name, value in source.items() if name not in how.outputs}
        yield from super().answers(rules, batch, others, candidate)
        for name in how.outputs:
            require_finite(name, source[name], candidate[name])
        for pair in zip(_images(source, how), _images(candidate, how), strict=True):
            a, b = (detections(own, how, least) for own in pair)
            for threshold in _THRESHOLDS:
                yield Answer(f"past {threshold}", "detections", *_both(a, b, threshold))
            if len(a) and len(b):  # The best box is the source's, or one that was nearly its best.
                near, best = _counted(a, a[0, 4], np.inf), _counted(b[:1], 0, 0)
                yield Answer("the best box", "detections", near, best)


def _images(outputs: Values, how: DetectSettings) -> list[Values]:
    if how.unbatched:
        return [outputs]
    count = len(outputs[how.outputs[0]])
    return [{name: outputs[name][row] for name in how.outputs} for row in range(count)]


def _counted(rows: Array, threshold: float, sure: float) -> Array:
    """Those that may be matched, each marked by whether it must be."""
    rows = rows[rows[:, 4] > threshold - _SLACK]
    return np.column_stack([rows[:, :4], rows[:, 4] >= sure, rows[:, 5]])


def _both(a: Array, b: Array, threshold: float) -> tuple[Array, Array]:
    return _counted(a, threshold, threshold + _SLACK), _counted(b, threshold, threshold + _SLACK)
