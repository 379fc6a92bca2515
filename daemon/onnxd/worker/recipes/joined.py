"""Remove IsNaN. After a softmax, it keeps OpenVINO from fusing the attention block."""

import numpy as np
import onnx_ir as ir

from onnxd.messages import Build
from onnxd.worker.graph import editing
from onnxd.worker.recipes import Rewritten


def _uses_minus_infinity(graph: ir.Graph) -> bool:
    """Whether a small constant holds minus infinity, as the fill value of a mask may."""
    for node in graph:
        for constant in map(editing.constant, node.inputs):
            if constant is not None and constant.size < 8 and np.any(constant == -np.inf):
                return True
    return False


def _softmax_guard(is_nan: ir.Node) -> ir.Node | None:
    """The Where node of the pattern Where(IsNaN(p), fallback, p), where p comes from a Softmax."""
    checked = is_nan.inputs[0]
    producer = checked.producer() if checked else None
    if producer is None or producer.op_type != "Softmax":
        return None
    reader = editing.sole_reader(is_nan.outputs[0])
    if reader and reader.op_type == "Where" and reader.inputs[2] is checked:
        return reader
    return None


def without_is_nan(model: ir.Model, _: Build) -> Rewritten:
    # A softmax gives NaN only for a row that is entirely minus infinity.
    needs_guards = _uses_minus_infinity(model.graph)
    is_nan_nodes = [node for node in model.graph if node.op_type == "IsNaN"]
    for node in is_nan_nodes:
        checked, guard = node.inputs[0], _softmax_guard(node)
        assert checked is not None
        if guard and not needs_guards:
            editing.substitute(guard.outputs[0], checked)
        else:
            add = editing.Builder(node)
            editing.substitute(node.outputs[0], add("Not", add("Equal", checked, checked)))
    return model, {"joined": len(is_nan_nodes)}
