"""Which engine runs each provider."""

import functools
import importlib

from .engine import Engine, OpenOptions, SessionSettings
from .files import GraphFile
from .streams import Streams, stream_count

# Modules and classes are named, so that a version imports only the engines that it uses.
_ENGINES = {
    "OpenVINO": (".openvino_engine", "OpenVinoEngine"),
    "CUDAExecutionProvider": (".cuda", "CudaEngine"),
    "TensorrtExecutionProvider": (".tensorrt", "TensorrtEngine"),
}
_DEFAULT_ENGINE = (".ort_engine", "OrtEngine")


@functools.cache
def engine_class(provider: str) -> type[Engine]:
    module, name = _ENGINES.get(provider, _DEFAULT_ENGINE)
    found: type[Engine] = getattr(importlib.import_module(module, __package__), name)
    return found


def hardware_name(settings: SessionSettings) -> str:
    return engine_class(settings["provider"]).hardware_name(settings)


def create_engine(
    graph: GraphFile, settings: SessionSettings, options: OpenOptions | None = None
) -> Engine:
    engine = engine_class(settings["provider"])(graph, settings, options)
    if engine.on_cpu and settings.get("piece") and stream_count(settings) > 1:
        return Streams(engine)
    return engine
