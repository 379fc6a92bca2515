"""Run doubtful rows of an int8 graph again in float32, inside the same graph.

A row is doubtful if its decision is close, or if it lies outside what static scales were calibrated
on. It is all one graph with an `If`, so that every consumer gets the same answers.
"""

import shutil
from itertools import islice
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxd.catalog.recipes import RECIPES
from onnxd.messages import WORK, Build, Session
from onnxd.worker import sessions, values
from onnxd.worker.evaluate.guard import Guard
from onnxd.worker.evaluate.margins import Margins
from onnxd.worker.evaluate.rehearsal import MARGIN
from onnxd.worker.graph import editing
from onnxd.worker.graph.editing import Builder, reduce
from onnxd.worker.graph.watch import open_watching
from onnxd.worker.recipes import NothingToDoError, Rewritten, modernize
from onnxd.worker.recipes.float_branch import add_branch, narrow_weights
from onnxd.worker.recipes.margins import add_margins
from onnxd.worker.recipes.range_guard import Readings, first_convolution_result, static_activations
from onnxd.worker.reference.probes import load_rules
from onnxd.worker.reference.tolerance import relative_error
from onnxd.worker.samples.batches import read_batches
from onnxd.worker.values import Values

_FOLDER = Path(WORK, "recheck")
_MIN_OPSET = 13
# float16 weights are kept if their error is below this share of int8's, on so many batches.
_MAX_FLOAT16_ERROR_SHARE, _FLOAT16_BATCHES = 0.1, 3


def watch(model: ir.Model, request: Build) -> Rewritten:
    """Make outputs of the signals that choose the rows, whose limits a rehearsal sets."""
    add = _prepare(model)
    for name, signal in _add_signals(add, request).items():
        signal.name, signal.dtype = name, ir.DataType.FLOAT
        model.graph.outputs.append(signal)
    _keep_sums_apart(model.graph)
    return model, {}


def recheck(model: ir.Model, request: Build) -> Rewritten:
    """Add the float32 branch, for the rows past one of the `limits` or within the `margin`."""
    settings = request.settings
    add = _prepare(model)
    guard = Guard(settings["limits"], settings["worst"], settings["widening"])
    doubts = _add_doubts(add, _add_signals(add, request), guard, settings["margin"])
    exact, has_float16 = _float_model(request, model.opset_imports[""])
    add_branch(model, exact, add, doubts, settings["by_row"])
    _keep_sums_apart(model.graph)
    return model, {"float16_weights": has_float16}


def _add_doubts(
    add: Builder, signals: dict[str, ir.Value], guard: Guard, margin: float | None
) -> ir.Value:
    """How many reasons each row has to run again."""
    columns = [signals[name] for name in guard.limits]
    limits = [limit for limits in guard.limits.values() for limit in limits]
    if margin is not None:
        # Leads are negated, so that every column grows with the doubt.
        if columns:
            readings, (starts, slopes) = add("Concat", *columns, axis=1), guard.ramps()
            rises = add("Relu", add("Mul", add("Sub", readings, starts), slopes))
            columns = [readings, add("Sub", add("Mul", rises, rises), signals[MARGIN])]
            limits += [-margin] * len(starts)
        columns.append(add("Neg", signals[MARGIN]))
        limits.append(-margin)
    is_out = add("Greater", add("Concat", *columns, axis=1), np.array(limits, np.float32))
    return reduce(add, "ReduceSum", add("Cast", is_out, to=ir.DataType.FLOAT), [1])


def _prepare(model: ir.Model) -> Builder:
    """Raise the model's opset if need be, and return a builder that adds nodes at its end."""
    graph = modernize(model, _MIN_OPSET).graph
    graph.append(end := ir.node("Identity", [graph.outputs[0]]))
    return Builder(end)


def _add_signals(add: Builder, request: Build) -> dict[str, ir.Value]:
    by_row = request.settings["by_row"]
    shapes, example = _first_run(add.graph, request)
    signals = Readings(add, shapes, by_row).add_all()
    if margins := Margins(load_rules(), example):
        signals[MARGIN] = add_margins(add, margins, by_row)
    if not signals:
        raise NothingToDoError("it has no static scale, and no margin to check")
    return signals


def _first_run(graph: ir.Graph, request: Build) -> tuple[dict[str, tuple[int, ...]], Values]:
    """The shapes of the inputs and of what may be watched, which a graph need not declare."""
    watchable = (*static_activations(graph), first_convolution_result(graph))
    names = [value.name or "" for value in watchable if value]
    feeds = next(read_batches("tune")).feeds
    outputs = open_watching(request.bundle.main, names, request.bundle.libraries).run(feeds)
    return {name: np.shape(array) for name, array in (feeds | outputs).items()}, outputs


def _tuning_outputs(path: Path, request: Build) -> list[Values]:
    session = RECIPES["int8"].session.applied_to(Session(libraries=request.bundle.libraries))
    model = sessions.open_model(path, sessions.without_spinning(session))
    return [model.run(batch.feeds) for batch in islice(read_batches("tune"), _FLOAT16_BATCHES)]


def _float_model(request: Build, opset: int) -> tuple[ir.Model, bool]:
    """The model for the branch, and whether its weights are stored in 16 bits."""
    assert request.float_bundle
    path = request.float_bundle.main
    if not request.settings.get("keeps_float32"):
        narrow = modernize(ir.load(path), opset)
        narrow_weights(narrow.graph)
        if _has_negligible_error(narrow, path, request):
            return narrow, True
    return modernize(ir.load(path), opset), False


def _has_negligible_error(narrow: ir.Model, exact_path: Path, request: Build) -> bool:
    """Whether the error of float weights in 16 bits is far below that of int8."""
    editing.save(editing.tidy(narrow), narrow_path := _FOLDER / "float16.onnx")
    paths = exact_path, narrow_path, request.bundle.main
    exact, *others = (_tuning_outputs(path, request) for path in paths)
    shutil.rmtree(_FOLDER)
    float16_error, int8_error = (_total_error(exact, outputs) for outputs in others)
    return float16_error <= _MAX_FLOAT16_ERROR_SHARE * int8_error


def _total_error(exact: list[Values], rounded: list[Values]) -> float:
    return sum(
        relative_error(array, outputs[name])
        for expected, outputs in zip(exact, rounded, strict=True)
        for name, array in expected.items()
        if np.shape(array) == np.shape(outputs[name]) and values.is_float(np.asarray(array))
    )


def _keep_sums_apart(graph: ir.Graph) -> None:
    """Turn each Add before a layer norm into a Sum, so that the runtime does not fuse the two.

    The fused operator is slower.
    """
    for node in graph.all_nodes():
        is_norm = node.op_type == "LayerNormalization"
        if is_norm and (total := editing.producer(node.inputs[0], "Add")):
            total.op_type = "Sum"
