"""The largest finite magnitude of every float32 value, in the float32 run."""

import itertools
import time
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

_SECONDS = 6
_PREFIX = "onnxd_peak/"


def finite_peak(array: Array) -> float:
    return float(np.abs(array).max(where=np.isfinite(array), initial=0))


def _peak_of(name: str) -> list[onnx.NodeProto]:
    infinite, finite, size = (f"{_PREFIX}{part}/{name}" for part in ("infinite", "finite", "size"))
    return [
        make_node("IsInf", [name], [infinite]),
        make_node("Where", [infinite, f"{_PREFIX}zero", name], [finite]),
        make_node("Abs", [finite], [size]),
        make_node("ReduceMax", [size], [f"{_PREFIX}max/{name}"], keepdims=0),
    ]


def _in_one_run(model: Model, feeds: Values, folder: Path) -> Values:
    """A generator's prompt and answer, as inputs of its encoder or of its decoder."""
    if model.inputs == ["prompt"]:
        return {"prompt": feeds["prompt"]}
    ids = np.hstack([feeds["start" if "start" in feeds else "prompt"], feeds["answer"]])
    made = {
        "input_ids": ids,
        "attention_mask": ids * 0 + 1,
        "position_ids": np.arange(ids.size)[None],
    }
    if "start" in feeds:
        made |= encode_prompt(sessions.open_plain(folder / ENCODER), feeds["prompt"])
    return {
        port.name: made[port.name]
        if port.name in made
        else np.zeros((1, port.shape[1], 0, port.shape[3]), "f")
        for port in model.input_ports
    }


def activation_peaks(graph: Path, libraries: tuple[str, ...], folder: Path) -> dict[str, float]:
    """`folder` holds the rest of its bundle."""
    model = onnx.load(graph, load_external_data=False)
    names = [name for node in model.graph.node for name in node.output if name]
    # Only the runtime knows the types that its own operators give.
    typed = open_watching(graph, names, libraries)
    ports = [*typed.input_ports, *typed.output_ports]
    floats = {port.name for port in ports if port.type == "tensor(float)"}
    nodes = [
        node for port in model.graph.input if port.name in floats for node in _peak_of(port.name)
    ]
    for node in model.graph.node:
        nodes += [node, *(added for n in node.output if n in floats for added in _peak_of(n))]
    del typed, ports, model.graph.node[:]
    model.graph.node.extend(nodes)
    model.graph.initializer.append(
        onnx.numpy_helper.from_array(np.zeros((), "f"), f"{_PREFIX}zero")
    )
    watched = open_watching(graph, (f"{_PREFIX}max/{n}" for n in floats), libraries, model=model)

    # Real samples alternate with made-up probes, so that the time limit starves neither.
    made_up = sorted(
        (probe.feeds for probe in Reference.load().probes),
        key=lambda feeds: sum(map(np.size, feeds.values())),
    )
    generates = (folder / DECODER).exists()
    real = (batch.feeds for batch in read_batches("tune"))
    peaks, end = dict.fromkeys(floats, 0.0), time.monotonic() + _SECONDS
    for pair in itertools.zip_longest(made_up, real):
        for feeds in pair:
            feeds = _in_one_run(watched, feeds, folder) if feeds and generates else feeds
            outputs = watched.run(feeds) if feeds is not None else {}
            for name in floats if outputs else ():
                peaks[name] = max(peaks[name], float(outputs[f"{_PREFIX}max/{name}"]))
        if time.monotonic() > end:
            break
    return peaks
