"""Keep float64 wherever the runtime has a kernel for it, and use float32 only where it has none."""

import functools

import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxruntime.capi import _pybind_state

from onnxd.messages import CPU
from onnxd.worker.graph import editing

_DOUBLE, _FLOAT = ir.DataType.DOUBLE, ir.DataType.FLOAT


@functools.cache
def _take_doubles(opset: int) -> set[str]:
    return {"Constant"} | {
        kernel.op_name
        for kernel in _pybind_state.get_all_opkernel_def()
        if kernel.provider == CPU and kernel.version_range[0] <= opset <= kernel.version_range[1]
        if not kernel.domain
        if any("tensor(double)" in kind for own in kernel.type_constraints.values() for kind in own)
    }


def narrow_doubles(model: ir.Model) -> list[str]:
    """Return a note on the operators that were narrowed, if any were."""
    weights = (value for graph in model.graphs() for value in graph.initializers.values())
    if not any(value.dtype == _DOUBLE for value in (*model.graph.inputs, *weights)):
        return []
    passes.ShapeInferencePass(strict_mode=False, check_type=False)(model)
    # The kernels of these are registered for float64, and refuse it when they run.
    able = _take_doubles(model.opset_imports[""]) - {"LSTM", "GRU", "RNN"}
    narrowed = set()
    for node in list(model.graph.all_nodes()):
        wide = [(i, own) for i, own in enumerate(node.inputs) if own and own.dtype == _DOUBLE]
        if node.domain or node.op_type in able or not wide:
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
