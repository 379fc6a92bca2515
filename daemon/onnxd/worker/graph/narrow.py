"""Keep float64 wherever the runtime has a kernel for it, and use float32 only where it has none."""

import onnx_ir as ir
import onnxruntime as ort
from onnx_ir.passes import common as passes

from onnxd.messages import CPU
from onnxd.worker.graph import editing

_DOUBLE, _FLOAT = ir.DataType.DOUBLE, ir.DataType.FLOAT


def _has_kernel(node: ir.Node, model: ir.Model) -> bool:
    """Whether the runtime loads a graph of only this node, with inputs of the same types."""
    if node.op_type in ("LSTM", "GRU", "RNN"):  # These load, but refuse float64 when they run.
        return False
    inputs = [
        None if value is None else ir.Value(name=f"x{index}", type=value.type)
        for index, value in enumerate(node.inputs)
    ]
    copy = ir.node(node.op_type, inputs, node.attributes, num_outputs=len(node.outputs))
    graph_inputs = [value for value in inputs if value is not None]
    graph = ir.Graph(graph_inputs, copy.outputs, nodes=[copy], opset_imports=model.opset_imports)
    try:
        proto = ir.to_proto(ir.Model(graph, ir_version=8))
        ort.InferenceSession(proto.SerializeToString(), providers=[CPU])
    except Exception as error:
        return type(error).__name__ != "NotImplemented"
    return True


def _is_double(value: ir.Value | None) -> bool:
    return value is not None and value.dtype == _DOUBLE


def _run_in_float32(node: ir.Node) -> None:
    """Cast the node's float64 inputs to float32, and its outputs back."""
    for index, value in enumerate(node.inputs):
        if _is_double(value):
            node.replace_input_with(index, editing.Builder(node)("Cast", value, to=_FLOAT))
    for output in node.outputs:
        if _is_double(output):
            # The cast is connected last, so that the substitution does not redirect its input too.
            cast = ir.node("Cast", [None], {"to": _DOUBLE})
            node.append(cast)
            editing.substitute(output, cast.outputs[0])
            cast.replace_input_with(0, output)
            output.type = ir.TensorType(_FLOAT)


def narrow_doubles(model: ir.Model) -> list[str]:
    """Edit the model in place. Return a note that names any operators that were narrowed."""
    weights = (value for graph in model.graphs() for value in graph.initializers.values())
    if not any(map(_is_double, (*model.graph.inputs, *weights))):
        return []
    passes.ShapeInferencePass(strict_mode=False, check_type=False)(model)
    has_kernel: dict[str, bool] = {}
    for node in list(model.graph.all_nodes()):
        if node.domain or not any(map(_is_double, node.inputs)):
            continue
        if node.op_type not in has_kernel:
            has_kernel[node.op_type] = _has_kernel(node, model)
        if not has_kernel[node.op_type]:
            _run_in_float32(node)
    narrowed = sorted(operator for operator, found in has_kernel.items() if not found)
    if not narrowed:
        return []
    names = ", ".join(narrowed)
    return [f"The runtime has no float64 kernel for {names}, so only that runs in float32."]
