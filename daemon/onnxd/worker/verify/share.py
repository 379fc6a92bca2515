"""Save the CPU's winner for tools that open a graph with their own settings, on any processor."""

import shutil
from dataclasses import replace
from pathlib import Path

import onnx

from onnxd.messages import Converted, Runnable, Session, Share
from onnxd.worker.errors import brief
from onnxd.worker.evaluate.loading import Loaded
from onnxd.worker.providers.compile import copy_bundle, save_optimized
from onnxd.worker.reference.probes import COPY_TOLERANCE, Reference


def _prevent_skip_norm_fusion(path: Path) -> None:
    """The runtime would fuse an Add before a layer norm into a slower operator, but not a Sum."""
    model = onnx.load(path, load_external_data=False)
    nodes = model.graph.node
    normalized = {node.input[0] for node in nodes if node.op_type == "LayerNormalization"}
    for node in nodes:
        if node.op_type == "Add" and node.output[0] in normalized:
            node.op_type = "Sum"
    onnx.save(model, path)


def share(request: Share) -> Converted:
    reference, bundle = Reference.load(), request.graph.bundle.at(request.folder)
    try:
        if request.unchanged:
            copy_bundle(request.graph.bundle, bundle)
        else:  # Only the level "all" lays weights out for this processor.
            session = replace(request.graph.session, optimization="extended")
            save_optimized(replace(request.graph, session=session), bundle)
            _prevent_skip_norm_fusion(bundle.main)
        without_streams = replace(request.winner.session, piece=0)
        winner = Loaded(replace(request.winner, session=without_streams), reference.rules.task)
        shared = Loaded(Runnable(bundle, Session()), reference.rules.task)
        reference.require_alike(winner.run, shared.run, COPY_TOLERANCE)
    except Exception as error:
        shutil.rmtree(bundle.folder, ignore_errors=True)
        return Converted(obstacle=brief(error, 200))
    return Converted()
