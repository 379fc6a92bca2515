"""Import OpenVINO without its telemetry, and read a graph with it."""

import importlib
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

from .engine import UnavailableError
from .files import GraphFile

_TELEMETRY = "openvino_telemetry"
_OWN_IMPORT = "_imported_by_onnxd"
_KEEPS_VALUES = {"Reshape", "Squeeze", "Unsqueeze", "Identity"}
# The parts of an OpenVINO error that only give a file and line in its C++ source.
_SOURCE_LOCATION = re.compile(r"(Exception from|Check '.*' failed at) \S+:\d+:")


def import_openvino() -> Any:
    """Import OpenVINO with its telemetry package hidden.

    If the telemetry loads, the import sends a usage event and writes to the home folder. Without
    it, OpenVINO uses a stub. Other packages can still import the real module afterwards.
    """
    modules: dict[str, Any] = sys.modules
    # None if another thread is hiding it, and False if nothing has imported it.
    telemetry = modules.get(_TELEMETRY, False)
    is_first = "openvino" not in modules
    hides_telemetry = is_first and telemetry is not None
    if hides_telemetry:
        modules[_TELEMETRY] = None  # This makes its import fail.
    try:
        openvino = importlib.import_module("openvino")
    except ImportError as error:
        raise UnavailableError(f"OpenVINO does not import: {error}.") from error
    finally:
        if hides_telemetry and telemetry:
            modules[_TELEMETRY] = telemetry
        elif hides_telemetry:
            modules.pop(_TELEMETRY, None)
    if is_first:
        setattr(openvino, _OWN_IMPORT, True)
    return openvino


def is_own_import(openvino: Any) -> bool:
    """Whether the code of any version imported it before the program did."""
    return hasattr(openvino, _OWN_IMPORT)


def cause_of(error: Exception) -> str:
    """OpenVINO's message, on one line."""
    message = _SOURCE_LOCATION.sub("", str(error))
    if missing := re.search(r"No conversion rule found for operations: (.*)", message):
        return f"it lacks the operators {missing[1]}"
    return " ".join(message.split())


def read_graph(core: Any, graph: GraphFile) -> Any:
    """Read the graph from its files, or from their memory maps if the files have been deleted."""
    if graph.is_overwritten():
        raise UnavailableError(f"{graph.path} was overwritten. Load the model again.")
    # Check again after the read, since the files may be deleted during it.
    if graph.is_on_disk():
        try:
            model = core.read_model(str(graph.path))
        except RuntimeError:
            if graph.is_on_disk():
                raise
        if graph.is_on_disk():
            return model
    try:
        return _read_mappings(core, graph)
    finally:
        graph.release_pages()


def _read_mappings(core: Any, graph: GraphFile) -> Any:
    if not graph.weights_files:
        return core.read_model(bytes(graph.contents))
    # OpenVINO takes external weights only from a file.
    with tempfile.TemporaryDirectory(prefix="onnxd-") as scratch:
        for name, contents in {graph.path.name: graph.contents, **graph.weights_files}.items():
            Path(scratch, name).write_bytes(contents)
        return core.read_model(str(Path(scratch, graph.path.name)))


def table_rows(port: Any) -> int | None:
    """The row count of the smallest table that `port` indexes, or None if none is found.

    For token ids, that is the size of the embedding table.
    """
    sizes = []
    for use in port.get_target_inputs():
        node, index = use.get_node(), use.get_index()
        if node.get_type_name() in _KEEPS_VALUES and index == 0:
            sizes.append(table_rows(node.output(0)))
        elif node.get_type_name() == "Gather" and index == 1:
            axis, shape = node.input_value(2).get_node(), node.get_input_partial_shape(0)
            is_by_row = axis.get_type_name() == "Constant" and not axis.get_data().any()
            if is_by_row and shape.is_static:
                sizes.append(shape.to_shape()[0])
    return min(filter(None, sizes), default=None)
