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
from onnxd.worker.graph.protos import MAX_SINGLE_FILE_BYTES, RECHECK_BRANCH, all_graphs


def save_optimized(
    model: Runnable, saved: Bundle, unchanged: bool = False
) -> tuple[Session, Counter[str]]:
    """Return the settings that run `saved`, and its operators outside a recheck's branch.

    With `unchanged`, `saved` is a plain copy, and the model is optimized only to count operators.
    """
    _clear(saved)
    session, nodes, operators = model.session, list[onnx.NodeProto](), Counter[str]()
    if saved.shares_weights:  # Optimized, each graph would hold a float32 copy of the weights.
        copy_bundle(model.bundle, saved)
        for name in saved.rewritable:
            nodes += onnx.load(Path(saved.folder, name), load_external_data=False).graph.node
        return session, Counter(node.op_type for node in nodes)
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
        for subgraph in all_graphs(onnx.load(target, load_external_data=False).graph):
            nodes += subgraph.node
            if subgraph.name != RECHECK_BRANCH:
                operators.update(node.op_type for node in subgraph.node)
    if unchanged:
        copy_bundle(model.bundle, saved)
        return session, operators
    requires = session.requires
    if session.provider == runtime.CPU:
        requires = _with_processor_needs(requires, nodes)
    return replace(session, optimization="disabled", requires=requires), operators


def _clear(bundle: Bundle) -> None:
    shutil.rmtree(bundle.folder, ignore_errors=True)
    Path(bundle.folder).mkdir(parents=True)


def copy_bundle(bundle: Bundle, target: Bundle) -> None:
    _clear(target)
    for file in bundle.files():
        shutil.copyfile(file, Path(target.folder, file.name))


def save_ort(model: Runnable) -> None:
    # The level "all" would tie the file to this processor. Any level would widen shared weights.
    keeps_graph = model.session.optimization == "disabled" or model.bundle.shares_weights
    session = replace(model.session, optimization="disabled" if keeps_graph else "extended")
    for target in model.bundle.in_ort_format().paths:
        options = ort.SessionOptions()
        options.optimized_model_filepath = str(target)
        options.add_session_config_entry("session.save_model_format", "ORT")
        sessions.open_model(
            target.with_suffix(".onnx"), session, runtime.OpenOptions(native=options)
        )


def _with_processor_needs(requires: dict[str, Any], nodes: list[onnx.NodeProto]) -> dict[str, Any]:
    """Add the traits of this processor that the optimizer has built into the graph."""
    is_blocked = any(node.domain == "com.microsoft.nchwc" for node in nodes)
    is_nhwc = any(node.domain == "com.ms.internal.nhwc" or "Nhwc" in node.op_type for node in nodes)
    if not is_blocked and not is_nhwc:
        return requires
    features = dict(requires.get("cpu_features", {}))
    if is_blocked:  # Weights are laid out in blocks of 16 with AVX-512, and of 8 without.
        features["avx512f"] = "avx512f" in runtime.cpu_features()
    return requires | {"machine": platform.machine(), "cpu_features": features}


def stamps(cache: Path) -> dict[str, int]:
    """Each file's modification time, which changes if the provider compiles again."""
    files = (path for path in cache.rglob("*") if path.is_file())
    return {str(path.relative_to(cache)): path.stat().st_mtime_ns for path in files}
