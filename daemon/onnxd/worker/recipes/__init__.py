"""Recipes rewrite a graph into a candidate. None depends on a model's or a node's name."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes import common as passes

from onnxd.messages import Build, Built
from onnxd.worker.errors import brief, explained
from onnxd.worker.graph import editing

# A recipe returns the changed model and facts about it, or raises NothingToDoError.
Rewritten = tuple[ir.Model, dict[str, object]]
Recipe = Callable[[ir.Model, Build], Rewritten]

# Named, not imported: the fusion libraries take a second to load.
RECIPES = {
    "lowered": "lower:lower",
    "fused": "fusion:fuse",
    "fused-classic": "fusion:fuse_classic",
    "unpacked": "unpack:unpack",
    "sliced": "slicing:push_slices",
    "int8": "int8:quantize",
    "fp16": "half:to_float16",
    "bf16": "half:to_bfloat16",
}


class NothingToDoError(Exception):
    pass


def build(request: Build) -> Built:
    recipe: Recipe = pkgutil.resolve_name(f"{__name__}.{RECIPES[request.recipe]}")
    try:
        model = ir.load(request.graph)
    except Exception as error:
        return Built(
            f"the graph tools cannot represent this model: {brief(error.__cause__ or error, 120)}"
        )
    with explained("recipe", "The recipe failed", "Other candidates are not affected."):
        try:
            model, facts = recipe(model, request)
        except NothingToDoError as reason:
            return Built(str(reason))
        editing.save(tidy(model), Path(request.folder, "model.onnx"))
    return Built(None, facts)


def tidy(model: ir.Model) -> ir.Model:
    if any(node.domain == editing.MICROSOFT for node in model.graph.all_nodes()):
        model.opset_imports.setdefault(editing.MICROSOFT, 1)
    passes.RemoveUnusedNodesPass()(model)
    passes.TopologicalSortPass()(model)
    passes.NameFixPass()(model)
    return model


def modernize(model: ir.Model, opset: int = 18) -> ir.Model:
    """Make weights constants, and raise an old opset to the one that the recipes write."""
    passes.RemoveInitializersFromInputsPass()(model)
    model.ir_version = max(model.ir_version, 8)
    if model.opset_imports.get("", opset) < opset:
        from onnxscript import version_converter

        version_converter.convert_version(model, opset, fallback=True)
        if model.opset_imports[""] < opset:
            raise NothingToDoError(f"the graph cannot be converted to opset {opset}")
    return model
