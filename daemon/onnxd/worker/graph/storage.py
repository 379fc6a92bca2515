"""How a bundle's graphs are stored: which graphs recipes rewrite, and how to load and save them."""

import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from onnxd.messages import MAIN, Bundle
from onnxd.worker.graph import editing, weights


class SeparateWeights:
    """Each graph holds its own weights, and recipes rewrite every graph."""

    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle
        self.rewritable = bundle.graphs

    def load(self, graph: str) -> ir.Model:
        return ir.load(Path(self.bundle.folder, graph))

    def save(self, rewritten: Mapping[str, ir.Model], folder: Path) -> None:
        """Write the whole bundle into `folder`, with `rewritten` in place of the stored graphs."""
        for graph, model in rewritten.items():
            editing.save(editing.tidy(model), folder / graph)
        for graph in self.bundle.graphs:
            if graph not in rewritten:
                for file in replace(self.bundle, graphs=(graph,)).files():
                    shutil.copyfile(file, folder / file.name)


class SharedWeights:
    """All graphs read one weights file. Recipes leave model.onnx, the float32 pass, as it is."""

    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle
        self.rewritable = tuple(graph for graph in bundle.graphs if graph != MAIN)

    def load(self, graph: str) -> ir.Model:
        model = ir.load(Path(self.bundle.folder, graph))
        return weights.widened(model) if graph in self.rewritable else model

    def save(self, rewritten: Mapping[str, ir.Model], folder: Path) -> None:
        """Write the whole bundle into `folder`, with `rewritten` in place of the stored graphs."""
        models = {}
        for graph in self.bundle.graphs:
            models[graph] = rewritten[graph] if graph in rewritten else self.load(graph)
        weights.save_together(models, folder)


Storage = SeparateWeights | SharedWeights


def storage_of(bundle: Bundle) -> Storage:
    return SharedWeights(bundle) if bundle.generates else SeparateWeights(bundle)
