"""Recipes rewrite a graph into a candidate. No recipe depends on a model's or a node's name."""

import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnxd.catalog.recipes import RECIPES, Recipe
from onnxd.messages import Build, Built, Bundle, SessionChanges, StageError
from onnxd.runtime.cache import KEEP
from onnxd.worker.errors import brief, explained
from onnxd.worker.graph import storage


@dataclass(frozen=True)
class Additions:
    """What a rewrite may add to its candidate: companion graphs by file name, and settings."""

    graphs: dict[str, ir.Model] = field(default_factory=dict)
    session: SessionChanges = field(default_factory=SessionChanges)


Facts = Mapping[str, object]
# A rewrite returns the changed model and facts about it, or raises NothingToDoError.
Rewritten = tuple[ir.Model, Facts] | tuple[ir.Model, Facts, Additions]
Rewrite = Callable[[ir.Model, Build], Rewritten]


class NothingToDoError(Exception):
    pass


def find_recipe(name: str) -> Recipe:
    """Look up a recipe. It may be missing if `onnxd reproduce` replays an old request."""
    if name not in RECIPES:
        raise StageError(
            "recipe",
            f'This release of onnxd has no recipe "{name}".',
            "`onnxd retry` runs the job again with the current recipes.",
        )
    return RECIPES[name]


def build(request: Build) -> Built:
    """Apply the recipe to each graph in turn. It is skipped only if it changes no graph."""
    rewrite: Rewrite = pkgutil.resolve_name(f"{__name__}.{find_recipe(request.recipe).rewrite}")
    bundle = request.bundle
    changed: dict[str, ir.Model] = {}
    facts: dict[str, Any] = {}
    session = SessionChanges()
    skip_reasons = []
    with explained("recipe", "The recipe failed", "Other candidates are not affected."):
        for graph in bundle.rewritable:
            graph_request = _for_graph(request, graph, first_layer=facts.get("layers", 0))
            try:
                rewritten = rewrite(_load(bundle, graph), graph_request)
            except NothingToDoError as reason:
                skip_reasons.append(str(reason))
                continue
            changed[graph] = rewritten[0]
            _merge_facts(facts, rewritten[1])
            for additions in rewritten[2:]:
                changed |= additions.graphs
                session = session.then(additions.session)
        if not changed:
            return Built(skipped=skip_reasons[0])
        storage.save(bundle, changed, Path(request.folder))
    added = [graph for graph in changed if graph not in bundle.graphs]
    built = replace(bundle, folder=request.folder, companions=(*bundle.companions, *added))
    return Built(built, session, facts)


def _for_graph(request: Build, graph: str, first_layer: int) -> Build:
    """The request for one graph. Layer numbers run on across graphs, from `first_layer`."""
    settings = request.settings | {"first_layer": first_layer}
    return replace(request, bundle=request.bundle.only(graph), settings=settings)


def _load(bundle: Bundle, graph: str) -> ir.Model:
    try:
        return storage.load(bundle, graph)
    except Exception as error:
        cause = brief(error.__cause__ or error, 120)
        raise NothingToDoError(f"the graph tools cannot represent this model: {cause}") from error


def _merge_facts(facts: dict[str, Any], graph_facts: Facts) -> None:
    """Counts add up over the graphs. For any other fact, the first graph's value stands."""
    for name, value in graph_facts.items():
        if name not in facts:
            facts[name] = value
        elif isinstance(value, int):
            facts[name] += value


def modernize(model: ir.Model, opset: int = 18) -> ir.Model:
    """Turn weights that are listed as inputs into constants, and raise the opset to `opset`."""
    for value in list(model.graph.inputs):
        if value.is_initializer() and value.name != KEEP:
            model.graph.inputs.remove(value)
    model.ir_version = max(model.ir_version, 8)
    if model.opset_imports.get("", opset) < opset:
        from onnxscript import version_converter

        version_converter.convert_version(model, opset, fallback=True)
        if model.opset_imports[""] < opset:
            raise NothingToDoError(f"the graph cannot be converted to opset {opset}")
    return model
