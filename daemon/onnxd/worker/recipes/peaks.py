"""Measure the largest finite magnitude that each float32 value of a graph reaches."""

import itertools
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx.helper import make_node

from onnxd.messages import DECODER, ENCODER
from onnxd.runtime.cache import encode_prompt
from onnxd.runtime.session import Model
from onnxd.worker import sessions
from onnxd.worker.graph.watch import open_watching
from onnxd.worker.reference.probes import Reference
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
    """Asks the runtime, since onnx cannot infer types for the runtime's contributed operators."""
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


def _generator_graph_feeds(model: Model, feeds: Values, bundle_folder: Path) -> Values:
    """Turn a generator's prompt and answer into the feeds of one run of its encoder or decoder."""
    if model.inputs == ["prompt"]:
        return {"prompt": feeds["prompt"]}
    has_encoder = "start" in feeds
    ids = np.hstack([feeds["start"] if has_encoder else feeds["prompt"], feeds["answer"]])
    known = {
        "input_ids": ids,
        "attention_mask": np.ones_like(ids),
        "position_ids": np.arange(ids.size)[None],
    }
    if has_encoder:
        known |= encode_prompt(sessions.open_plain(bundle_folder / ENCODER), feeds["prompt"])
    graph_feeds = {}
    for port in model.input_ports:
        if port.name in known:
            graph_feeds[port.name] = known[port.name]
        else:  # The key-value cache, which starts empty.
            _, heads, _, head_size = port.shape
            graph_feeds[port.name] = np.zeros((1, heads, 0, head_size), np.float32)
    return graph_feeds


def _rounds_of_feeds() -> Iterator[list[Values]]:
    """Each round has a made-up probe and a real batch, so that a time limit cuts off both alike."""
    made_up = [probe.feeds for probe in Reference.load().probes]
    made_up.sort(key=lambda feeds: sum(map(np.size, feeds.values())))
    real = (batch.feeds for batch in read_batches("tune"))
    for pair in itertools.zip_longest(made_up, real):
        yield [feeds for feeds in pair if feeds is not None]


def activation_peaks(
    path: Path, libraries: tuple[str, ...], bundle_folder: Path
) -> dict[str, float]:
    """By name, for the graph at `path`. `bundle_folder` holds the model's other graphs."""
    proto = onnx.load(path, load_external_data=False)
    names = _float32_names(proto, path, libraries)
    _add_peak_nodes(proto.graph, names)
    model = open_watching(path, map(_peak_name, names), libraries, model=proto)

    is_generator = (bundle_folder / DECODER).exists()
    peaks = dict.fromkeys(names, 0.0)
    deadline = time.monotonic() + _TIME_LIMIT_SECONDS
    for round_feeds in _rounds_of_feeds():
        for feeds in round_feeds:
            if is_generator:
                feeds = _generator_graph_feeds(model, feeds, bundle_folder)
            outputs = model.run(feeds)
            for name in names:
                peaks[name] = max(peaks[name], float(outputs[_peak_name(name)]))
        if time.monotonic() > deadline:
            break
    return peaks
