"""scikit-learn computes in float32 where the caller's columns are float32, and so can the graph.

Both round by little, but a row on a tree's threshold takes its branch by that rounding.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import TensorProto
from sklearn.utils._set_output import _get_output_config

from onnxd.runtime.dtypes import DTYPES, Dtype
from onnxd.worker.export.tables.graph import DtypeSources, Feature, Graph

# Takes a value's name or a constant, and rounds it as the step's dtype does.
Round = Callable[[Any], Any]


def _common(features: Sequence[Feature]) -> DtypeSources:
    distinct = {feature.dtype_sources for feature in features}
    return None if None in distinct else frozenset().union(*filter(None, distinct))


def in_one_array(step: Any, features: Sequence[Feature]) -> list[Feature]:
    """What a step gives has one dtype, unless it is a DataFrame."""
    if _get_output_config("transform", step)["dense"] != "default":
        return list(features)
    common = _common(features)
    return [replace(feature, dtype_sources=common) for feature in features]


def of_result(
    graph: Graph, features: Sequence[Feature], keeps_integers: bool = False
) -> DtypeSources:
    """The dtype in which a step computes on these features, and gives its own."""
    if not (common := _common(features)):
        return None
    dtypes = sorted(source for source in common if isinstance(source, str))
    if positions := sorted(source for source in common if isinstance(source, int)):
        dtypes.append(graph.add("ReduceMax", graph.add("Gather", DTYPES, positions, axis=1), [1]))
    highest = graph.add("Max", *dtypes) if len(dtypes) > 1 else dtypes[0]
    if keeps_integers:
        return frozenset([highest])
    # Whole numbers alone become float64, however small they are.
    as_float = np.array([Dtype.FLOAT64, Dtype.FLOAT32, Dtype.FLOAT64], np.int32)
    return frozenset([graph.add("Gather", as_float, highest)])


def compute(graph: Graph, dtype: DtypeSources, write: Callable[[Round], Any]) -> Any:
    """The result of the nodes that `write` adds, in a `dtype` from `of_result`."""
    in_float64 = write(lambda value: value)
    if not dtype:
        return in_float64
    graph.reads_dtypes = True
    is_float32 = graph.add("Equal", *dtype, np.int32(Dtype.FLOAT32))
    return graph.add("Where", is_float32, write(functools.partial(_rounded, graph)), in_float64)


def _rounded(graph: Graph, value: Any) -> Any:
    """A sum, product or quotient of two float32s, rounded from float64, is float32's own."""
    if isinstance(value, str):
        return graph.to_double(graph.add("Cast", value, to=TensorProto.FLOAT))
    return np.asarray(value, np.float32).astype(np.float64)
