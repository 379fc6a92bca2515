"""The CPU's winner for tools that open a graph with their own settings, on any processor."""

import shutil
from dataclasses import replace

import onnx

from onnxd.messages import QUANTIZED_TOLERANCE, Converted, Runnable, Session, Share
from onnxd.worker.errors import brief
from onnxd.worker.evaluate.loading import Loaded
from onnxd.worker.providers.compile import save_optimized
from onnxd.worker.reference.probes import Reference


def share(request: Share) -> Converted:
    reference, bundle = Reference.load(), request.graph.bundle.at(request.folder)
    try:
        # Only the last level lays weights out for this processor.
        session = replace(request.graph.session, optimization="extended")
        save_optimized(replace(request.graph, session=session), bundle)
        model = onnx.load(bundle.main, load_external_data=False)
        nodes = model.graph.node
        normalized = {node.input[0] for node in nodes if node.op_type == "LayerNormalization"}
        for node in nodes:  # The runtime would fuse such an Add into a slower operator.
            if node.op_type == "Add" and node.output[0] in normalized:
                node.op_type = "Sum"
        onnx.save(model, bundle.main)
        del model, nodes
        whole = replace(request.winner, session=replace(request.winner.session, piece=0))
        winner = Loaded(whole, reference.rules.task)
        plain = Loaded(Runnable(bundle, Session()), reference.rules.task)
        reference.require_alike(winner.run, plain.run, QUANTIZED_TOLERANCE)
    except Exception as error:
        shutil.rmtree(bundle.folder, ignore_errors=True)
        return Converted(obstacle=brief(error, 200))
    return Converted()
