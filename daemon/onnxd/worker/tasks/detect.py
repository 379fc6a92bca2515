"""Boxes around objects, in any order and any number."""

import contextlib
import inspect
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from onnxd.messages import Port, Preprocess, StageError
from onnxd.runtime.detect import detections
from onnxd.runtime.settings import DetectSettings
from onnxd.worker.reference.tolerance import Rules
from onnxd.worker.samples import images
from onnxd.worker.samples.batches import Batch
from onnxd.worker.tasks.answers import Answer, require_finite
from onnxd.worker.tasks.base import BaseTask, Clues
from onnxd.worker.values import Array, Values

# Users set thresholds of their own. A box this close to one may fall on either side of it.
_THRESHOLDS, _SCORE_SLACK = (0.25, 0.5, 0.75), 0.05
# Of the boxes at any score, this share may differ from a library's. Ties decide which class a weak
# box gets, and which boxes are suppressed or make the top hundred.
_MAX_UNMATCHED_SHARE = 0.1
# The columns of a detection that follow its four coordinates.
_SCORE, _CLASS = 4, 5
# Most of a YOLO's boxes are empty. YOLOv5 says so by its objectness, and still guesses their class.
_MIN_GUESS = 0.01


def _named(clues: Clues, *patterns: str) -> list[Port]:
    """For each pattern that another output's name matches, the first such output."""
    ports: list[Port] = []
    for pattern in patterns:
        ports += [p for p in clues.outputs if re.search(pattern, p.name) and p not in ports][:1]
    return ports


def _class_output(clues: Clues, read: list[Port]) -> list[Port]:
    """The other output that is named as classes, or else that has an integer for each box."""
    others, shape = [port for port in clues.outputs if port not in read], clues.shape(read[0])[:-1]
    named = [port for port in others if re.search("(?i)label|class|cls|categ", port.name)]
    whole = [port for port in others if port.type.startswith("int") and clues.shape(port) == shape]
    unnamed = [port for port in whole if not re.search("(?i)ind|idx|keep|batch", port.name)]
    return (named or unnamed)[:1]


def _are_boxes_and_columns(clues: Clues, ports: list[Port], width: int = 4) -> bool:
    """Whether the first output has `width` numbers for each number of the others."""
    if not all(port.type.startswith(("float", "int")) for port in ports):
        return False
    boxes, *columns = (clues.shape(port) for port in ports)
    return all(shape and boxes == (*shape, width) for shape in columns)


def _layout(clues: Clues) -> tuple[Any, list[Port]]:
    """One of `DetectSettings.layout`, with the outputs that it reads. Else both are empty."""
    ports, classes = _named(clues, "^logits$", "^pred_boxes$"), len(clues.names())
    if [len(clues.shape(port)) for port in ports] == [3, 3]:
        # With no class for "nothing", each class has a sigmoid of its own.
        return "detr-sigmoid" if clues.shape(ports[0])[-1] == classes else "detr", ports
    ports = _named(clues, "(?i)box", "(?i)score|conf")
    if len(ports) == 2:
        ports += _class_output(clues, ports)
        if _are_boxes_and_columns(clues, ports):
            return "rows", ports
    if not (port := clues.first(2, 3)):
        return "", []
    shape, is_detector = clues.shape(port), "detect" in (clues.stated, clues.wanted)
    if is_detector and len(shape) == 3 and _is_yolov5(clues, port):
        return "yolov5", [port]
    if shape[-1] == 6:
        return "rows", [port]
    if shape[-1] == 5:
        ports = [port, *_class_output(clues, [port])]
        return ("rows", ports) if _are_boxes_and_columns(clues, ports, width=5) else ("", [])
    # A column for each box: its middle, its size, and a score for each class.
    is_short = isinstance(shape[1], int) and (isinstance(shape[-1], str) or shape[1] < shape[-1])
    is_yolo = len(shape) == 3 and (shape[1] == 4 + classes if classes else is_short)
    if not (is_yolo and is_detector):
        return "", []
    if not classes and shape[1] > 5 and clues.examples:
        rows = np.concatenate([np.hstack(example[port.name]).T for example in clues.examples])
        if _usual_guess(rows) > max(_MIN_GUESS, 10 * np.median(rows[:, _SCORE])):
            return "", []  # YOLOv5's rows, transposed.
    return "yolo", [port]


def _usual_guess(rows: Array) -> float:
    """The best class's score in most boxes, if an objectness comes before the classes."""
    return float(np.median(rows[:, _CLASS:].max(1)))


def _is_yolov5(clues: Clues, port: Port) -> bool:
    """A row for each box: its middle, its size, its objectness, and a score for each class.

    With one class that is six numbers, as in a row of corners, a score and a class.
    """
    (_, count, width), classes = clues.shape(port), len(clues.names())
    if not clues.examples or width < 6 or count <= width or classes not in (0, width - 5):
        return False
    rows = np.concatenate([example[port.name].reshape(-1, width) for example in clues.examples])
    scores = rows[:, _SCORE:]
    # Whole numbers in the fifth column are classes, before their scores.
    if not ((scores >= 0) & (scores <= 1)).all() or not (rows[:, _SCORE] % 1).any():
        return False
    if not classes and _usual_guess(rows) < _MIN_GUESS and (rows[:, _CLASS] % 1).any():
        return False  # YOLOv8's columns, transposed.
    is_saturated = (rows[:, _CLASS] == 1).all() and not _holds_corners(rows)
    return bool(width > 6 or (rows[:, _CLASS] % 1).any() or is_saturated)


def _holds_corners(rows: Array) -> bool:
    scores, classes = rows[:, _SCORE], rows[:, _CLASS]
    ordered = (rows[:, 2:4] >= rows[:, :2]).all()
    return bool(ordered and ((scores >= 0) & (scores <= 1)).all() and not (classes % 1).any())


def _with_post_processing(settings: DetectSettings, queries: int) -> DetectSettings:
    """The preprocessor of a DETR with sigmoids keeps the best pairs of a box and a class."""
    post_process = None
    if images.uses_processor(Preprocess()):
        with contextlib.suppress(StageError, AttributeError):
            post_process = images.image_processor().post_process_object_detection
    parameters = inspect.signature(post_process).parameters if post_process else {}
    if "top_k" in parameters:
        max_boxes = parameters["top_k"].default or queries
    elif "use_focal_loss" in parameters:
        max_boxes = queries
    else:
        return settings
    return replace(settings, layout="detr-sigmoid", max_boxes=max_boxes)


def _seen(clues: Clues, settings: DetectSettings, threshold: float) -> Iterator[Array]:
    """The detections in each image of the examples."""
    for example in clues.examples:
        for outputs in _by_image(example, settings):
            yield detections(outputs, settings, threshold)


def _detr_obstacle(clues: Clues, settings: DetectSettings) -> str | None:
    """For a graph that has only the names of DETR's outputs."""
    logits, boxes = (
        np.concatenate([example[name] for example in clues.examples]) for name in settings.outputs
    )
    if boxes.max() > 2:
        return "its boxes do not run from 0 to 1, as a DETR's do"
    mostly_nothing = (logits.argmax(-1) == logits.shape[-1] - 1).mean() > 0.5
    if settings.layout == "detr" and not clues.names() and not mostly_nothing:
        return "it has no class names to say whether its last class means no object"
    return None


class Task(BaseTask):
    needs = "boxes and scores as DETR, torchvision or YOLO gives them, or rows of 5 or 6"

    def outputs(self, clues: Clues) -> list[Port]:
        return _layout(clues)[1]

    def recognize(self, clues: Clues) -> str | None:
        layout, ports = _layout(clues)
        if clues.stated:
            return "its metadata or architecture says so" if clues.stated == "detect" else None
        if layout != "rows":
            return "its outputs are DETR's logits and boxes"
        if not clues.examples or not re.search("(?i)det|box", ports[0].name):
            return None
        fits = all(map(_holds_corners, _seen(clues, self.settings(clues), -np.inf)))
        return "its outputs are boxes with scores" if fits else None

    def settings(self, clues: Clues) -> DetectSettings:
        layout, ports = _layout(clues)
        scores = replace(self.score_settings(clues), unbatched=len(clues.shape(ports[0])) == 2)
        is_yolo = layout == "yolov5" or (clues.stated == "detect" and len(ports) == 1)
        settings = DetectSettings(**vars(scores), layout=layout, threshold=0.25 if is_yolo else 0.5)
        if "detr" in layout:
            return _with_post_processing(settings, clues.shape(ports[0])[1])
        return settings

    def finds_something(self, clues: Clues, outputs: Values) -> bool:
        settings = self.settings(clues)
        if settings.layout != "rows":  # The others give every box, however weak.
            return True
        return bool(np.any(outputs[settings.outputs[0]]))

    def obstacle(self, clues: Clues) -> str | None:
        settings = self.settings(clues)
        if "detr" in settings.layout:
            return None if clues.head else _detr_obstacle(clues, settings)
        # Boxes from 0 to 1 may have either axis first, so nothing places them in an image.
        largest = max(
            (rows[:, :4].max(initial=0) for rows in _seen(clues, settings, -np.inf)), default=0
        )
        if not largest and clues.stated != "detect":
            return "it found no box that would show how to read them; give samples with objects"
        if 0 < largest < 2:
            return "its boxes are not in pixels"
        # A known detector's weakest boxes may be inside out.
        min_score = settings.threshold if clues.stated == "detect" else 0
        if not all(map(_holds_corners, _seen(clues, settings, min_score))):
            return "its rows are not two corners, a score from 0 to 1 and a class"
        return None

    def ask(self, model: Any, items: list[Any], **options: Any) -> list[Any]:
        return list(model.predict(items, threshold=0))

    def difference(self, wanted: Any, got: Any, tolerance: float) -> str | None:
        count = max(len(wanted), len(got))
        unmatched = count - sum(_has_match(entry, got, tolerance) for entry in wanted)
        if unmatched <= _MAX_UNMATCHED_SHARE * count:
            return None
        return f"{unmatched} of {count} boxes differ"

    def answers(
        self, rules: Rules, batch: Batch, source: Values, candidate: Values
    ) -> Iterator[Answer]:
        settings, min_score = rules.read_settings(DetectSettings), min(_THRESHOLDS) - _SCORE_SLACK
        others = {name: value for name, value in source.items() if name not in settings.outputs}
        yield from super().answers(rules, batch, others, candidate)
        for name in settings.outputs:
            require_finite(name, source[name], candidate[name])
        for pair in zip(_by_image(source, settings), _by_image(candidate, settings), strict=True):
            wanted, got = (detections(outputs, settings, min_score) for outputs in pair)
            for threshold in _THRESHOLDS:
                both = (
                    _counted(rows, threshold, threshold + _SCORE_SLACK) for rows in (wanted, got)
                )
                yield Answer(f"past {threshold}", "detections", *both)
            # The best box must be the source's, or a box that was nearly the source's best.
            if len(wanted) and len(got):
                near, best = _counted(wanted, wanted[0, _SCORE], np.inf), _counted(got[:1], 0, 0)
                yield Answer("the best box", "detections", near, best)


def _has_match(wanted: dict[str, Any], found: list[dict[str, Any]], tolerance: float) -> bool:
    # transformers' pipeline cuts coordinates to whole pixels.
    max_shift = 1 + tolerance * np.abs(wanted["box"]).max()
    return any(
        entry["label"] == wanted["label"]
        and abs(entry["score"] - wanted["score"]) <= tolerance
        and np.abs(np.subtract(entry["box"], wanted["box"])).max() <= max_shift
        for entry in found
    )


def _by_image(outputs: Values, settings: DetectSettings) -> list[Values]:
    if settings.unbatched:
        return [outputs]
    count = len(outputs[settings.outputs[0]])
    return [{name: outputs[name][row] for name in settings.outputs} for row in range(count)]


def _counted(rows: Array, threshold: float, sure: float) -> Array:
    """The boxes that may be matched. In place of its score, each says whether it must be."""
    rows = rows[rows[:, _SCORE] > threshold - _SCORE_SLACK]
    return np.column_stack([rows[:, :4], rows[:, _SCORE] >= sure, rows[:, _CLASS]])
