"""Save a graph as the runtime has optimized it, so that loading it optimizes nothing."""

import platform
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
import onnxruntime as ort

from onnxd import runtime
from onnxd.messages import Bundle, Runnable, Session
from onnxd.worker import sessions
from onnxd.worker.graph.protos import MAX_SINGLE_FILE_BYTES, all_nodes


def save_optimized(
    model: Runnable, saved: Bundle, unchanged: bool = False
) -> tuple[Session, Counter[str]]:
    """Return the settings that run `saved`, and its operators.

    With `unchanged`, the runtime optimizes it only to tell its operators, and `saved` is a copy.
    """
    _clear(saved)
    session, nodes = model.session, list[onnx.NodeProto]()
    if saved.generates:  # Optimized, each graph would hold its own widened copy of the weights.
        _copy(model.bundle, saved)
        graphs = (onnx.load(path, load_external_data=False).graph for path in saved.paths[:-1])
        return session, Counter(node.op_type for graph in graphs for node in graph.node)
    for graph, target in zip(model.bundle.paths, saved.paths, strict=True):
        options = ort.SessionOptions()
        options.optimized_model_filepath = str(target)
        config = {"session.disable_prepacking": "1"}
        if model.bundle.size() > MAX_SINGLE_FILE_BYTES:
            # Without this the saved graph would go on pointing at the source's data file.
            config["session.optimized_model_external_initializers_file_name"] = (
                f"{target.name}.data"
            )
            config["session.optimized_model_external_initializers_min_size_in_bytes"] = "1024"
        sessions.open_model(
            graph,
            replace(session, config=session.config | config),
            runtime.OpenOptions(native=options),
        )
        nodes += all_nodes(onnx.load(target, load_external_data=False).graph)
    operators = Counter(node.op_type for node in nodes)
    if unchanged:
        _copy(model.bundle, saved)
        return session, operators
    built_in = _requirements(nodes) if session.provider == runtime.CPU else {}
    features = session.requires.get("cpu_features", {}) | built_in.get("cpu_features", {})
    requires = session.requires | built_in | ({"cpu_features": features} if features else {})
    return replace(session, optimization="disabled", requires=requires), operators


def _clear(bundle: Bundle) -> None:
    shutil.rmtree(bundle.folder, ignore_errors=True)
    Path(bundle.folder).mkdir(parents=True)


def _copy(bundle: Bundle, target: Bundle) -> None:
    _clear(target)
    for file in bundle.files():
        shutil.copyfile(file, Path(target.folder, file.name))


def save_ort(model: Runnable) -> None:
    # The level "all" would tie it to this processor.
    is_optimized = model.session.optimization == "disabled" or model.bundle.generates
    session = replace(model.session, optimization="disabled" if is_optimized else "extended")
    for target in model.bundle.in_ort_format().paths:
        options = ort.SessionOptions()
        options.optimized_model_filepath = str(target)
        options.add_session_config_entry("session.save_model_format", "ORT")
        sessions.open_model(
            target.with_suffix(".onnx"), session, runtime.OpenOptions(native=options)
        )


def _requirements(nodes: list[onnx.NodeProto]) -> dict[str, Any]:
    """What of this processor the optimizer has built into the graph."""
    features = []
    if any(node.domain == "com.microsoft.nchwc" for node in nodes):
        features.append("avx512f")  # Weights are laid out in blocks of 16 with it, and 8 without.
    elif not any(node.domain == "com.ms.internal.nhwc" or "Nhwc" in node.op_type for node in nodes):
        return {}
    here = runtime.cpu_features()
    return {"machine": platform.machine(), "cpu_features": {f: f in here for f in features}}


def stamps(cache: Path) -> dict[str, int]:
    """What changes when a provider compiles again in spite of its cache."""
    files = (path for path in cache.rglob("*") if path.is_file())
    return {str(path.relative_to(cache)): path.stat().st_mtime_ns for path in files}
