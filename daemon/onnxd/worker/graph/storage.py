"""Load and save a bundle's graphs, in the way that the bundle stores their weights."""

import shutil
from collections.abc import Mapping
from pathlib import Path

import onnx_ir as ir

from onnxd.messages import Bundle
from onnxd.worker.graph import editing, weights


def load(bundle: Bundle, graph: str) -> ir.Model:
    """A rewritable graph comes with plain float32 constants, however they are stored."""
    model = ir.load(Path(bundle.folder, graph))
    if bundle.shares_weights and graph in bundle.rewritable:
        return weights.widened(model)
    return model


def save(bundle: Bundle, changed: Mapping[str, ir.Model], folder: Path) -> None:
    """Write the whole bundle into `folder`. `changed` replaces or adds graphs, by file name."""
    if bundle.shares_weights:
        models = {}
        for graph in bundle.graphs:
            models[graph] = changed[graph] if graph in changed else load(bundle, graph)
        weights.save_together(models | dict(changed), folder)
        return
    for graph, model in changed.items():
        editing.save(editing.tidy(model), folder / graph)
    for graph in bundle.graphs:
        if graph not in changed:
            for file in bundle.only(graph).files():
                shutil.copyfile(file, folder / file.name)
