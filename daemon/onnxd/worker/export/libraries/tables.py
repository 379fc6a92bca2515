"""Ask scikit-learn, LightGBM or XGBoost about rows, as the model's owner would."""

import importlib
import json
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from onnxd.runtime.dtypes import Dtype
from onnxd.worker.export.libraries.base import Library
from onnxd.worker.values import Array

_TITLES = {"sklearn": "scikit-learn", "lightgbm": "LightGBM", "xgboost": "XGBoost"}
_NARROW_DTYPES = {Dtype.SMALL_INTEGER: np.int16, Dtype.FLOAT32: np.float32}


def library_of(model: Any) -> str:
    return type(model).__module__.partition(".")[0]


def booster_of(estimator: Any) -> Any:
    """Of an estimator of LightGBM or XGBoost, or of a booster itself."""
    if hasattr(estimator, "get_booster"):
        return estimator.get_booster()
    return getattr(estimator, "booster_", estimator)


def _is_bare_booster(model: Any) -> bool:
    return type(model).__name__ == "Booster"


def feature_names(model: Any) -> list[str]:
    """Each is empty if the model was fitted on an array."""
    if library_of(model) == "lightgbm":
        names = booster_of(model).feature_name()
    elif _is_bare_booster(model):
        names = model.feature_names or [""] * model.num_features()
    else:
        names = list(getattr(model, "feature_names_in_", [""] * model.n_features_in_))
    # LightGBM makes up these names, also at the end of a Pipeline.
    is_made_up = names == [f"Column_{index}" for index in range(len(names))]
    return [""] * len(names) if is_made_up else [*map(str, names)]


def classes_of(model: Any) -> list[Any]:
    """Empty for a regressor. A bare booster knows only the numbers of its classes."""
    if not _is_bare_booster(model):
        return list(np.asarray(getattr(model, "classes_", ())).tolist())
    if library_of(model) == "lightgbm":
        objective = model.dump_model(num_iteration=1).get("objective", "")
        count = model.num_model_per_iteration()
    else:
        learner = json.loads(model.save_config())["learner"]
        objective = learner["objective"]["name"].replace("binary:logitraw", "")
        count = int(learner["learner_model_param"]["num_class"])
        if int(learner["learner_model_param"]["num_target"]) > 1:
            return []
    return [*range(max(count, 2))] if objective.startswith(("binary", "multi")) else []


def as_labels(classes: Any) -> Array:
    """As a graph gives them: texts, or else whole numbers."""
    labels = np.array(np.asarray(classes).tolist())
    return labels.astype(object if labels.dtype.kind == "U" else np.int64)


class TableLibrary(Library):
    """Set `columns` before it is asked. Each says in which form the library wants its cells."""

    def __init__(self, model: Any, estimator: Any) -> None:
        """`estimator` is the model's last step."""
        self._model, self.classes = model, classes_of(model)
        self.columns: Sequence[Any] = ()
        self._method = (
            "predict_proba" if self.classes and hasattr(model, "predict_proba") else "predict"
        )
        packages = [name for name in _TITLES if name in map(library_of, (model, estimator))]
        self.versions = {name: importlib.import_module(name).__version__ for name in packages}
        titles = " and ".join(
            f"{_TITLES[name]} {version}" for name, version in self.versions.items()
        )
        self.name = f"{titles}, {type(model).__name__}.{self._method}"

    def rows(self, cells: Mapping[Any, Array], dtypes: Sequence[Dtype] = ()) -> Any:
        """A DataFrame or an array, from the cells of each column by name or position."""
        count, series = len(next(iter(cells.values()))), {}
        for position, column in enumerate(self.columns):
            key = column.name or position
            values = np.asarray(cells.get(key, np.full(count, column.filler)))
            if column.is_pandas_category:
                series[key] = _as_category(values, column.categories)
            elif values.dtype.kind == "O" or column.holds_objects:
                series[key] = pd.Series(np.where(pd.isna(values), column.gap, values), dtype=object)
            else:
                series[key] = pd.Series(values)
            if dtypes and dtypes[position] in _NARROW_DTYPES:
                series[key] = series[key].astype(_NARROW_DTYPES[dtypes[position]])
        frame = pd.DataFrame(series)
        needs_frame = any(column.name or column.is_pandas_category for column in self.columns)
        return frame if needs_frame else frame.to_numpy()

    def call(self, rows: Any) -> Any:
        if _is_bare_booster(self._model) and library_of(self._model) == "xgboost":
            return self._model.inplace_predict(rows)
        return getattr(self._model, self._method)(rows)

    def answers(self, cells: Mapping[Any, Array], dtypes: Sequence[Dtype] = ()) -> Array:
        """A row of probabilities or values for each row. A lone class has a probability of one."""
        with warnings.catch_warnings(action="ignore"):
            answers = np.asarray(self.call(self.rows(cells, dtypes)))
        answers = answers.reshape(len(answers), -1)
        if self.classes and answers.shape[1] == 1:
            if _is_bare_booster(self._model) and len(self.classes) == 2:
                answers = np.hstack([1 - answers, answers])
            else:
                answers = answers == np.array(self.classes)
        return answers.astype(np.float64)

    def labels(self, cells: Mapping[Any, Array], dtypes: Sequence[Dtype] = ()) -> Array:
        with warnings.catch_warnings(action="ignore"):
            return as_labels(self._model.predict(self.rows(cells, dtypes)))

    def answer(self, item: Any, **options: Any) -> Any:
        """`item` is a dict of cells by name, or a list of them in the model's order."""
        pairs = item.items() if isinstance(item, Mapping) else enumerate(item)
        kinds = {column.name or place: column.input for place, column in enumerate(self.columns)}
        cells = {
            key: np.array([cell], object if kinds[key] == "strings" else float)
            for key, cell in pairs
        }
        (row,) = self.answers(cells)
        return dict(zip(self.classes, row, strict=True)) if self.classes else row


def _as_category(values: Array, known: list[Any]) -> Any:
    """With the categories that it holds, in their type. The library must match them to its own."""
    kind = type(known[0])
    cells = [None if pd.isna(cell) else kind(cell) for cell in values.tolist()]
    return pd.Categorical(cells, sorted({cell for cell in cells if cell is not None} or known[:1]))
