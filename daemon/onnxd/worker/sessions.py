"""Open graphs through the same runtime that each version gets a copy of."""

import functools
import platform
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

from onnxd import runtime
from onnxd.messages import VERSION, Session
from onnxd.runtime import OpenOptions
from onnxd.runtime.cuda import device_id
from onnxd.runtime.cuda_driver import Gpu
from onnxd.runtime.loading import task_classes
from onnxd.runtime.settings import TaskSettings


def open_model(
    path: Path | str, session: Session, options: OpenOptions | None = None
) -> runtime.Model:
    return runtime.Model(Path(path), asdict(session), root=Path(VERSION), options=options)


def open_method(task: str, path: Path, session: Session, settings: TaskSettings) -> Any:
    """The task's model, with its method."""
    model_class, _ = task_classes(task)
    return model_class(path, asdict(session), root=Path(VERSION), settings=settings)


def gpu_of(session: Session) -> Gpu:
    return Gpu(device_id(asdict(session)))


def without_spinning(session: Session) -> Session:
    """The same, with threads that stop spinning when a run ends: for alternating with others."""
    return replace(session, config=session.config | {"session.force_spinning_stop": "1"})


def plain_session(libraries: tuple[str, ...] = ()) -> Session:
    """For a graph exactly as written, on the CPU, with its weights left on disk where it can."""
    config = {"session.disable_prepacking": "1"}
    return without_spinning(Session(optimization="disabled", config=config, libraries=libraries))


def open_plain(path: Path | str, libraries: tuple[str, ...] = ()) -> runtime.Model:
    return open_model(path, plain_session(libraries))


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
