"""The int8 recipe: find a graph's layers, and quantize all but those kept in float32."""

import functools
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxd.messages import Build, MeasureSensitivity, SessionChanges
from onnxd.worker.graph.editing import Builder, reduce
from onnxd.worker.recipes import (
    Additions,
    NothingToDoError,
    Rewritten,
    equalization,
    int8_attention,
    int8_conv,
    int8_matmul,
    int8_static,
    modernize,
)
from onnxd.worker.recipes import int8_static_attention as attention
from onnxd.worker.recipes.calibration import ChannelStats, calibrate
from onnxd.worker.recipes.int8_matmul import Products
from onnxd.worker.recipes.preprocessing import layer_input, unmixed_values
from onnxd.worker.recipes.quantizer import Layer, Quantizer
from onnxd.worker.recipes.range_guard import first_convolution_result, static_activations
from onnxd.worker.reference.probes import load_rules
from onnxd.worker.samples.batches import Batch, read_batches

# A layer with less than this share of the multiplications gains no speed, and only adds error.
_MIN_WORK_SHARE = 0.002
# Nor do convolutions that have less than this share between them, as a vision transformer's patches
# do. They would bring static scales, and most of the error on a dark or blurred photo.
_MIN_CONVOLUTIONS_SHARE = 0.02
# One wild feature, such as -999 for a gap, would set its row's scale and round the others away.
# So a product of an input's own features stays in float32, unless it has this share of the work.
_MIN_FIRST_PRODUCT_SHARE = 0.15
# Quantizing an embedding table saves only space. Mixed precision values that saving as this share
# of the products' multiplications.
_TABLE_WORK_SHARE = 0.1
# A static scale must give a typical row's deviation this many steps. Fewer do for an attention's
# result, whose rounding adds little to the model's error.
_MIN_STEPS, _MIN_STEPS_OF_AVERAGE = 8, 4


def _has_full_range(settings: dict[str, Any]) -> bool:
    """Whether layers with static scales use all 8 bits of their weights, which needs VNNI.

    The other layers never do: they gain too little to justify requiring such a processor.
    """
    return bool(settings.get("has_vnni"))


class GraphLayers:
    """A graph's layers, numbered in order: groups of products, tables, then convolutions."""

    def __init__(self, model: ir.Model, settings: dict[str, Any]) -> None:
        self.graph, self._settings = model.graph, settings
        self.products = int8_matmul.find_products(self.graph)
        self.tables = int8_matmul.find_tables(self.graph)
        self.convolutions = int8_conv.find_convolutions(self.graph)
        if not self.products and not self.convolutions:
            raise NothingToDoError("it has no large product or convolution outside control flow")
        self.first_convolution = len(self.products) + len(self.tables)
        is_attention_static = bool(settings.get("static_attention"))
        rounds_scores = is_attention_static and _has_full_range(settings)
        self.scores = attention.find_scores(self.graph, self.products) if rounds_scores else []
        self.averages = attention.find_averages(self.products) if settings.get("static") else {}
        self.channel_axes = {layer.activation: -1 for layer in self.products}
        self.channel_axes |= {factor.value: -1 for factors in self.scores for factor in factors}
        if is_attention_static:  # Without its values' range, a result gets a scale for each row.
            self.channel_axes |= {values: -1 for values in self.averages.values() if values}
        self.channel_axes |= dict.fromkeys(int8_conv.values_to_calibrate(self.graph), 1)
        self.stats: dict[ir.Value, ChannelStats] = {}

    def calibrate(self, path: Path, libraries: tuple[str, ...]) -> None:
        axes = {value.name or "": axis for value, axis in self.channel_axes.items()}
        layer_inputs = {int8_conv.input_of(node).name for node in self.convolutions}
        layer_inputs |= {layer.activation.name for layer in self.products}
        self.use_stats(calibrate(path, axes, layer_inputs, libraries))

    def use_stats(self, stats_by_name: dict[str, ChannelStats]) -> None:
        for value in self.channel_axes:
            if value.name in stats_by_name:
                self.stats[value] = stats_by_name[value.name]

    def describe(self) -> list[Layer]:
        """Each layer is a kind of its own, so that its error is measured alone."""
        work = self._work()
        total_work = sum(work) or 1
        min_share = min(_MIN_WORK_SHARE, 0.1 / len(work))
        convolutions_share = sum(work[self.first_convolution :]) / total_work
        end = len(work) if convolutions_share >= _MIN_CONVOLUTIONS_SHARE else self.first_convolution
        unmixed = unmixed_values(self.graph)
        min_shares = {
            index: _MIN_FIRST_PRODUCT_SHARE
            for index, layer in enumerate(self.products)
            if layer.activation in unmixed
        }
        return [
            Layer(
                work=layer_work,
                kind=index,
                worth_quantizing=index < end
                and layer_work / total_work >= min_shares.get(index, min_share),
                is_convolution=index >= self.first_convolution,
            )
            for index, layer_work in enumerate(work)
        ]

    def _work(self) -> list[float]:
        """Each layer's multiplications for a sample, or zero if it lacks usable statistics."""
        finite = {value for value, stats in self.stats.items() if np.isfinite(stats.peak).all()}
        work: list[float] = []
        for layer in self.products:
            usable = layer.activation in finite and self.channel_axes[layer.activation] == -1
            work.append(layer.work(self.stats[layer.activation]) if usable else 0)
        work += [_TABLE_WORK_SHARE * sum(work)] * len(self.tables)
        for node in self.convolutions:
            usable = int8_conv.input_of(node) in finite and int8_conv.result_of(node) in finite
            work.append(int8_conv.work(node, self.stats) if usable else 0)
        return work

    def equalize(self) -> None:
        equalization.narrow_addends(self.graph, self.stats)
        if smoothing := self._settings["smoothing"]:
            equalization.equalize(self.graph, self.stats, smoothing)

    def _quantize_static(self, layer: Products) -> None:
        stats = self.stats[layer.activation]
        quantize = functools.partial(
            int8_static.quantize_products, layer, has_vnni=_has_full_range(self._settings)
        )
        values = self.averages.get(layer.activation)
        if layer.activation not in self.averages:
            quantize(stats, min_steps=_MIN_STEPS)
        elif wide := attention.spanning(stats, self.stats.get(values) if values else None):
            quantize(wide, min_steps=_MIN_STEPS_OF_AVERAGE)
        else:
            quantize(stats, per_row=True)

    def quantize(self, chosen: Collection[int]) -> None:
        settings = self._settings
        numbered = enumerate(self.convolutions, self.first_convolution)
        convolutions = [node for index, node in numbered if index in chosen]
        equalization.equalize_float_inputs(
            self.graph, convolutions, self.stats, settings["smoothing"]
        )
        int8_conv.quantize_convolutions(
            self.graph,
            convolutions,
            self.stats,
            settings["calibration"],
            _has_full_range(settings),
            writes_floats=bool(settings.get("static")),
        )
        for factors in self.scores:
            if all(factor.layer in chosen for factor in factors):
                attention.quantize_scores(factors, self.stats)
        normalized = int8_matmul.normalized_values(self.graph)
        # Last to first, since a layer's smoothing may fold into the weights of the layer before.
        for index, layer in reversed(list(enumerate(self.products))):
            if index not in chosen:
                continue
            if settings.get("static"):
                self._quantize_static(layer)
            else:
                stats = self.stats[layer.activation]
                sharing = settings.get("sharing", 0) if layer.activation in normalized else 0
                int8_matmul.quantize_products(layer, stats, settings["smoothing"], sharing)
        for index, node in enumerate(self.tables, len(self.products)):
            if index in chosen:
                int8_matmul.quantize_table(node)


def _calibrated_layers(
    model: ir.Model, path: Path, settings: dict[str, Any], libraries: tuple[str, ...]
) -> GraphLayers:
    # Static quantization needs a scale for each channel of the weights, which came with opset 13.
    is_static = settings.get("static") or any(node.op_type == "Conv" for node in model.graph)
    layers = GraphLayers(modernize(model, 13 if is_static else 11), settings)
    layers.calibrate(path, libraries)
    return layers


def _propagate_nan(graph: ir.Graph, watched: dict[ir.Value, ir.Value], shares_scales: bool) -> None:
    """Keep an output's row NaN when its input row holds a NaN or an infinity, which int8 lacks.

    The sum of `0 * input` over a row is NaN in that case and zero otherwise. That sum bypasses the
    quantized layers, and is added to the outputs that `nan_reaches` lists for the input.
    `watched` has for each input the value in which to look.
    """
    nan_reaches = load_rules().nan_reaches
    for given, value in watched.items():
        if given.name not in nan_reaches:
            continue
        add, readers = Builder(graph[0]), value.uses()
        zero = np.zeros((), (given.dtype or ir.DataType.FLOAT).numpy())
        zero_or_nan = add("Mul", value, zero)
        if shares_scales:  # One NaN in a shared scale would spoil every row of the batch.
            finite = add("Where", add("IsNaN", zero_or_nan), zero, value)
            for reader, index in readers:
                reader.replace_input_with(index, finite)
        row_sums = reduce(add, "ReduceSum", add("Flatten", zero_or_nan), [1], keepdims=1)
        for index, output in enumerate(graph.outputs):
            name = output.name
            if name in nan_reaches[given.name]:
                # These nodes are out of order for now: the graph is sorted before it is saved.
                flat = add("Add", add("Flatten", output), add("Cast", row_sums, to=output.dtype))
                guarded = add("Reshape", flat, add("Shape", output))
                guarded.type, guarded.shape = output.type, output.shape
                output.name, guarded.name = f"{name}_{len(graph)}", name
                graph.outputs[index] = guarded


def quantize(model: ir.Model, request: Build) -> Rewritten:
    settings = request.settings
    graph_layers = _calibrated_layers(
        model, request.bundle.main, settings, request.bundle.libraries
    )
    layers = graph_layers.describe()
    kept_out = {number - settings["first_layer"] for number in settings.get("float_layers", ())}
    chosen = {index for index, layer in enumerate(layers) if layer.worth_quantizing} - kept_out
    if not chosen:
        raise NothingToDoError("no layer is left to quantize")
    graph_layers.equalize()
    layer_inputs = {value: layer_input(value) for value in model.graph.inputs}
    graph_layers.quantize(chosen)
    int8_attention.fuse_projections(model.graph)
    shared_scales = sum(node.op_type == "DynamicQuantizeLinear" for node in model.graph)
    _propagate_nan(model.graph, layer_inputs, shared_scales > 0)
    int8_work = sum(layers[index].work for index in chosen)
    static_scales = len(static_activations(model.graph))
    facts = {
        "layers": len(layers),
        "int8_layers": len(chosen),
        "shared_scales": shared_scales,
        "static_scales": static_scales,
        # A row may clip, or be so faint that int8 errs several times as far as on the samples.
        "needs_guard": bool(static_scales or first_convolution_result(model.graph)),
        "int8_share": round(int8_work / sum(layer.work for layer in layers), 3),
    }
    requires = (
        {"cpu_features": {"vnni": True}} if static_scales and _has_full_range(settings) else {}
    )
    return model, facts, Additions(session=SessionChanges(requires=requires))


class CalibratedQuantizer(Quantizer):
    def __init__(self, request: MeasureSensitivity) -> None:
        super().__init__(request)
        # By graph, then by the activation's name.
        self._stats: dict[str, dict[str, ChannelStats]] = {}

    def prepare(self, model: ir.Model, path: Path) -> list[Layer]:
        settings = self.request.settings
        graph_layers = _calibrated_layers(model, path, settings, self.request.bundle.libraries)
        layers = graph_layers.describe()
        graph_layers.equalize()
        self._stats[path.name] = {
            value.name or "": stats for value, stats in graph_layers.stats.items()
        }
        return layers

    def quantize(self, model: ir.Model, graph: str, indices: Collection[int]) -> None:
        graph_layers = GraphLayers(model, self.request.settings)
        graph_layers.use_stats(self._stats[graph])
        graph_layers.quantize(indices)

    def batches(self) -> list[Batch]:
        """Smallest first, so that a slow model can be held to a single sample for each layer."""
        return sorted(read_batches("tune"), key=lambda batch: batch.rows)

    def has_enough_batches(self, run_seconds: Sequence[float], group_count: int) -> bool:
        """Stop if one more batch like the last would pass a group's part of the time."""
        return sum(run_seconds) + run_seconds[-1] > self.request.seconds / group_count
