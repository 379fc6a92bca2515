"""The steps before an estimator. Each repeats scikit-learn's arithmetic in the same order."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn import compose, impute, pipeline, preprocessing
from sklearn.feature_selection import SelectorMixin
from sklearn.utils import check_array

from onnxd.worker.export.tables import dtypes, others
from onnxd.worker.export.tables.encoders import convert_encoder
from onnxd.worker.export.tables.graph import (
    GAP_TEXT,
    NEVER_WIDER,
    NUMBERS,
    Feature,
    Features,
    Graph,
    Origin,
    no_converter,
)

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
        items = dtypes.in_one_array(step, features.items)
        return replace(features, items=[items[index] for index in step.get_support(True)])
    # By the exact class, since a subclass may compute something else.
    return _CONVERTERS.get(type(step), others.convert_step)(graph, step, features)


def _side_by_side(graph: Graph, step: Any, parts: dict[str, Features]) -> list[Feature]:
    joined = []
    for name, part in parts.items():
        if (weight := (step.transformer_weights or {}).get(name)) is not None:
            part = _arithmetic(graph, part, ("Mul", weight), rounds_operands=True)
        joined += part.items
    return dtypes.in_one_array(step, joined)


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


def _computed(
    graph: Graph,
    features: Features,
    origins: Sequence[Origin | None],
    write: Callable[[str, dtypes.Round], str],
) -> Features:
    """What `write` makes of the features' matrix, in the dtype that the library would use."""
    matrix, dtype = graph.matrix(features.items), dtypes.of_result(graph, features.items)
    result = dtypes.compute(graph, dtype, functools.partial(write, matrix))
    return replace(features, items=graph.features_of(result, origins, dtype))


def _arithmetic(
    graph: Graph, features: Features, *operations: tuple[str, Any], rounds_operands: bool = False
) -> Features:
    """Each operation has a number for each feature. One whose numbers are None is left out."""
    origins = [feature.origin for feature in features.items]
    applied = [
        (operator, np.broadcast_to(np.float64(operands), len(origins)))
        for operator, operands in operations
        if operands is not None
    ]
    for operator, operands in applied:
        origins = [
            origin and origin.then(functools.partial(_with_operand, _INVERSES[operator], operand))
            for origin, operand in zip(origins, operands, strict=True)
        ]

    def write(matrix: str, rounded: dtypes.Round) -> str:
        for operator, operands in applied:
            result = graph.add(operator, matrix, rounded(operands) if rounds_operands else operands)
            matrix = rounded(result)
        return matrix

    return _computed(graph, features, origins, write)


def _with_operand(function: Any, operand: float, values: Any) -> Any:
    return function(values, operand)


def _clipped(graph: Graph, features: Features, low: float, high: float) -> Features:
    def write(matrix: str, rounded: dtypes.Round) -> str:
        # Comparisons keep NaN, as numpy's clip does.
        for operator, bound in (("Less", rounded(float(low))), ("Greater", rounded(float(high)))):
            matrix = graph.add("Where", graph.add(operator, matrix, bound), bound, matrix)
        return matrix

    return _computed(graph, features, [feature.origin for feature in features.items], write)


def _note_centring(features: Features, is_centred: bool) -> None:
    for feature in features.items:
        if feature.origin and is_centred:
            feature.origin.column.is_centred = True


def _standard_scaler(graph: Graph, step: Any, features: Features) -> Features:
    if features.is_sparse and step.with_std:
        return _arithmetic(graph, features, ("Mul", 1 / step.scale_))
    mean = step.mean_ if step.with_mean else None
    _note_centring(features, step.with_mean)
    return _arithmetic(graph, features, ("Sub", mean), ("Div", step.scale_), rounds_operands=True)


def _robust_scaler(graph: Graph, step: Any, features: Features) -> Features:
    if features.is_sparse and step.with_scaling:
        return _arithmetic(graph, features, ("Mul", 1 / step.scale_))
    _note_centring(features, step.with_centering)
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
    graph.has_binarizer = True

    def write(matrix: str, rounded: dtypes.Round) -> str:
        return graph.to_double(graph.add("Greater", matrix, rounded(float(step.threshold))))

    # A made-up flag of 0.5 leads back to the threshold, so that rows lie on both sides of it.
    around_threshold = functools.partial(np.add, step.threshold - 0.5)
    origins = [item.origin and item.origin.then(around_threshold) for item in features.items]
    return _computed(graph, features, origins, write)


def _polynomial_features(graph: Graph, step: Any, features: Features) -> Features:
    """Each output is a product of features. Ones fill up those of a lower degree."""
    width = len(features.items)
    factors = (np.repeat(range(width), powers)[::-1] for powers in step.powers_)
    columns = [*itertools.zip_longest(*factors, fillvalue=width)]

    def write(matrix: str, rounded: dtypes.Round) -> str:
        with_ones = graph.add("Pad", matrix, [0, 0, 0, 1], 1.0)
        products, *rest = (graph.add("Gather", with_ones, indices, axis=1) for indices in columns)
        for factor in rest:
            products = rounded(graph.add("Mul", products, factor))
        return products

    return _computed(graph, features, [None] * len(step.powers_), write)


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
        # It keeps its fills in float64, and rounds them to the dtype that it was fitted on.
        fitted_dtype = getattr(step, "_fill_dtype", float)
        fill_row = step.statistics_[numeric].astype(fitted_dtype).astype(np.float64)
        matrix = graph.matrix([features.items[index] for index in numeric])
        keeps_integers = step.strategy in ("most_frequent", "constant")
        dtype = dtypes.of_result(graph, features.items, keeps_integers)
        fill = dtypes.compute(graph, dtype, lambda rounded: rounded(fill_row))
        matrix = graph.add("Where", _is_missing(graph, matrix, missing), fill, matrix)
        origins = [features.items[index].origin for index in numeric]
        filled = dict(zip(numeric, graph.features_of(matrix, origins, dtype), strict=True))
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
    return Features(graph.features_of(flags, [None] * len(chosen), NEVER_WIDER))


def _function_transformer(graph: Graph, step: Any, features: Features) -> Features:
    if step.func is None or getattr(step.func, "func", None) is check_array:
        return features
    if step.func not in _FUNCTIONS or step.kw_args:
        raise no_converter(step, f" with the function {getattr(step.func, '__name__', '')}")
    operator, shift, inverse = _FUNCTIONS[step.func]
    matrix = graph.matrix(features.items)
    matrix = graph.add(operator, graph.add("Add", matrix, float(shift)) if shift else matrix)
    # numpy gives float16 for the smallest integers, and in float32 it rounds as the processor does.
    for item in features.items:
        if item.dtype_sources:
            for column in [item.origin.column] if item.origin else graph.columns_of(NUMBERS):
                column.needs_float64 = True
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
