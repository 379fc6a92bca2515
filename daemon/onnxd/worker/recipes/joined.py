"""OpenVINO does not take IsNaN, so each one cuts a graph in two."""

import numpy as np
import onnx_ir as ir

from onnxd.messages import Build
from onnxd.worker.graph import editing
from onnxd.worker.recipes import Rewritten


def without_is_nan(model: ir.Model, _: Build) -> Rewritten:
    graph = model.graph
    operands = (editing.constant(own) for node in graph for own in node.inputs)
    is_finite = not any(
        own.size < 8 and np.any(own == -np.inf) for own in operands if own is not None
    )
    for node in (found := [own for own in graph if own.op_type == "IsNaN"]):
        add, value, guard = (
            editing.Builder(node),
            node.inputs[0],
            editing.sole_reader(node.outputs[0]),
        )
        maker = value.producer() if value else None
        # Only a row that is masked with minus infinity needs the guard behind its softmax.
        is_guard = guard and guard.op_type == "Where" and guard.inputs[2] is value
        if guard and is_guard and is_finite and maker and maker.op_type == "Softmax":
            editing.substitute(guard.outputs[0], maker.outputs[0])
        else:
            editing.substitute(node.outputs[0], add("Not", add("Equal", value, value)))
    return model, {"joined": len(found)}
