"""Rewrite a graph for a runtime that is older than the main environment's."""

import onnx_ir as ir
from onnxscript import version_converter

from onnxd.messages import Build
from onnxd.worker.recipes import NothingToDoError, Rewritten


def lower(model: ir.Model, request: Build) -> Rewritten:
    opset = request.settings["opset"]
    if (before := model.opset_imports.get("", 0)) > opset:
        version_converter.convert_version(model, opset, fallback=True)
        if model.opset_imports[""] > opset:
            raise NothingToDoError(f"opset {before} cannot be lowered to this provider's {opset}")
    model.ir_version = min(model.ir_version, request.settings.get("ir_version", model.ir_version))
    return model, {}
