"""Rewrite a graph for a runtime that is older than the main environment's."""

import onnx_ir as ir
from onnxscript import version_converter

from onnxd.messages import Build
from onnxd.worker.recipes import NothingToDoError, Rewritten


def lower(model: ir.Model, request: Build) -> Rewritten:
    target = request.settings["opset"]
    original = model.opset_imports.get("", 0)
    if original > target:
        version_converter.convert_version(model, target, fallback=True)
        if model.opset_imports[""] > target:
            raise NothingToDoError(
                f"opset {original} cannot be lowered to this provider's {target}"
            )
    model.ir_version = min(model.ir_version, request.settings.get("ir_version", model.ir_version))
    return model, {}
