"""Have skl2onnx convert a step or an estimator, and splice its graph into ours."""

import copy
import itertools
from typing import Any
from unittest import mock

import numpy as np
import onnx
import onnxruntime as ort
import skl2onnx
from onnx import TensorProto, helper
from skl2onnx.common import tree_ensemble
from skl2onnx.common.data_types import DoubleTensorType, FloatTensorType
from skl2onnx.common.exceptions import MissingConverter, MissingShapeCalculator
from sklearn.base import BaseEstimator, is_classifier
from sklearn.ensemble import VotingClassifier
from sklearn.pipeline import Pipeline

from onnxd.messages import StageError
from onnxd.runtime import CPU
from onnxd.worker.errors import brief
from onnxd.worker.export.tables.answer import Answer
from onnxd.worker.export.tables.forest import Splits
from onnxd.worker.export.tables.graph import ML, OPSETS, Features, Graph, no_converter

_INPUT = "X"
# The attributes in which SVMs, neighbours, GaussianNB and QuantileTransformer keep typical rows.
_FITTED_ROWS = {"support_vectors_", "_fit_X", "theta_", "quantiles_"}
_adjusted_threshold = tree_ensemble.sklearn_threshold


def _threshold(value: float, *arguments: Any) -> Any:
    """skl2onnx never finishes with an infinite one, as in a split that only tests for a gap."""
    return _adjusted_threshold(value, *arguments) if np.isfinite(value) else value


def _convert(step: Any, width: int, in_doubles: bool) -> tuple[onnx.ModelProto, int]:
    """The graph, once the runtime has loaded it, and the width of its last output."""
    if hasattr(step, "vocabulary_") or hasattr(step, "build_analyzer"):
        raise no_converter(step, ", which reads free text or dicts")
    tensor_type = (DoubleTensorType if in_doubles else FloatTensorType)([None, width])
    try:
        with mock.patch.object(tree_ensemble, "sklearn_threshold", _threshold):
            model = skl2onnx.convert_sklearn(
                step, initial_types=[(_INPUT, tensor_type)], target_opset=OPSETS | {ML: 3}
            )
        _remove_zip_map(model.graph)
        options = ort.SessionOptions()
        options.log_severity_level = 4
        session = ort.InferenceSession(model.SerializeToString(), options, [CPU])
        row = np.ones((1, width), np.float64 if in_doubles else np.float32)
        return model, session.run(None, {_INPUT: row})[-1].size
    except (MissingConverter, MissingShapeCalculator) as error:
        # The class may be one inside the step, such as a member of an ensemble.
        inner = str(error).partition("<class '")[2].partition("'")[0].rpartition(".")[2]
        detail = f", which holds a {inner}" if inner not in ("", type(step).__name__) else ""
        raise no_converter(step, detail) from error
    except Exception as error:
        raise no_converter(step, f" (skl2onnx: {brief(error, 150)})") from error


def _remove_zip_map(graph: onnx.GraphProto) -> None:
    """Not every converter has an option to leave it out."""
    for node in graph.node:
        if node.op_type == "ZipMap":
            node.CopyFrom(helper.make_node("Identity", node.input, node.output))
            graph.output[-1].ClearField("type")


def _splice(graph: Graph, model: onnx.ModelProto, matrix: str) -> list[str]:
    """Return its outputs' names."""
    prefix = graph.new_name("skl2onnx") + "_"
    inner = onnx.compose.add_prefix(model, prefix).graph
    input_type = inner.input[0].type.tensor_type.elem_type
    graph.nodes += [helper.make_node("Cast", [matrix], [prefix + _INPUT], to=input_type)]
    graph.nodes += inner.node
    graph.weights += inner.initializer
    return [output.name for output in inner.output]


def _note_fitted_cells(step: Any, features: Features) -> None:
    """Far from these, such a step gives one answer to everything, which verifies nothing."""
    members = [*getattr(step, "estimators_", ()), getattr(step, "estimator_", None)]
    members += [fold.estimator for fold in getattr(step, "calibrated_classifiers_", ())]
    subsets = getattr(step, "estimators_features_", ())  # Each member of a bagging has its own.
    for member, subset in itertools.zip_longest(members, subsets):
        if isinstance(member, BaseEstimator):
            read = features.items if subset is None else [features.items[i] for i in subset]
            _note_fitted_cells(member, Features(read))
    for name in vars(step).keys() & _FITTED_ROWS:
        rows = getattr(step, name)
        if isinstance(rows, np.ndarray):
            for feature, cells in zip(features.items, rows.T, strict=False):
                if feature.origin and np.isfinite(cells).all():
                    raw = feature.origin.to_raw(cells.astype(float))
                    feature.origin.column.fitted_cells.append(raw)


def convert_step(graph: Graph, step: Any, features: Features) -> Features:
    """Only in doubles, since a tree or a bin after it would magnify float32's rounding."""
    graph.has_skl2onnx_step = True
    _note_fitted_cells(step, features)
    model, width = _convert(step, len(features.items), in_doubles=True)
    output = _splice(graph, model, graph.matrix(features.items))[-1]
    matrix = graph.add("Reshape", graph.to_double(output), [-1, width])
    is_sparse = getattr(step, "encode", None) == "onehot"  # A KBinsDiscretizer's default.
    return Features(graph.features_of(matrix, [None] * width), is_sparse)


def convert_estimator(graph: Graph, estimator: Any, features: Features, in_doubles: bool) -> Answer:
    _note_fitted_cells(estimator, features)
    if is_classifier(estimator) and estimator.classes_.dtype.kind != "i":
        estimator = _with_numbered_classes(estimator)
    if isinstance(estimator, VotingClassifier):
        # skl2onnx refuses the default, which changes only transform().
        estimator = copy.copy(estimator).set_params(flatten_transform=False)
    try:
        model, width = _convert(estimator, len(features.items), in_doubles)
    except StageError:  # Many converters have no form in doubles.
        model, width = _convert(estimator, len(features.items), in_doubles=False)
    _refuse_hidden_jumps(estimator, model)
    outputs = _splice(graph, model, graph.matrix(features.items))
    has_probabilities = hasattr(estimator, "predict_proba")
    if is_classifier(estimator) and not has_probabilities:
        labels = graph.add("Reshape", graph.add("Cast", outputs[0], to=TensorProto.INT64), [-1, 1])
        matrix = graph.add("Equal", labels, estimator.classes_.astype(np.int64))
    else:
        matrix = graph.add("Reshape", outputs[-1], [-1, width])
    label = graph.add("Reshape", outputs[0], [-1]) if has_probabilities else ""
    return Answer(
        graph.to_double(matrix), features.items, _splits(model), label, is_by_skl2onnx=True
    )


def _refuse_hidden_jumps(estimator: Any, model: onnx.ModelProto) -> None:
    """Trees and neighbours magnify rounding, on rows that can be made up only for their input."""
    if any(node.input[0] != _INPUT for node in _forests(model)):
        raise no_converter(estimator, ", whose trees read what its other parts compute")
    has_pipeline = any(isinstance(part, Pipeline) for part in estimator.get_params().values())
    if has_pipeline and any(node.op_type == "TopK" for node in model.graph.node):
        raise no_converter(estimator, ", which holds both a Pipeline and nearest neighbours")


def _forests(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    return [node for node in model.graph.node if node.op_type.startswith("TreeEnsemble")]


def _with_numbered_classes(classifier: Any) -> Any:
    """Some classifiers compute `classes_`, and so keep their own."""
    if "classes_" not in vars(classifier) or hasattr(classifier, "predict_proba"):
        return classifier
    numbered = copy.copy(classifier)
    numbered.classes_ = np.arange(len(classifier.classes_))
    return numbered


def _splits(model: onnx.ModelProto) -> Splits:
    """Those of its trees, each as a tree by itself."""
    features, thresholds = [], []
    for node in _forests(model):
        attributes = {entry.name: entry for entry in node.attribute}
        for place, mode in enumerate(attributes["nodes_modes"].strings):
            if mode != b"LEAF" and "nodes_values" in attributes:
                features.append(attributes["nodes_featureids"].ints[place])
                thresholds.append(attributes["nodes_values"].floats[place])
    ends = np.full(len(features), -1)
    return Splits(np.arange(len(ends)), np.array(features, int), np.array(thresholds), ends, ends)
