"""Measure each layer's error, by quantizing a few layers at a time and scoring the outputs."""

import math
import pkgutil
import shutil
import time
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from onnxd.messages import WORK, MeasureSensitivity, Sensitivity
from onnxd.worker import sessions, tasks
from onnxd.worker.evaluate.score import Score
from onnxd.worker.graph import storage
from onnxd.worker.graph.editing import tidy
from onnxd.worker.recipes import find_recipe
from onnxd.worker.recipes.quantizer import TARGET_GROUP_COUNT, Layer, Quantizer
from onnxd.worker.reference.probes import Run, load_rules
from onnxd.worker.samples.batches import Batch
from onnxd.worker.values import Values

_FOLDER = Path(WORK, "sensitivity")


@dataclass(frozen=True)
class _Group:
    """Layers of one graph that are quantized and scored together."""

    graph: str
    # The layers' indices within the graph, and the model-wide number of the graph's first layer.
    indices: list[int]
    first_layer: int


def measure(request: MeasureSensitivity) -> Sensitivity:
    quantizer_class = pkgutil.resolve_name(f"{__package__}.{find_recipe(request.recipe).quantizer}")
    quantizer: Quantizer = quantizer_class(request)
    rules = load_rules()
    task = tasks.load(rules.task)

    def open_variant() -> Run:
        model = sessions.open_plain(_FOLDER / request.bundle.entry, request.bundle.libraries)
        run = task.drive(model)
        return lambda feeds: run(task.at_once(feeds))

    _FOLDER.mkdir(exist_ok=True)
    layers_by_graph = _prepare_graphs(quantizer, request)
    layers = [layer for graph_layers in layers_by_graph.values() for layer in graph_layers]
    groups = _group_layers(layers_by_graph)
    references = _float_outputs(quantizer, open_variant(), len(groups))

    errors = [0.0] * len(layers)
    for group in groups:
        _write_variant(quantizer, group)
        run = open_variant()
        outputs = ((batch, expected, run(batch.feeds)) for batch, expected in references)
        harm = Score(rules, request.bounds).over(outputs).harm
        for index in group.indices:
            errors[group.first_layer + index] = harm / len(group.indices)
        _restore_float(group.graph)
    shutil.rmtree(_FOLDER)

    total_work = sum(layer.work for layer in layers)
    shares = [layer.work / total_work if layer.worth_quantizing else 0 for layer in layers]
    first_convolution = sum(not layer.is_convolution for layer in layers)
    return Sensitivity(tuple(errors), tuple(shares), first_convolution)


def _float_path(graph: str) -> Path:
    return _FOLDER / f"float-{graph}"


def _restore_float(graph: str) -> None:
    shutil.copyfile(_float_path(graph), _FOLDER / graph)


def _prepare_graphs(quantizer: Quantizer, request: MeasureSensitivity) -> dict[str, list[Layer]]:
    """Save each graph in float32, ready to be quantized. Return the layers of each."""
    layers_by_graph = {}
    for graph in request.bundle.rewritable:
        model = storage.load(request.bundle, graph)
        layers_by_graph[graph] = quantizer.prepare(model, Path(request.bundle.folder, graph))
        # Every variant reads its float32 weights from this file, so it is quick to write and open.
        ir.save(tidy(model), _float_path(graph), external_data=f"{graph}.weights")
        _restore_float(graph)
    return layers_by_graph


def _group_layers(layers_by_graph: dict[str, list[Layer]]) -> list[_Group]:
    layer_count = sum(map(len, layers_by_graph.values()))
    group_size = math.ceil(layer_count / TARGET_GROUP_COUNT)
    groups, first_layer = [], 0
    for graph, layers in layers_by_graph.items():
        indices_by_kind: dict[Hashable, list[int]] = defaultdict(list)
        for index, layer in enumerate(layers):
            if layer.worth_quantizing:
                indices_by_kind[layer.kind].append(index)
        for indices in indices_by_kind.values():
            for start in range(0, len(indices), group_size):
                groups.append(_Group(graph, indices[start : start + group_size], first_layer))
        first_layer += len(layers)
    return groups


def _float_outputs(quantizer: Quantizer, run: Run, group_count: int) -> list[tuple[Batch, Values]]:
    """As many batches as the time allows, and at least one, each with its float32 outputs."""
    references, run_seconds = [], []
    for batch in quantizer.batches():
        began = time.monotonic()
        references.append((batch, run(batch.feeds)))
        run_seconds.append(time.monotonic() - began)
        if quantizer.has_enough_batches(run_seconds, group_count):
            break
    return references


def _write_variant(quantizer: Quantizer, group: _Group) -> None:
    model = ir.load(_float_path(group.graph))
    quantizer.quantize(model, group.graph, group.indices)
    ir.save(tidy(model), _FOLDER / group.graph)
