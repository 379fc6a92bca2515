"""Open graphs through the same code that is published as run.py."""

import functools
import platform
from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

from onnxd import runtime
from onnxd.messages import VERSION, Session


def open_model(path: Path | str, session: Session, options: Any = None) -> runtime.Model:
    model = runtime.Model(Path(path), asdict(session), options=options)
    model.root = Path(VERSION)
    return model


def gpu_of(session: Session) -> runtime.Gpu:
    return runtime.Gpu(runtime.device_id(asdict(session)))


def without_spinning(session: Session) -> Session:
    """The same, with threads that stop spinning when a run ends: for alternating with others."""
    return replace(session, config=session.config | {"session.force_spinning_stop": "1"})


def open_plain(path: Path | str, libraries: tuple[str, ...] = ()) -> runtime.Model:
    """The graph exactly as written, on the CPU, with its weights left on disk where it can."""
    config = {"session.disable_prepacking": "1"}
    return open_model(
        path, without_spinning(Session(optimization="disabled", config=config, libraries=libraries))
    )


def recording_placement() -> Any:
    options = ort.SessionOptions()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    return options


def placement(model: runtime.Model) -> dict[str, int]:
    """How many nodes each provider took, in a model opened with `recording_placement()`."""
    nodes: Counter[str] = Counter()
    for part in model.session.get_provider_graph_assignment_info():
        nodes[part.ep_name] += len(part.get_nodes())
    return dict(nodes)


def _loads(opset: int, ir_version: int) -> bool:
    header = f'<ir_version: {ir_version}, opset_import: ["": {opset}]>'
    try:
        model = onnx.parser.parse_model(header + "g (float x) => (float y) {y = Abs(x)}")
        ort.InferenceSession(model.SerializeToString(), providers=[runtime.CPU])
    except Exception:
        return False
    return True


@functools.cache
def runtime_limits() -> tuple[int, int]:
    """The newest opset and IR version that the runtime loads; the onnx package runs ahead."""
    opset = next(n for n in range(onnx.defs.onnx_opset_version(), 0, -1) if _loads(n, 8))
    return opset, next(n for n in range(onnx.IR_VERSION, 0, -1) if _loads(opset, n))


def versions() -> dict[str, str]:
    return {
        "python": platform.python_version(),
        "numpy": np.__version__,
        "onnxruntime": ort.__version__,
    }
