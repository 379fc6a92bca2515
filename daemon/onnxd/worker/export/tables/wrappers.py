"""Take a fitted model apart into its steps, its estimator, and any threshold on its answer."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.pipeline import Pipeline

from onnxd.worker.export.tables.graph import no_converter


@dataclass(frozen=True)
class Threshold:
    """Of two classes, the one at `positive` is chosen from this probability on."""

    probability: float
    positive: int


@dataclass(frozen=True)
class Parts:
    estimator: Any
    steps: tuple[Any, ...] = ()
    threshold: Threshold | None = None


def take_apart(model: Any) -> Parts:
    """A search gives the parts of its best model."""
    if type(model).__name__ == "FrozenEstimator":
        return take_apart(model.estimator)
    if hasattr(model, "best_estimator_"):
        return take_apart(model.best_estimator_)
    if isinstance(model, Pipeline):
        *first, last = (step for _, step in model.steps)
        inner = take_apart(last)
        return replace(inner, steps=(*first, *inner.steps))
    if isinstance(model, FixedThresholdClassifier | TunedThresholdClassifierCV):
        inner = take_apart(getattr(model, "estimator_", model.estimator))
        return replace(inner, threshold=_threshold(model))
    if hasattr(model, "classes_"):
        has_one_target = np.ndim(model.classes_[0]) == 0
        if not has_one_target or getattr(model, "multilabel_", False):
            raise no_converter(model, " with several targets")
    return Parts(model)


def _threshold(model: Any) -> Threshold:
    if model.response_method == "decision_function" or not hasattr(model, "predict_proba"):
        raise no_converter(model, " with a threshold on its decision function")
    if isinstance(model, TunedThresholdClassifierCV):
        probability, label = model.best_threshold_, model._curve_scorer._get_pos_label()
    else:
        probability, label = 0.5 if model.threshold == "auto" else model.threshold, model.pos_label
    positive = 1 if label is None else int(np.flatnonzero(model.classes_ == label)[0])
    return Threshold(float(probability), positive)
