"""Compute in float16, behind inputs and outputs that keep their types."""

from __future__ import annotations

import onnx_ir as ir

from onnxd.messages import Build
from onnxd.worker.recipes import NothingToDoError, Rewritten, modernize


def convert(model: ir.Model, _: Build) -> Rewritten:
    from onnxruntime.transformers.float16 import convert_float_to_float16

    if not any(value.dtype == ir.DataType.FLOAT for value in model.graph.initializers.values()):
        raise NothingToDoError("it has no float32 weights")
    proto = ir.to_proto(ir.external_data.load_to_model(modernize(model, opset=1)))
    converted = convert_float_to_float16(
        proto,
        # Masks of -3e38 are clamped to this; twice as much must still fit when two are added.
        max_finite_val=30_000,
        keep_io_types=True,
        disable_shape_infer=True,
    )
    return ir.from_proto(converted), {}
