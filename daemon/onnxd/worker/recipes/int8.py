"""The int8 recipe: which layers there are, and quantizing all but those kept in float32."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxd.messages import Build
from onnxd.worker.graph.editing import Builder, integers
from onnxd.worker.recipes import NothingToDoError, Rewritten, int8_conv, int8_matmul, modernize
from onnxd.worker.recipes.calibration import Channels, calibrate
from onnxd.worker.reference.probes import load_rules

# Below this share of the arithmetic, a layer can only add error.
_MIN_SHARE = 0.002
# A table saves only space. In mixed precision that is worth this share of the arithmetic.
_TABLE_SHARE = 0.1


class Layers:
    """A graph's layers, numbered in order: groups of products, tables, then convolutions."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.products = int8_matmul.find_products(model.graph)
        self.tables = int8_matmul.find_tables(model.graph)
        self.first_convolution = len(self.products) + len(self.tables)
        self.convolutions = int8_conv.find_convolutions(model.graph)
        self.axes = dict.fromkeys(int8_conv.watched_values(model.graph), 1)
        self.axes = {layer.activation: -1 for layer in self.products} | self.axes
        if not self.products and not self.convolutions:
            raise NothingToDoError("it has no large product or convolution outside control flow")
        self.seen: dict[ir.Value, Channels] = {}

    def calibrate(self, graph: Path, libraries: tuple[str, ...]) -> dict[str, Channels]:
        axes = {value.name or "": axis for value, axis in self.axes.items()}
        read = {own.name for node in self.convolutions if (own := node.inputs[0])}
        named = calibrate(
            graph, axes, read | {own.activation.name for own in self.products}, libraries
        )
        self.use(named)
        return named

    def use(self, named: dict[str, Channels]) -> None:
        self.seen = {value: named[value.name] for value in self.axes if value.name in named}

    def shares(self) -> list[float]:
        """Each layer's share of the multiplications; zero for one that is never worth it."""
        usable = {v for v, seen in self.seen.items() if np.isfinite(seen.peak).all()}
        work = [
            layer.work(self.seen[layer.activation])
            if layer.activation in usable and self.axes[layer.activation] == -1
            else 0
            for layer in self.products
        ]
        work += [_TABLE_SHARE * sum(work)] * len(self.tables)
        work += [
            int8_conv.work(node, self.seen)
            if {node.inputs[0], int8_conv.result_of(node)} <= usable
            else 0
            for node in self.convolutions
        ]
        shares = [own / (sum(work) or 1) for own in work]
        least = min(_MIN_SHARE, 0.1 / len(shares))
        return [share if share >= least else 0 for share in shares]

    def equalize(self, settings: dict[str, Any]) -> None:
        if settings["smoothing"]:
            int8_conv.equalize(self.model.graph, self.seen, settings["smoothing"])

    def quantize(self, chosen: Collection[int], settings: dict[str, Any]) -> None:
        first = self.first_convolution
        convolutions = [node for i, node in enumerate(self.convolutions, first) if i in chosen]
        int8_conv.quantize_convolutions(
            self.model.graph, convolutions, self.seen, settings["calibration"]
        )
        normalized = int8_matmul.normalized(self.model.graph)
        # Last to first, since a layer's smoothing may fold into the weights of the one before.
        for index, layer in reversed(list(enumerate(self.products))):
            if index in chosen:
                seen = self.seen[layer.activation]
                sharing = settings.get("sharing", 0) if layer.activation in normalized else 0
                int8_matmul.quantize_products(
                    layer, seen, settings["smoothing"], sharing, settings.get("static", False)
                )
        for index, node in enumerate(self.tables, len(self.products)):
            if index in chosen:
                int8_matmul.quantize_table(node)


def prepared(model: ir.Model, settings: dict[str, Any]) -> ir.Model:
    """Static weights need a scale for each channel, which came with opset 13."""
    has_convolutions = any(node.op_type == "Conv" for node in model.graph)
    return modernize(model, 13 if has_convolutions or settings.get("static") else 11)


def _keep_nan(graph: ir.Graph, reaches: dict[str, list[str]], shares_scales: bool) -> None:
    """int8 has no NaN, so a zero goes around it, which is NaN if its row holds one."""
    for value in (own for own in graph.inputs if own.name in reaches):
        add, readers = Builder(graph[0]), value.uses()
        zero = np.zeros((), (value.dtype or ir.DataType.FLOAT).numpy())
        zeros = add("Mul", value, zero)
        if shares_scales:  # One NaN in a shared scale would spoil every row of the batch.
            finite = add("Where", add("IsNaN", zeros), zero, value)
            for reader, index in readers:
                reader.replace_input_with(index, finite)
        if graph.opset_imports[""] < 13:
            rows = add("ReduceSum", add("Flatten", zeros), axes=[1])
        else:
            rows = add("ReduceSum", add("Flatten", zeros), integers([1]))
        for index, output in enumerate(graph.outputs):
            if (name := output.name) in reaches[value.name or ""]:
                # These need not be in order yet: the graph is sorted before it is saved.
                flat = add("Add", add("Flatten", output), add("Cast", rows, to=output.dtype))
                guarded = add("Reshape", flat, add("Shape", output))
                guarded.type, guarded.shape = output.type, output.shape
                output.name, guarded.name = f"{name}_{len(graph)}", name
                graph.outputs[index] = guarded


def quantize(model: ir.Model, request: Build) -> Rewritten:
    layers = Layers(prepared(model, request.settings))
    layers.calibrate(request.bundle.main, request.libraries)
    shares, kept = layers.shares(), request.settings.get("float_layers", ())
    chosen = {index for index, share in enumerate(shares) if share and index not in kept}
    if not chosen:
        raise NothingToDoError("no layer is left to quantize")
    layers.equalize(request.settings)
    layers.quantize(chosen, request.settings)
    shared = sum(node.op_type == "DynamicQuantizeLinear" for node in model.graph)
    _keep_nan(model.graph, load_rules().nan_reaches, bool(shared))
    return model, {
        "layers": len(shares),
        "int8_layers": len(chosen),
        "shared_scales": shared,
        "int8_share": round(sum(shares[index] for index in chosen), 3),
    }
