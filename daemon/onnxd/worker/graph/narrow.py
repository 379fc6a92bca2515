"""Keep float64 wherever the runtime has a kernel for it, and use float32 only where it has none."""

import onnx_ir as ir
import onnxruntime as ort
from onnx_ir.passes import common as passes

from onnxd.messages import CPU
from onnxd.worker.graph import editing

_DOUBLE, _FLOAT = ir.DataType.DOUBLE, ir.DataType.FLOAT


def _has_kernel(node: ir.Node, model: ir.Model) -> bool:
    """Whether the runtime loads this node by itself, with inputs of these types."""
    if node.op_type in ("LSTM", "GRU", "RNN"):  # These load, and refuse float64 when they run.
        return False
    inputs = [own and ir.Value(name=f"x{n}", type=own.type) for n, own in enumerate(node.inputs)]
    alone = ir.node(node.op_type, inputs, node.attributes, num_outputs=len(node.outputs))
    graph = ir.Graph(
        list(filter(None, inputs)), alone.outputs, nodes=[alone], opset_imports=model.opset_imports
    )
    try:
        ort.InferenceSession(
            ir.to_proto(ir.Model(graph, ir_version=8)).SerializeToString(), providers=[CPU]
        )
    except Exception as error:
        return type(error).__name__ != "NotImplemented"
    return True


def narrow_doubles(model: ir.Model) -> list[str]:
    """Return a note on the operators that were narrowed, if any were."""
    weights = (value for graph in model.graphs() for value in graph.initializers.values())
    if not any(value.dtype == _DOUBLE for value in (*model.graph.inputs, *weights)):
        return []
    passes.ShapeInferencePass(strict_mode=False, check_type=False)(model)
    able: dict[str, bool] = {}
    narrowed = set()
    for node in list(model.graph.all_nodes()):
        wide = [(i, own) for i, own in enumerate(node.inputs) if own and own.dtype == _DOUBLE]
        if node.domain or not wide:
            continue
        if node.op_type not in able:
            able[node.op_type] = _has_kernel(node, model)
        if able[node.op_type]:
            continue
        narrowed.add(node.op_type)
        for index, value in wide:
            node.replace_input_with(index, editing.Builder(node)("Cast", value, to=_FLOAT))
        for value in (own for own in node.outputs if own.dtype == _DOUBLE):
            cast = ir.node("Cast", [None], {"to": _DOUBLE})
            node.append(cast)
            editing.substitute(value, cast.outputs[0])
            cast.replace_input_with(0, value)
            value.type = ir.TensorType(_FLOAT)
    names = ", ".join(sorted(narrowed))
    note = f"The runtime has no float64 kernel for {names}, so only that runs in float32."
    return [note] * bool(narrowed)
