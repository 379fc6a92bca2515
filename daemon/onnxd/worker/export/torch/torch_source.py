"""Export a PyTorch module, falling back through strategies that cannot hide a wrong graph."""

import contextlib
import functools
import json
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import onnx_ir as ir
import onnxscript.optimizer
import torch
from onnx_ir.passes import common as passes
from onnxscript.rewriter import onnx_fusions

from onnxd.messages import Export, StageError
from onnxd.runtime.session import DEFAULTS
from onnxd.worker.errors import explained, listed
from onnxd.worker.export.source import Source, Strategy
from onnxd.worker.export.torch import branches, capture, corrections, departures, symbolics
from onnxd.worker.export.torch.axes import (
    Axes,
    find_axes,
    fixed_sizes,
    name_dimensions,
    resized,
    symbols_of,
    varied_symbols,
)
from onnxd.worker.export.torch.example import Example
from onnxd.worker.export.torch.first_call import UncalledModel
from onnxd.worker.export.torch.flat import Flat
from onnxd.worker.export.torch.layers import exportable
from onnxd.worker.export.torch.operators import Translating
from onnxd.worker.export.torch.reads import Watch, frozen_reads
from onnxd.worker.graph import editing
from onnxd.worker.graph.epsilons import keeping_epsilons
from onnxd.worker.graph.narrow import narrow_doubles
from onnxd.worker.inputs.dimensions import BATCH
from onnxd.worker.reference.probes import Run
from onnxd.worker.sessions import runtime_limits
from onnxd.worker.values import Values

DEFAULT_OPSET = 20
# A branch on a size is probed if it lies within this factor of the example's size.
_MAX_PROBE_GROWTH = 4
# It is also probed up to these sizes. They are lower for a large model, because the cost of
# attention grows with the square of a length.
_MAX_PROBE_SIZE = 8193
_MAX_LARGE_MODEL_PROBE_SIZE = 1025
_MAX_LARGE_MODEL_PROBE_BATCH = 64
_LARGE_MODEL_PARAMETERS = 10**7
# No probe has more elements than this in its inputs and outputs together.
_MAX_PROBE_ELEMENTS = 10**8

# Takes the axes to keep dynamic, and the path at which the graph will be saved.
_Exporter = Callable[[Axes, Path], ir.Model]


class TorchSource(Source):
    def __init__(
        self, format: str, name: str, request: Export, module: Any, example: Example
    ) -> None:
        super().__init__(format, name)
        self.request = request
        self.opset = request.opset or DEFAULT_OPSET
        max_opset, _ = runtime_limits()
        if self.opset > max_opset:
            message = (
                f"opset = {self.opset} is past {max_opset}, the newest that the runtime loads."
            )
            raise StageError("options", message, "Lower `opset` in the options file, or remove it.")
        # The fast path of PyTorch's transformer layers zeroes padding, and cannot be exported.
        torch.backends.mha.set_fastpath_enabled(False)
        self.flat = flat = Flat(module, example)
        if format != "pt2":  # A program's mode and types were settled when it was captured.
            departures.refuse_sparse_attention(module, name)
            self.notes += departures.prepare(module)
        self.hints.versions["torch"] = str(torch.__version__)
        self._branches: set[branches.Branch] = set()
        # If every strategy fails, this is reported in place of their errors.
        self._known_cause: StageError | None = None
        self._guards_on_data = False
        # An export that fixed some sizes, which is kept as a fallback.
        self._partly_fixed: ir.Model | None = None
        # Sizes far from the example's, at which to verify a trace.
        self._far_sizes: list[dict[str, int]] = []
        if format == "huggingface":  # That has run already, when its inputs were found.
            self._explore(example)
        else:
            with contextlib.closing(UncalledModel(module, example)) as uncalled:
                self._explore(example)
                self.notes += uncalled.require_same_answers(flat, self.axes, request.shapes)
        self.hints.examples = {name: tensor.numpy() for name, tensor in flat.inputs.items()}
        for input_name, symbols in self.axes.items():
            for axis, symbol in symbols.items():
                if symbol != BATCH:
                    self.hints.sizes[symbol] = flat.inputs[input_name].shape[axis]
        if flat.inputs and BATCH not in symbols_of(self.axes):
            self.notes.append("No axis of its inputs is a dynamic batch of independent rows.")
        if flat.is_detector:
            self.hints.task = "detect"
            self.hints.image_defaults = {"resize": ()}

    def _explore(self, example: Example) -> None:
        """Run the model, to find the types of its inputs and their dynamic axes."""
        flat, request = self.flat, self.request
        if self.format != "pt2":
            departures.choose_input_types(flat)
        self._needs_translation = self._run_example()
        self.axes = example.axes or find_axes(flat, request.shapes, bool(request.drop.samples))

    def _run_example(self) -> bool:
        """Run the example, and return whether it called an operator that has a translation."""
        flat, watch = self.flat, Watch()
        hint = "Check that the example inputs or samples have the shapes and types that it takes."
        shapes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in flat.inputs.items())
        with explained("definition", f"The model does not run on {shapes or 'no inputs'}", hint):
            try:
                flat.outputs = departures.first_run(flat)
                with watch:
                    self.notes += departures.frozen_and_dropped(flat)
                flat.keep_answers()
            except RuntimeError as error:
                if "require grad" in str(error):
                    raise departures.AUTOGRAD_ERROR from None
                raise error from None
        if not flat.outputs:
            raise StageError("definition", "The model returns no tensor.", "Return its results.")
        if watch.operators & {"grad", "backward"}:
            self._known_cause = departures.AUTOGRAD_ERROR
        quantized_layers = [
            name
            for name, layer in flat.model.named_modules()
            if ".quantized." in type(layer).__module__
        ]
        if quantized_layers:
            self._known_cause = departures.quantized_error(self.name, quantized_layers)
        return watch.needs_translation

    def run(self, feeds: Values) -> Values:
        return self.flat.run(feeds)

    def harmless_variant(self) -> tuple[str, Run]:
        def run(feeds: Values) -> Values:
            with self.flat.undoing_changes(), departures.Rounding():
                return self.flat.run_as_it_is(feeds)

        return "when only its rounding changes", run

    def strategies(self) -> Iterator[Strategy]:
        exporters: dict[str, _Exporter] = {"torch.export": self._captured, "tracing": self._traced}
        # torchvision's detectors have special code for the tracer.
        if isinstance(self.flat.model, torch.jit.ScriptModule) or self.flat.is_detector:
            del exporters["torch.export"]
        for name, exporter in exporters.items():
            yield name, functools.partial(self._write, exporter, self.axes)
        if model := self._partly_fixed:
            yield "torch.export, with fixed sizes", functools.partial(self.finish, model, self.axes)
        batch_only = {
            name: {axis: symbol for axis, symbol in symbols.items() if symbol == BATCH}
            for name, symbols in self.axes.items()
        }
        if batch_only != self.axes:
            for name, exporter in exporters.items():
                label = f"{name}, with only the batch dynamic"
                yield label, functools.partial(self._write, exporter, batch_only)

    def _example_sizes(self) -> dict[str, int]:
        # The exporters fix an axis of size 1, even if they are told that it is dynamic.
        sizes = {BATCH: 2}
        for name, symbols in self.axes.items():
            for axis, symbol in symbols.items():
                if symbol != BATCH:
                    size = self.flat.inputs[name].shape[axis]
                    sizes[symbol] = size if size > 1 else 5
        return sizes

    def _example(self, axes: Axes) -> tuple[torch.Tensor, ...]:
        return tuple(resized(self.flat.inputs, axes, self._example_sizes()))

    def _write(self, exporter: _Exporter, axes: Axes, target: Path) -> None:
        self.flat.modes = [Translating()] if self._needs_translation else []
        try:
            with self.flat.undoing_changes(), exportable(self.flat.model):
                model = exporter(axes, target)
        except torch.onnx.OnnxExporterError as error:
            if capture.guards_on_data(error):
                self._guards_on_data = True
            raise
        if fixed := fixed_sizes(model, axes):
            is_fallback = axes is self.axes and BATCH not in fixed
            self._partly_fixed = model if is_fallback else None
            described = [f"{symbol} at {size}" for symbol, size in fixed.items()]
            raise ValueError(f"it fixed {listed(described)}")
        self.finish(model, axes, target)

    def finish(self, model: ir.Model, axes: Axes, target: Path) -> None:
        corrections.correct(model)
        name_dimensions(model, axes)
        self.export_notes = narrow_doubles(model)
        dynamic = symbols_of(axes) - fixed_sizes(model, axes).keys()
        if lost := symbols_of(self.axes) - dynamic:
            if needed := lost & varied_symbols(self.flat, self.axes, self.request.shapes):
                raise ValueError(f"it fixed {listed(sorted(needed))}, which [shapes] varies")
            self.export_notes.append(
                f"The source takes any {listed(sorted(lost))}, and the graph only the example's."
            )
        self._probe_or_refuse_branches(model, axes, dynamic)
        passes.ClearMetadataAndDocStringPass()(model)  # The metadata holds local paths.
        if self.hints.defaults:
            model.metadata_props[DEFAULTS] = json.dumps(self.hints.defaults)
        _, max_ir_version = runtime_limits()
        model.ir_version = min(model.ir_version, max_ir_version)
        if self.request.opset and model.opset_imports[""] != self.opset:
            raise ValueError(f"it gave opset {model.opset_imports['']}, not {self.opset}")
        editing.save(model, target)

    def _probe_or_refuse_branches(self, model: ir.Model, axes: Axes, dynamic: set[str]) -> None:
        """A graph keeps only the example's side of a branch on a size.

        The other side gets a probe. If that probe would be too large, the graph refuses the size.
        """
        self.hints.edges = list(self._far_sizes)
        self.hints.limits = {}
        for symbol, size in sorted(self._branches):
            if symbol not in dynamic:
                continue
            if self._can_probe(symbol, size):
                self.hints.edges.append(self._example_sizes() | {symbol: size})
            elif symbol not in self.hints.limits:
                self.hints.limits[symbol] = size
                branches.refuse_from(model, axes, symbol, size)
                self.export_notes.append(
                    f"The graph refuses a {symbol} of {size:,} or more. The source's code "
                    "branches there, and that is too large to verify."
                )

    def _can_probe(self, symbol: str, size: int) -> bool:
        growth = size / self._example_sizes()[symbol]
        if growth * self.flat.elements > _MAX_PROBE_ELEMENTS:
            return False
        if growth <= _MAX_PROBE_GROWTH:
            return True
        parameters = sum(parameter.numel() for parameter in self.flat.model.parameters())
        if parameters <= _LARGE_MODEL_PARAMETERS:
            return size <= _MAX_PROBE_SIZE
        if symbol == BATCH:
            return size <= _MAX_LARGE_MODEL_PROBE_BATCH
        return size <= _MAX_LARGE_MODEL_PROBE_SIZE

    def _captured(self, axes: Axes, _: Path) -> ir.Model:
        program = capture.capture(self.flat, self._example(axes), axes)
        model, found_branches = capture.translate(program, self.flat, axes, self.opset)
        # Later strategies need these too, since a trace freezes the same branches.
        self._branches.update(found_branches)
        with keeping_epsilons():
            onnxscript.optimizer.optimize_ir(model)
        onnx_fusions.fuse(model)
        return model

    def _traced(self, axes: Axes, target: Path) -> ir.Model:
        example, flat, watch = self._example(axes), self.flat, Watch()
        scratch = target.parent.parent.with_name("traced") / "model.onnx"
        scratch.parent.mkdir(exist_ok=True)
        flat.modes.append(watch)
        symbolics.register(self.opset)
        try:
            with warnings.catch_warnings(action="ignore"):
                module: Any = flat
                if isinstance(flat.model, torch.jit.ScriptModule):
                    module = torch.jit.trace(flat, example, check_trace=False)  # type: ignore[no-untyped-call]
                torch.onnx.export(
                    module,
                    example,
                    scratch,
                    input_names=list(flat.inputs),
                    output_names=flat.outputs,
                    dynamic_axes=axes,
                    opset_version=self.opset,
                    dynamo=False,
                )
        finally:
            self._refuse_frozen_reads(example, watch)
        self._branches.update(branches.from_comparisons(watch.comparisons, self._example_sizes()))
        # The model branches on sizes somewhere, so verify it far from the example as well.
        if watch.reads:
            self._far_sizes = [{BATCH: 17}]
            for symbol, size in self.hints.sizes.items():
                for far_size in (4 * size, 16 * size):
                    if far_size < _MAX_LARGE_MODEL_PROBE_SIZE:
                        self._far_sizes.append({symbol: far_size})
        return ir.load(scratch)

    def _refuse_frozen_reads(self, example: tuple[torch.Tensor, ...], traced: Watch) -> None:
        frozen = frozen_reads(self.flat, example, traced, self._guards_on_data)
        if not frozen:
            return
        line = min(frozen)
        message = (
            f"The model has a branch on tensor values, or reads them into Python "
            f"({Path(line.file).name}, line {line.number}). "
            "An export would freeze the example's side."
        )
        hint = "Use torch.where or torch.cond there, or drop the model as torch.jit.script(model)."
        if self._known_cause is None:
            self._known_cause = StageError("data-dependent", message, hint)
        raise ValueError(message)

    def failure(self, errors: dict[str, str]) -> StageError:
        if self._known_cause is not None:
            return self._known_cause
        attempts = " ".join(
            f"({number}) {name}: {text}" for number, (name, text) in enumerate(errors.items(), 1)
        )
        return StageError(
            "export",
            f"No export of {self.name} gives PyTorch's answers. {attempts}",
            "Rewrite what the errors name with operators that ONNX has, and without branches on "
            "sizes or values. The log has each error in full.",
        )
