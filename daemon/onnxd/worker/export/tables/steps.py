"""The steps before an estimator. Each repeats scikit-learn's arithmetic in the same order."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn import compose, impute, pipeline, preprocessing
from sklearn.feature_selection import SelectorMixin
from sklearn.utils import check_array

from onnxd.worker.export.tables import others
from onnxd.worker.export.tables.encoders import convert_encoder
from onnxd.worker.export.tables.graph import GAP_TEXT, Feature, Features, Graph, no_converter

_INVERSES = {"Add": np.subtract, "Sub": np.add, "Mul": np.divide, "Div": np.multiply}
# Of a FunctionTransformer: the operator, what is added before it, and the function's inverse.
_FUNCTIONS: dict[Any, tuple[str, float, Any]] = {
    np.log: ("Log", 0, np.exp),
    np.log1p: ("Log", 1, np.expm1),
    np.sqrt: ("Sqrt", 0, np.square),
    np.abs: ("Abs", 0, np.abs),
}


def transform(graph: Graph, step: Any, features: Features) -> Features:
    if step in (None, "passthrough"):
        return features
    # A sampler of imbalanced-learn acts only while fitting.
    if hasattr(step, "fit_resample") and not hasattr(step, "transform"):
        return features
    if isinstance(step, pipeline.Pipeline):
        for _, part in step.steps:
            features = transform(graph, part, features)
        return features
    if isinstance(step, SelectorMixin):
        return replace(features, items=[features.items[index] for index in step.get_support(True)])
    # By the exact class, since a subclass may compute something else.
    return _CONVERTERS.get(type(step), others.convert_step)(graph, step, features)


def _side_by_side(graph: Graph, step: Any, parts: dict[str, Features]) -> list[Feature]:
    joined = []
    for name, part in parts.items():
        if (weight := (step.transformer_weights or {}).get(name)) is not None:
            part = _arithmetic(graph, part, ("Mul", weight))
        joined += part.items
    return joined


def _column_transformer(graph: Graph, step: Any, features: Features) -> Features:
    parts = {}
    for name, transformer, _ in step.transformers_:
        chosen = [features.items[index] for index in step._transformer_to_input_indices[name]]
        if chosen and transformer != "drop":
            parts[name] = transform(graph, transformer, replace(features, items=chosen))
    return Features(_side_by_side(graph, step, parts), step.sparse_output_)


def _feature_union(graph: Graph, step: Any, features: Features) -> Features:
    kept = ((name, part) for name, part in step.transformer_list if part != "drop")
    parts = {name: transform(graph, part, features) for name, part in kept}
    is_sparse = any(part.is_sparse for part in parts.values())
    return Features(_side_by_side(graph, step, parts), is_sparse)


def _arithmetic(graph: Graph, features: Features, *operations: tuple[str, Any]) -> Features:
    """Each operation has a number for each feature. One whose numbers are None is left out."""
    matrix, origins = graph.matrix(features.items), [feature.origin for feature in features.items]
    for operator, operands in operations:
        if operands is None:
            continue
        operands = np.broadcast_to(np.float64(operands), len(origins))
        matrix, inverse = graph.add(operator, matrix, operands), _INVERSES[operator]
        origins = [
            origin and origin.then(functools.partial(_with_operand, inverse, operand))
            for origin, operand in zip(origins, operands, strict=True)
        ]
    return replace(features, items=graph.features_of(matrix, origins))


def _with_operand(function: Any, operand: float, values: Any) -> Any:
    return function(values, operand)


def _clipped(graph: Graph, features: Features, low: float, high: float) -> Features:
    matrix = graph.matrix(features.items)
    # Comparisons keep NaN, as numpy's clip does.
    for operator, bound in (("Less", float(low)), ("Greater", float(high))):
        matrix = graph.add("Where", graph.add(operator, matrix, bound), bound, matrix)
    origins = [feature.origin for feature in features.items]
    return replace(features, items=graph.features_of(matrix, origins))


def _standard_scaler(graph: Graph, step: Any, features: Features) -> Features:
    if features.is_sparse and step.with_std:
        return _arithmetic(graph, features, ("Mul", 1 / step.scale_))
    mean = step.mean_ if step.with_mean else None
    return _arithmetic(graph, features, ("Sub", mean), ("Div", step.scale_))


def _robust_scaler(graph: Graph, step: Any, features: Features) -> Features:
    if features.is_sparse and step.with_scaling:
        return _arithmetic(graph, features, ("Mul", 1 / step.scale_))
    return _arithmetic(graph, features, ("Sub", step.center_), ("Div", step.scale_))


def _min_max_scaler(graph: Graph, step: Any, features: Features) -> Features:
    scaled = _arithmetic(graph, features, ("Mul", step.scale_), ("Add", step.min_))
    return _clipped(graph, scaled, *step.feature_range) if step.clip else scaled


def _max_abs_scaler(graph: Graph, step: Any, features: Features) -> Features:
    operation = ("Mul", 1 / step.scale_) if features.is_sparse else ("Div", step.scale_)
    scaled = _arithmetic(graph, features, operation)
    return _clipped(graph, scaled, -1, 1) if getattr(step, "clip", False) else scaled


def _binarizer(graph: Graph, step: Any, features: Features) -> Features:
    """skl2onnx gives 1 for a value at the threshold, such as a count of 0."""
    flags = graph.add("Greater", graph.matrix(features.items), float(step.threshold))
    # A made-up flag of 0.5 leads back to the threshold, so that rows lie on both sides of it.
    around_threshold = functools.partial(np.add, step.threshold - 0.5)
    origins = [item.origin and item.origin.then(around_threshold) for item in features.items]
    return replace(features, items=graph.features_of(graph.to_double(flags), origins))


def _polynomial_features(graph: Graph, step: Any, features: Features) -> Features:
    """Each output is a product of features. Ones fill up those of a lower degree."""
    width = len(features.items)
    with_ones = graph.add("Pad", graph.matrix(features.items), [0, 0, 0, 1], 1.0)
    factors = (np.repeat(range(width), powers)[::-1] for powers in step.powers_)
    columns = itertools.zip_longest(*factors, fillvalue=width)
    matrices = (graph.add("Gather", with_ones, indices, axis=1) for indices in columns)
    products = functools.reduce(functools.partial(graph.add, "Mul"), matrices)
    return replace(features, items=graph.features_of(products, [None] * len(step.powers_)))


def _is_missing(graph: Graph, matrix: str, missing: Any) -> str:
    if pd.isna(missing):
        return graph.add("IsNaN", matrix)
    return graph.add("Equal", matrix, float(missing))


def _simple_imputer(graph: Graph, step: Any, features: Features) -> Features:
    fills, missing = step.statistics_.tolist(), step.missing_values
    # It drops a column that was empty when it was fitted.
    kept = [i for i, fill in enumerate(fills) if step.keep_empty_features or not pd.isna(fill)]
    numeric = [index for index in kept if not isinstance(fills[index], str)]
    filled = {}
    if numeric:
        matrix = graph.matrix([features.items[index] for index in numeric])
        fill_row = np.array([fills[index] for index in numeric], np.float64)
        matrix = graph.add("Where", _is_missing(graph, matrix, missing), fill_row, matrix)
        origins = [features.items[index].origin for index in numeric]
        filled = dict(zip(numeric, graph.features_of(matrix, origins), strict=True))
    for index in sorted({*kept} - {*numeric}):
        feature = features.items[index]
        replaced = {GAP_TEXT if pd.isna(missing) else str(missing): fills[index]}
        filled[index] = replace(feature, replaced=replaced | feature.replaced)
        if missing is None and feature.origin:
            feature.origin.column.gap = None
    items = [filled[index] for index in kept]
    if step.add_indicator:
        items += _missing_indicator(graph, step.indicator_, features).items
    return replace(features, items=items)


def _missing_indicator(graph: Graph, step: Any, features: Features) -> Features:
    if not (chosen := [features.items[index] for index in step.features_]):
        return Features([])
    flags = graph.to_double(_is_missing(graph, graph.matrix(chosen), step.missing_values))
    return Features(graph.features_of(flags, [None] * len(chosen)))


def _function_transformer(graph: Graph, step: Any, features: Features) -> Features:
    if step.func is None or getattr(step.func, "func", None) is check_array:
        return features
    if step.func not in _FUNCTIONS or step.kw_args:
        raise no_converter(step, f" with the function {getattr(step.func, '__name__', '')}")
    operator, shift, inverse = _FUNCTIONS[step.func]
    matrix = graph.matrix(features.items)
    matrix = graph.add(operator, graph.add("Add", matrix, float(shift)) if shift else matrix)
    origins = [item.origin and item.origin.then(inverse, is_exact=False) for item in features.items]
    return replace(features, items=graph.features_of(matrix, origins))


_CONVERTERS: dict[type, Callable[[Graph, Any, Features], Features]] = {
    compose.ColumnTransformer: _column_transformer,
    pipeline.FeatureUnion: _feature_union,
    impute.SimpleImputer: _simple_imputer,
    impute.MissingIndicator: _missing_indicator,
    preprocessing.FunctionTransformer: _function_transformer,
    preprocessing.StandardScaler: _standard_scaler,
    preprocessing.RobustScaler: _robust_scaler,
    preprocessing.MinMaxScaler: _min_max_scaler,
    preprocessing.MaxAbsScaler: _max_abs_scaler,
    preprocessing.Binarizer: _binarizer,
    preprocessing.PolynomialFeatures: _polynomial_features,
    preprocessing.OneHotEncoder: convert_encoder,
    preprocessing.OrdinalEncoder: convert_encoder,
    preprocessing.TargetEncoder: convert_encoder,
}
