"""Run doubtful rows of an int8 graph again in float32, inside the same graph.

A row is doubtful if its decision is close, or if it lies outside what static scales were calibrated
on. It is all one graph with an `If`, so that every consumer gets the same answers.
"""

import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxd.catalog.recipes import RECIPES
from onnxd.messages import WORK, Build, Session
from onnxd.worker import sessions, values
from onnxd.worker.graph import editing
from onnxd.worker.graph.editing import Builder
from onnxd.worker.graph.watch import open_watching
from onnxd.worker.recipes import NothingToDoError, Rewritten, modernize
from onnxd.worker.recipes.clipping import Readings, reduce, static_activations
from onnxd.worker.recipes.float_branch import add_branch, narrow_weights
from onnxd.worker.recipes.margins import Margins
from onnxd.worker.reference.probes import Run, load_rules
from onnxd.worker.reference.tolerance import relative_error
from onnxd.worker.samples.batches import Batch, read_batches
from onnxd.worker.values import Array, Values

_FOLDER = Path(WORK, "recheck")
_MIN_OPSET = 13
# int8 may move close calls further than clear ones, so they are measured separately. They are the
# closest quarter of the decisions, and at least 8.
_CLOSE_SHARE, _MIN_CLOSE_CALLS = 0.25, 8
# The share of rechecked rows is counted on about this many rows that calibration has not seen.
_COUNTED_ROWS = 100
# float16 weights are kept if their error is below this share of int8's, on so many batches.
_MAX_FLOAT16_ERROR_SHARE, _FLOAT16_BATCHES = 0.1, 3


@dataclass(frozen=True)
class _Observations:
    """What the int8 graph does on the samples. It is kept, since several candidates need it."""

    # As [rows, signals]: the readings of clipping, and then the margin if the task has one.
    tuning: Array
    unseen: Array
    shifts: Array
    origin: float
    float16_passes: bool


def recheck(model: ir.Model, request: Build) -> Rewritten:
    """Add the float32 branch, and the signals that choose its rows.

    A decision is close if its margin is within `room` times int8's usual shift. With `room` at 0,
    only clipping counts.
    """
    assert request.float_bundle
    by_row, room = request.settings["by_row"], request.settings["room"]
    exact = ir.load(request.float_bundle.main)
    opset = max(model.opset_imports[""], _MIN_OPSET)
    model, exact = modernize(model, opset), modernize(exact, opset)
    shapes, example = _first_run(model, request)
    end = ir.node("Identity", [model.graph.outputs[0]])
    model.graph.append(end)
    add = Builder(end)
    readings, margins = Readings(model.graph, add, shapes, by_row), Margins(load_rules(), example)
    if not readings.count and not (margins and room):
        raise NothingToDoError("it has no static scale, and no margin to check")
    # The margin is negated, so that every signal grows with the doubt.
    negated = [add("Neg", margins.add_nodes(add, by_row))] if margins else []
    signals = add("Concat", *readings.columns, *negated, axis=1)

    cache = _FOLDER / f"{Path(request.bundle.folder).name}.npz"
    if not cache.exists():
        values.save(cache, vars(_observe(model, signals, margins, request)))
    seen = _Observations(**values.load(cache))
    limits = readings.limits(seen.tuning[:, : readings.count])
    margin = None
    if margins:
        margin = seen.origin + room * _usual_shift(seen.shifts) if room else None
        limits = np.r_[limits, np.finfo(np.float32).max if margin is None else -margin]
    is_out = add("Cast", add("Greater", signals, limits.astype(np.float32)), to=ir.DataType.FLOAT)
    has_float16 = seen.float16_passes and not request.settings.get("keeps_float32")
    if has_float16:
        narrow_weights(exact.graph)
    add_branch(model, exact, add, reduce(add, "ReduceSum", is_out, [1]), by_row)
    _keep_sums_apart(model.graph)
    rechecked = (seen.unseen > limits).any(1)
    return model, {
        "recheck_margin": margin,
        "recheck_share": float(rechecked.mean()),
        "recheck_samples": len(seen.unseen),
        "float16_weights": has_float16,
    }


def _usual_shift(pairs: Array) -> float:
    """The root mean square of all shifts or of the close calls', or half of the largest of those.

    A transformer's shifts have a long tail: a few close calls move ten times as far as is usual.
    """
    leads, shifts = pairs[np.isfinite(pairs).all(1)].T
    if not shifts.size:
        return 0
    squares = np.square(shifts[np.argsort(leads)])
    close_calls = max(int(len(squares) * _CLOSE_SHARE), _MIN_CLOSE_CALLS)
    close = squares[:close_calls]
    return float(np.sqrt(max(squares.mean(), close.mean(), close.max() / 4)))


def _first_run(model: ir.Model, request: Build) -> tuple[dict[str, tuple[int, ...]], Values]:
    """The shapes of the inputs and the static activations, which a graph need not declare."""
    names = [value.name or "" for value in static_activations(model.graph)]
    feeds = next(read_batches("tune")).feeds
    outputs = open_watching(request.bundle.main, names, request.bundle.libraries).run(feeds)
    return {name: np.shape(array) for name, array in (feeds | outputs).items()}, outputs


def _open(model: ir.Model, name: str, request: Build) -> Run:
    editing.save(editing.tidy(model.clone()), path := _FOLDER / "graphs" / name)
    return _run_of(path, request)


def _run_of(path: Path, request: Build) -> Run:
    session = RECIPES["int8"].session.applied_to(Session(libraries=request.bundle.libraries))
    return sessions.open_model(path, sessions.without_spinning(session)).run


def _observe(model: ir.Model, signals: ir.Value, margins: Margins, request: Build) -> _Observations:
    assert request.float_bundle
    signals.name, signals.dtype = "onnxd_signals", ir.DataType.FLOAT
    model.graph.outputs.append(signals)
    run = _open(model, "int8.onnx", request)
    model.graph.outputs.pop()
    tuning = list(read_batches("tune"))
    rounded = [run(batch.feeds) for batch in tuning]
    unseen_signals, rows = [], 0
    for batch in read_batches("judge"):
        unseen_signals.append(run(batch.feeds)[signals.name])
        if (rows := rows + batch.rows) >= _COUNTED_ROWS:
            break
    tuning_signals = [outputs.pop(signals.name) for outputs in rounded]

    run = _run_of(request.float_bundle.main, request)
    exact = [run(batch.feeds) for batch in (tuning if margins else tuning[:_FLOAT16_BATCHES])]
    shifts = [
        margins.shifts(b.feeds, float_outputs, int8_outputs)
        for b, float_outputs, int8_outputs in zip(tuning, exact, rounded, strict=False)
    ]
    narrow = ir.load(request.float_bundle.main)
    narrow_weights(narrow.graph)
    run = _open(narrow, "float16.onnx", request)
    passes = _is_negligible(run, tuning[:_FLOAT16_BATCHES], exact, rounded)
    shutil.rmtree(_FOLDER / "graphs")
    return _Observations(
        np.nan_to_num(np.concatenate(tuning_signals), nan=-np.inf),
        np.concatenate(unseen_signals),
        np.concatenate(shifts),
        margins.origin(tuning, [-batch_signals[:, -1] for batch_signals in tuning_signals]),
        passes,
    )


def _is_negligible(run: Run, batches: list[Batch], exact: list[Values], int8: list[Values]) -> bool:
    """Whether the error of `run` is far below that of int8."""
    errors = np.zeros(2)
    for batch, expected, rounded in zip(batches, exact, int8, strict=False):
        for column, outputs in enumerate((run(batch.feeds), rounded)):
            for name, array in expected.items():
                is_comparable = np.shape(array) == np.shape(outputs[name])
                if is_comparable and values.is_float(np.asarray(array)):
                    errors[column] += relative_error(array, outputs[name])
    return bool(errors[0] <= _MAX_FLOAT16_ERROR_SHARE * errors[1])


def _keep_sums_apart(graph: ir.Graph) -> None:
    """Turn each Add before a layer norm into a Sum, so that the runtime does not fuse the two.

    The fused operator is slower.
    """
    for node in graph.all_nodes():
        is_norm = node.op_type == "LayerNormalization"
        if is_norm and (total := editing.producer(node.inputs[0], "Add")):
            total.op_type = "Sum"
