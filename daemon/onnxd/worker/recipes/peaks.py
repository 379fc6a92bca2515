"""Measure the largest finite magnitude that each float32 value of a graph reaches."""

import itertools
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx.helper import make_node

from onnxd.messages import Bundle
from onnxd.runtime.session import Model
from onnxd.worker import sessions, tasks
from onnxd.worker.graph.watch import open_watching
from onnxd.worker.reference.probes import Reference, load_rules
from onnxd.worker.samples.batches import read_batches
from onnxd.worker.values import Array, Values

_TIME_LIMIT_SECONDS = 6
_PREFIX = "onnxd_peak/"
_ZERO = f"{_PREFIX}zero"


def finite_peak(array: Array) -> float:
    return float(np.abs(array).max(where=np.isfinite(array), initial=0))


def _peak_name(name: str) -> str:
    return f"{_PREFIX}max/{name}"


def _peak_nodes(name: str) -> list[onnx.NodeProto]:
    """Nodes that compute the value's peak inside the graph, so that the value need not be kept."""
    is_infinite = f"{_PREFIX}infinite/{name}"
    finite = f"{_PREFIX}finite/{name}"
    magnitude = f"{_PREFIX}magnitude/{name}"
    return [
        make_node("IsInf", [name], [is_infinite]),
        make_node("Where", [is_infinite, _ZERO, name], [finite]),
        make_node("Abs", [finite], [magnitude]),
        make_node("ReduceMax", [magnitude], [_peak_name(name)], keepdims=0),
    ]


def _float32_names(model: onnx.ModelProto, path: Path, libraries: tuple[str, ...]) -> set[str]:
    """The float32 values' names, from the runtime: onnx cannot type its contrib operators."""
    names = [name for node in model.graph.node for name in node.output if name]
    watched = open_watching(path, names, libraries)
    ports = [*watched.input_ports, *watched.output_ports]
    return {port.name for port in ports if port.type == "tensor(float)"}


def _add_peak_nodes(graph: onnx.GraphProto, names: set[str]) -> None:
    nodes = []
    for port in graph.input:
        if port.name in names:
            nodes += _peak_nodes(port.name)
    for node in graph.node:
        nodes.append(node)
        for output in node.output:
            if output in names:
                nodes += _peak_nodes(output)
    del graph.node[:]
    graph.node.extend(nodes)
    graph.initializer.append(onnx.numpy_helper.from_array(np.zeros((), np.float32), _ZERO))


def _rounds_of_feeds() -> Iterator[list[Values]]:
    """Each round has a made-up probe and a real batch, so that a time limit cuts off both alike."""
    made_up = [probe.feeds for probe in Reference.load().probes]
    made_up.sort(key=lambda feeds: sum(map(np.size, feeds.values())))
    real = (batch.feeds for batch in read_batches("tune"))
    for pair in itertools.zip_longest(made_up, real):
        yield [feeds for feeds in pair if feeds is not None]


def activation_peaks(path: Path, bundle: Bundle) -> dict[str, float]:
    """Each float32 value's peak in the graph at `path`. Other graphs are read from `bundle`."""
    proto = onnx.load(path, load_external_data=False)
    names = _float32_names(proto, path, bundle.libraries)
    _add_peak_nodes(proto.graph, names)
    model = open_watching(path, map(_peak_name, names), bundle.libraries, model=proto)
    task = tasks.load(load_rules().task)

    def open_graph(graph: str) -> Model:
        return sessions.open_plain(Path(bundle.folder, graph), bundle.libraries)

    peaks = dict.fromkeys(names, 0.0)
    deadline = time.monotonic() + _TIME_LIMIT_SECONDS
    for round_feeds in _rounds_of_feeds():
        for feeds in round_feeds:
            outputs = model.run(task.graph_feeds(model, feeds, open_graph))
            for name in names:
                peaks[name] = max(peaks[name], float(outputs[_peak_name(name)]))
        if time.monotonic() > deadline:
            break
    return peaks
