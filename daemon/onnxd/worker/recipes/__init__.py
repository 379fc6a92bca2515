"""Recipes rewrite a graph into a candidate. None depends on a model's or a node's name."""

import pkgutil
import shutil
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from onnxd.catalog.recipes import RECIPES
from onnxd.messages import Build, Built
from onnxd.runtime.cache import KEEP
from onnxd.worker.errors import brief, explained
from onnxd.worker.graph import editing, weights

# A rewrite returns the changed model and facts about it, or raises NothingToDoError.
Rewritten = tuple[ir.Model, dict[str, object]]
Rewrite = Callable[[ir.Model, Build], Rewritten]


class NothingToDoError(Exception):
    pass


def build(request: Build) -> Built:
    rewrite: Rewrite = pkgutil.resolve_name(f"{__name__}.{RECIPES[request.recipe].rewrite}")
    if request.bundle.generates:
        return _apply_to_generator(rewrite, request)
    built, unchanged = Built(), {}
    for path in request.bundle.paths:
        alone = replace(request, bundle=replace(request.bundle, graphs=(path.name,)))
        if (own := _apply(rewrite, alone)).skipped:
            unchanged[alone.bundle] = own
        else:  # The main graph comes first, and its facts stand.
            built = Built(None, own.facts | built.facts)
    if len(unchanged) == len(request.bundle.graphs):
        return next(iter(unchanged.values()))
    for file in (file for bundle in unchanged for file in bundle.files()):
        shutil.copyfile(file, Path(request.folder, file.name))
    return built


def _apply_to_generator(rewrite: Rewrite, request: Build) -> Built:
    """Its layers are numbered through the decoder and on through the encoder."""
    models = {path.name: ir.load(path) for path in request.bundle.paths}
    facts, reasons = Counter[str](), []
    with explained("recipe", "The recipe failed", "Other candidates are not affected."):
        for name in request.bundle.graphs[:-1]:
            settings = request.settings | {"first_layer": facts["layers"]}
            alone = replace(
                request, bundle=replace(request.bundle, graphs=(name,)), settings=settings
            )
            try:
                models[name], found = rewrite(weights.widened(models[name]), alone)
                facts.update(found)
            except NothingToDoError as reason:
                reasons.append(str(reason))
        if len(reasons) == len(models) - 1:
            return Built(reasons[0])
        weights.save_together(models, Path(request.folder))
    return Built(None, dict(facts))


def _apply(rewrite: Rewrite, request: Build) -> Built:
    try:
        model = ir.load(request.bundle.main)
    except Exception as error:
        cause = brief(error.__cause__ or error, 120)
        return Built(f"the graph tools cannot represent this model: {cause}")
    with explained("recipe", "The recipe failed", "Other candidates are not affected."):
        try:
            model, facts = rewrite(model, request)
        except NothingToDoError as reason:
            return Built(str(reason))
        editing.save(editing.tidy(model), request.bundle.at(request.folder).main)
    return Built(None, facts)


def modernize(model: ir.Model, opset: int = 18) -> ir.Model:
    """Make weights constants, and raise an old opset to the one that the recipes write."""
    for value in [own for own in model.graph.inputs if own.is_initializer() and own.name != KEEP]:
        model.graph.inputs.remove(value)
    model.ir_version = max(model.ir_version, 8)
    if model.opset_imports.get("", opset) < opset:
        from onnxscript import version_converter

        version_converter.convert_version(model, opset, fallback=True)
        if model.opset_imports[""] < opset:
            raise NothingToDoError(f"the graph cannot be converted to opset {opset}")
    return model
