"""Whether attention's scores can hold minus infinity. A row of nothing else has no softmax."""

import numpy as np
import onnx_ir as ir

from onnxd.worker.graph import editing


def may_hold_minus_infinity(scores: ir.Value | None) -> bool:
    """Whether they are made from it or from a float input, by anything short of a product."""
    pending, seen = [scores], set()
    while pending:
        if not (value := pending.pop()) or value in seen:
            continue
        seen.add(value)
        constant, node = editing.constant(value), value.producer()
        if node and node.op_type == "ConstantOfShape":
            fill = node.attributes.get_tensor("value")
            constant = np.zeros(1) if fill is None else fill.numpy()
        if constant is not None:
            if constant.dtype.kind == "f" and np.isneginf(constant).any():
                return True
        elif not node:
            if value.dtype and value.dtype.is_floating_point():
                return True
        elif node.op_type not in ("Shape", "MatMul", "Gemm"):
            pending += node.inputs
    return False
