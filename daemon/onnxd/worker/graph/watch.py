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
    """Open `graph` with the values in `names` as extra outputs.

    A caller that has edited the graph passes it as `model`, loaded without its external data.
    """
    model = model or onnx.load(graph, load_external_data=False)
    outputs = {value.name for value in model.graph.output}
    model.graph.output.extend(
        onnx.ValueInfoProto(name=name) for name in names if name not in outputs
    )
    # Saved beside the original, so that the paths to its external data stay valid.
    scratch = graph.with_name("watched.onnx")
    try:
        onnx.save(model, scratch)
        del model
        options = ort.SessionOptions()
        # Run nodes in file order, so that a value is freed right after the nodes that reduce it.
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
        session = Session(optimization=level, libraries=libraries)
        return sessions.open_model(
            scratch, sessions.without_spinning(session), runtime.OpenOptions(native=options)
        )
    finally:
        scratch.unlink()
