"""Labels as the model could use them: classes as integers, tags as booleans, targets as floats."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnxd.messages import private
from onnxd.worker.errors import listed
from onnxd.worker.samples.context import Context, model_config
from onnxd.worker.values import Array

COLUMNS = ("label", "labels", "class", "target", "targets", "y", "sentiment", "category", "tags")
_MAX_CLASSES = 10**6
_PROBLEMS = {
    "regression": "regress",
    "multi_label_classification": "tag",
    "single_label_classification": "classify",
}


def plain(label: object) -> str:
    text = str(label).strip().casefold().replace("_", " ")
    return str(int(text.removesuffix(".0"))) if re.fullmatch(r"-?\d+(\.0)?", text) else text


def names_by_index(numbered: Mapping[Any, Any]) -> list[str]:
    """An index without a name, such as the background's, is named by its number."""
    names = {int(key): str(name) for key, name in numbered.items() if str(key).isdecimal()}
    count = min(max(names, default=-1) + 1, _MAX_CLASSES)
    return [names.get(index, str(index)) for index in range(count)]


def _in_order(names: Mapping[Any, Any] | Sequence[Any]) -> list[str]:
    return names_by_index(names) if isinstance(names, Mapping) else list(map(str, names))


def class_names(known: Sequence[str] = (), count: object = None) -> list[str]:
    """The class names in config.json, else the `known` ones. The model has `count` classes."""
    config = model_config()
    # timm carries over those of the folder that it loaded, which may have had another head.
    carried = _in_order((config.get("pretrained_cfg") or {}).get("label_names") or ())
    known = carried if carried and len(carried) == config.get("num_classes") else known
    names = _in_order(config.get("id2label") or config.get("label_names") or known)
    is_counted_from_one = names[:1] == ["0"] and len(names) - 1 == count
    return names[1:] if is_counted_from_one else names


def _indices(context: Context, classes: int) -> dict[str, int]:
    indices = {str(index): index for index in range(classes)}
    if classes == 2:
        indices |= {"false": 0, "true": 1}
    names = dict(enumerate(class_names(context.label_names, classes)))
    for index, name in names.items():  # ImageNet's names are lists, such as "tench, Tinca tinca".
        indices.setdefault(plain(name.split(",")[0]), index)
    return indices | {plain(name): index for index, name in names.items()}


def _as_outputs(given: Any, width: int | None, task: str) -> Array | None:
    """Read labels that have a number for each of the output's `width` values, or return None."""
    try:
        rows = np.asarray(given, float).reshape(len(given), -1)
    except (TypeError, ValueError):
        return None
    if rows.shape[1] != width:
        return None
    if task == "regress":
        return rows
    if width > 1 and task != "tag" and (rows >= 0).all() and np.allclose(rows.sum(1), 1):
        return np.asarray(rows.argmax(1))
    kinds = np.unique(rows[~np.isnan(rows)])
    if len(kinds) > 2 or (kinds % 1).any():
        return rows
    if np.isnan(rows).any():
        return None
    chosen = rows == (kinds[1] if len(kinds) == 2 else 1)
    return np.asarray(chosen if width > 1 or task == "tag" else chosen[:, 0].astype(np.int64))


def _names_of_two(given: Any) -> list[str]:
    """For a lone score whose classes are labelled -1 and 1, or 1 and 2."""
    names = [plain(kind) for kind in np.unique(np.asarray(given, float))]
    return names if len(names) == 2 and names != ["0", "1"] else []


def is_tagging_cross_encoder() -> bool:
    """Whether CrossEncoder saved the drop with a sigmoid on each of several classes."""
    config, saved = model_config(), model_config("config_sentence_transformers.json")
    has_head = "SequenceClassification" in str(config.get("architectures"))
    has_classes = has_head and len(config.get("id2label") or ()) != 1
    has_sigmoid = str(saved.get("activation_fn")).endswith(".Sigmoid")
    # If transformers has trained it since, the sigmoid is left over from a reranker.
    return has_classes and has_sigmoid and not config.get("problem_type")


def read_labels(given: Sequence[Any] | Array, context: Context) -> Array | None:
    """Return None, perhaps with a note, if the labels are of no use."""
    if context.task != "auto":
        return _read_for(context.task, given, context)
    if is_tagging_cross_encoder():
        return _read_for("tag", given, context)
    task = _PROBLEMS.get(model_config().get("problem_type") or "", "auto")
    labels = _read_for(task, given, context)
    # Other labels would make it another task, whose scores are not the library's.
    if task == "classify" and labels is not None and labels.dtype.kind != "i":
        context.notes.append(
            "The labels were ignored: its config.json says single_label_classification, and not "
            "every sample has one class."
        )
        return None
    return labels


def _read_for(task: str, given: Sequence[Any] | Array, context: Context) -> Array | None:
    absent = sum(label is None for label in given)
    if absent == len(given):
        return None
    if not absent and (found := _as_outputs(given, context.width, task)) is not None:
        if found.ndim == 1 and context.width == 1 and not context.label_names:
            context.label_names = _names_of_two(given)
        return found
    if task == "regress":
        if context.width:
            context.notes.append(
                f"The labels were ignored: a sample needs {context.width} numbers as its targets."
            )
        return None
    if isinstance(given, np.ndarray):
        given = given.reshape(len(given)).tolist() if given.size == len(given) else []
    if context.classes is None or not len(given):
        return None
    indices = _indices(context, context.classes)

    def parts(label: Any) -> list[Any]:
        if isinstance(label, list):
            return label
        if plain(label) in indices:
            return [label]
        return [tag for tag in re.split(r"\s*[][;|,'\"]+\s*", str(label or "")) if tag]

    rows = [[] if str(label) in ("None", "nan") else parts(label) for label in given]
    if unknown := sorted({str(tag) for row in rows for tag in row if plain(tag) not in indices}):
        names = private(listed([*map(repr, unknown)], 3))
        context.notes.append(
            f"The labels were ignored, as the model has no class {names}: "
            f"use indices below {context.classes}, or the names in `id2label` of its config.json."
        )
        return None
    if task == "tag" or max(map(len, rows)) > 1:
        tags = np.zeros((len(rows), context.classes), bool)
        for place, row in enumerate(rows):
            tags[place, [indices[plain(tag)] for tag in row]] = True
        return tags
    if absent := sum(not row for row in rows):
        context.notes.append(f"The labels were ignored, as {absent} samples have none.")
        return None
    return np.array([indices[plain(row[0])] for row in rows])
