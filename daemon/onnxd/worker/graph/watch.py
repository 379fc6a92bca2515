"""Run a graph with some of its inner values among its outputs."""

from collections.abc import Iterable
from pathlib import Path

import onnx
import onnxruntime as ort

from onnxd import runtime
from onnxd.messages import Level, Session
from onnxd.worker import sessions


def open_watching(
    graph: Path,
    names: Iterable[str],
    libraries: tuple[str, ...],
    level: Level = "disabled",
    model: onnx.ModelProto | None = None,
) -> runtime.Model:
    """`model` is `graph`, loaded without its external data, if the caller has added to it."""
    model = model or onnx.load(graph, load_external_data=False)
    known = {value.name for value in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in known)
    scratch = graph.with_name("watched.onnx")  # Beside it, to find its external data.
    try:
        onnx.save(model, scratch)
        del model
        options = ort.SessionOptions()
        # As written, so that a value that is only summarized is freed at once.
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
        session = Session(optimization=level, libraries=libraries)
        return sessions.open_model(
            scratch, sessions.without_spinning(session), runtime.OpenOptions(native=options)
        )
    finally:
        scratch.unlink()
