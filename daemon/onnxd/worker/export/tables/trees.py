"""Read each library's trees through Treelite, with the features that those trees see."""

import copy
import itertools
import json
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import treelite
from sklearn import ensemble, tree

from onnxd.messages import StageError
from onnxd.worker.export.libraries.tables import booster_of, library_of
from onnxd.worker.export.tables import steps
from onnxd.worker.export.tables.encoders import as_codes
from onnxd.worker.export.tables.forest import LIGHTGBM_ZERO
from onnxd.worker.export.tables.graph import Feature, Features, Graph, no_converter
from onnxd.worker.export.tables.lightgbm_categories import categorical_features, pandas_categories

_FORESTS = (
    *(ensemble.RandomForestClassifier, ensemble.RandomForestRegressor),
    *(ensemble.ExtraTreesClassifier, ensemble.ExtraTreesRegressor),
    *(ensemble.GradientBoostingClassifier, ensemble.GradientBoostingRegressor),
)
_HISTOGRAMS = (ensemble.HistGradientBoostingClassifier, ensemble.HistGradientBoostingRegressor)
_FOREST_OF_TREE = {
    tree.DecisionTreeClassifier: ensemble.RandomForestClassifier,
    tree.ExtraTreeClassifier: ensemble.RandomForestClassifier,
    tree.DecisionTreeRegressor: ensemble.RandomForestRegressor,
    tree.ExtraTreeRegressor: ensemble.RandomForestRegressor,
}


@dataclass(frozen=True)
class Trees:
    model: Any
    features: list[Feature]
    # Whether the library rounds each feature to float32 before it compares.
    rounds_to_float32: bool


def read_trees(graph: Graph, estimator: Any, features: Features) -> Trees | None:
    """None if the estimator is no ensemble that Treelite reads."""
    kind = type(estimator)
    if library_of(estimator) == "xgboost":
        return _xgboost(graph, estimator, features)
    if library_of(estimator) == "lightgbm":
        return _lightgbm(graph, estimator, features)
    if kind in _HISTOGRAMS:
        # Its own encoder also moves the categorical features to the front.
        features = steps.transform(graph, estimator._preprocessor, features)
        bare = copy.copy(estimator)
        bare._preprocessor = None
        return Trees(treelite.sklearn.import_model(bare), features.items, False)
    if kind in _FOREST_OF_TREE:
        estimator = _as_forest(estimator)
    elif kind not in _FORESTS:
        return None
    estimator = copy.copy(estimator)
    estimator.n_estimators = len(estimator.estimators_)  # Fewer, after an early stop.
    model = treelite.sklearn.import_model(estimator)
    if getattr(estimator, "loss", "") == "exponential":  # Its sums are half the log-odds.
        model.get_header_accessor().set_field("sigmoid_alpha", np.array([2], np.float32))
    return Trees(model, features.items, True)


def _as_forest(single_tree: Any) -> Any:
    forest = _FOREST_OF_TREE[type(single_tree)]()
    forest.estimators_ = [single_tree]
    for name in ("n_features_in_", "n_outputs_", "n_classes_", "classes_"):
        if hasattr(single_tree, name):
            setattr(forest, name, getattr(single_tree, name))
    return forest


def _with_gaps_for(
    graph: Graph, features: list[Feature], values: Any, within: float = 0
) -> list[Feature]:
    """`values` has for each feature the number that means a gap, or else NaN."""
    matrix = graph.matrix(features)
    distance = graph.add("Abs", graph.add("Sub", matrix, np.asarray(values, np.float64)))
    is_gap = graph.add("LessOrEqual", distance, float(within))
    matrix = graph.add("Where", is_gap, np.nan, matrix)
    return graph.features_of(matrix, [feature.origin for feature in features])


def _xgboost(graph: Graph, estimator: Any, features: Features) -> Trees:
    booster, items = booster_of(estimator), list(features.items)
    # The estimator stops at its best round, and a bare booster does not.
    if booster is not estimator and booster.attr("best_iteration"):
        booster = booster[: booster.best_iteration + 1]
    saved = json.loads(booster.save_raw("json"))
    trees = saved["learner"]["gradient_booster"]
    if trees["name"] == "gblinear":
        raise no_converter(estimator, ' with booster="gblinear"')
    # Treelite refuses a model that holds its categories.
    stored = trees.get("gbtree", trees)["model"].pop("cats", {}).get("enc", ())
    for index, entry in enumerate(stored):
        if entry["values"]:
            # XGBoost refuses some unseen categories, and takes others for their neighbours.
            categories = _stored_categories(entry, items[index])
            items[index] = as_codes(graph, items[index], categories, is_closed=True)
    missing = 0 if features.is_sparse else getattr(estimator, "missing", None)
    if missing is not None and not np.isnan(missing):
        items = _with_gaps_for(graph, items, missing)
    return Trees(treelite.frontend.from_xgboost_json(json.dumps(saved)), items, True)


def _stored_categories(entry: dict[str, Any], feature: Feature) -> list[Any]:
    if "offsets" not in entry:
        return list(entry["values"])
    # XGBoost counts their characters where it means their bytes, and so cuts them short.
    if not all(0 <= byte < 128 for byte in entry["values"]):
        name = feature.origin.column.name if feature.origin else ""
        raise StageError(
            "no-converter",
            f"The categories of {name!r} have letters outside ASCII, which XGBoost does not store "
            "whole. So the model cannot tell which category a text is.",
            "Fit it with ASCII names or numbers as categories, or in a Pipeline with an encoder.",
        )
    text = bytes(entry["values"]).decode()
    return [text[start:end] for start, end in itertools.pairwise(entry["offsets"])]


def _lightgbm(graph: Graph, estimator: Any, features: Features) -> Trees:
    booster, items = booster_of(estimator), list(features.items)
    text = booster.model_to_string()
    if "\nis_linear=1" in text:
        raise no_converter(estimator, " with linear_tree=True")
    for index, known in pandas_categories(text, booster.pandas_categorical).items():
        items[index] = as_codes(graph, items[index], known, is_closed=False)
    if "[zero_as_missing: 1]" in text:
        categorical = categorical_features(text)
        zeros = [np.nan if index in categorical else 0 for index in range(len(items))]
        items = _with_gaps_for(graph, items, zeros, LIGHTGBM_ZERO)
        booster = type(booster)(model_str=_with_nan_as_gap(text))
    return Trees(treelite.frontend.from_lightgbm(booster), items, False)


def _with_nan_as_gap(text: str) -> str:
    """Treelite loses a gap's direction unless the node's decision type says that a gap is NaN."""

    def retyped(line: re.Match[str]) -> str:
        return re.sub(r"\b[46]\b", lambda zero_type: str(int(zero_type[0]) + 4), line[0])

    return re.sub(r"decision_type=.*", retyped, re.sub(r"tree_sizes=.*\n", "", text))
