"""Write a model's parts, one after another, as one graph."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import TensorProto
from sklearn.ensemble import VotingClassifier, VotingRegressor

from onnxd.worker.export.libraries.tables import as_labels
from onnxd.worker.export.tables import others, steps
from onnxd.worker.export.tables.answer import Answer
from onnxd.worker.export.tables.forest import Splits, write_forest
from onnxd.worker.export.tables.graph import Features, Graph
from onnxd.worker.export.tables.trees import read_trees
from onnxd.worker.export.tables.wrappers import Parts, Threshold, take_apart


def convert(
    parts: Parts, names: Sequence[str], classes: list[Any], follows_dtypes: bool, in_doubles: bool
) -> tuple[Graph, Answer]:
    """`in_doubles` is for an estimator that skl2onnx converts."""
    graph = Graph(names, follows_dtypes)
    answer = _write(graph, parts, graph.raw_features(), classes, in_doubles)
    minds_dtypes = graph.reads_dtypes or any(column.needs_float64 for column in graph.columns)
    # Without a split, nothing magnifies float32's rounding.
    if minds_dtypes and not (len(answer.splits.features) or graph.has_binarizer):
        return convert(parts, names, classes, False, in_doubles)
    return graph, answer


def _write(
    graph: Graph, parts: Parts, features: Features, classes: list[Any], in_doubles: bool
) -> Answer:
    for step in parts.steps:
        features = steps.transform(graph, step, features)
    estimator = parts.estimator
    if type(estimator) is VotingRegressor or (
        type(estimator) is VotingClassifier and estimator.voting == "soft"
    ):
        members = [
            _write(graph, take_apart(member), features, classes, in_doubles)
            for member in estimator.estimators_
        ]
        answer = _average(graph, members, estimator._weights_not_none)
    else:
        answer = _write_trees(graph, estimator, features, classes) or others.convert_estimator(
            graph, estimator, features, in_doubles
        )
    if parts.threshold:
        return replace(answer, label=_decide(graph, answer.matrix, parts.threshold, classes))
    return answer


def _average(graph: Graph, members: list[Answer], weights: Sequence[float] | None) -> Answer:
    """In numpy's order, so that classes tie where they do in the library."""
    factors = np.array(weights or [1] * len(members), np.float64)
    terms = (
        graph.add("Mul", member.matrix, factor)
        for member, factor in zip(members, factors, strict=True)
    )
    return Answer(
        graph.add("Div", graph.add("Sum", *terms), factors.sum()),
        [feature for member in members for feature in member.features],
        Splits.joined([(member.splits, len(member.features)) for member in members]),
        is_by_skl2onnx=any(member.is_by_skl2onnx for member in members),
    )


def _write_trees(
    graph: Graph, estimator: Any, features: Features, classes: list[Any]
) -> Answer | None:
    if not (trees := read_trees(graph, estimator, features)):
        return None
    matrix = graph.matrix(trees.features)
    output, splits = write_forest(graph, trees.model, matrix, trees.rounds_to_float32)
    has_one_score = trees.model.get_header_accessor().get_field("num_class").max() == 1
    if len(classes) == 2 and has_one_score:  # That of the second class.
        output = graph.add("Concat", graph.add("Sub", 1.0, output), output, axis=1)
    return Answer(output, trees.features, splits)


def _decide(graph: Graph, probabilities: str, threshold: Threshold, classes: list[Any]) -> str:
    """A forest's answer may equal the threshold, and the graph sums its leaves in float32."""
    positive = graph.add("Gather", probabilities, threshold.positive, axis=1)
    rounded = graph.add("Cast", positive, to=TensorProto.FLOAT)
    is_positive = graph.add("GreaterOrEqual", rounded, np.float32(threshold.probability))
    choices = as_labels([classes[1 - threshold.positive], classes[threshold.positive]])
    return graph.add("Gather", choices, graph.add("Cast", is_positive, to=TensorProto.INT64))
