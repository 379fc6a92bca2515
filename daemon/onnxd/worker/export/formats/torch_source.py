"""Export a PyTorch module, falling back through strategies that cannot hide a wrong graph."""

import functools
import json
import re
import warnings
from collections.abc import Iterable, Iterator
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
from onnxd.worker.export.formats import branches, capture, departures
from onnxd.worker.export.formats.axes import Axes, find_axes, resized
from onnxd.worker.export.formats.examples import Example
from onnxd.worker.export.formats.flat import Flat
from onnxd.worker.export.formats.layers import exportable
from onnxd.worker.export.formats.operators import TRANSLATIONS, Translating
from onnxd.worker.export.formats.reads import Watch, only_validates
from onnxd.worker.graph import editing
from onnxd.worker.graph.narrow import narrow_doubles
from onnxd.worker.inputs.dimensions import BATCH
from onnxd.worker.reference.probes import Run
from onnxd.worker.reference.source import Source, Strategy
from onnxd.worker.sessions import runtime_limits
from onnxd.worker.values import Values

DEFAULT_OPSET = 20
# Attention grows with the square of a length, so a large model is probed less far.
_LONGEST_PROBE, _LONGEST_IF_LARGE, _LARGE_MODEL, _MAX_PROBE_NUMBERS = 8193, 1025, 10**7, 10**8


class TorchSource(Source):
    def __init__(
        self, format: str, name: str, request: Export, module: Any, example: Example
    ) -> None:
        super().__init__(format, name)
        self.request, self.opset = request, request.opset or DEFAULT_OPSET
        if self.opset > runtime_limits()[0]:
            message = (
                f"opset = {self.opset} is past {runtime_limits()[0]}, the newest that "
                "the runtime loads."
            )
            raise StageError("options", message, "Lower `opset` in the options file, or remove it.")
        # The fast path of PyTorch's transformer layers zeroes padding, and cannot be exported.
        torch.backends.mha.set_fastpath_enabled(False)
        self.flat = flat = Flat(module, example)
        if format != "pt2":  # A program's mode and types were settled when it was captured.
            self.notes += departures.prepare(module)
            departures.settle_input_types(flat)
        self.hints.examples = {name: t.numpy() for name, t in flat.inputs.items()}
        self.hints.versions["torch"] = str(torch.__version__)
        self._branches: set[branches.Branch] = set()
        self._cause: StageError | None = None
        self._guards_on_data = False
        # An export that fixed some sizes, and sizes at which to verify a trace.
        self._lenient: ir.Model | None = None
        self._far: list[dict[str, int]] = []
        self._operators = self._survey()
        self.axes = example.axes or find_axes(flat, request.shapes, bool(request.drop.samples))
        for input_name, own in self.axes.items():
            shape = flat.inputs[input_name].shape
            self.hints.sizes |= {s: shape[axis] for axis, s in own.items() if s != BATCH}
        if flat.inputs and not any(BATCH in own.values() for own in self.axes.values()):
            self.notes.append("No axis of its inputs is a dynamic batch of independent rows.")
        if flat.is_detector:
            self.hints.task, self.hints.image_defaults = "detect", {"resize": ()}

    def _survey(self) -> set[str]:
        """Run the example, and return the operators that it called."""
        flat, watch = self.flat, Watch()
        hint = "Check that the example inputs or samples have the shapes and types that it takes."
        shapes = ", ".join(f"{name} {list(t.shape)}" for name, t in flat.inputs.items())
        with explained("definition", f"The model does not run on {shapes or 'no inputs'}", hint):
            try:
                flat.outputs = departures.first_run(flat)
                with watch:
                    self.notes += departures.frozen_and_dropped(flat)
            except RuntimeError as error:
                raise departures.AUTOGRAD if "require grad" in str(error) else error from None
        if not flat.outputs:
            raise StageError("definition", "The model returns no tensor.", "Return its results.")
        if watch.operators & {"grad", "backward"}:
            self._cause = departures.AUTOGRAD
        layers = flat.model.named_modules()
        if packed := [name for name, own in layers if ".quantized." in type(own).__module__]:
            self._cause = departures.quantized(self.name, packed)
        return watch.operators

    def run(self, feeds: Values) -> Values:
        return self.flat.run(feeds)

    def harmless_variant(self) -> tuple[str, Run]:
        def run(feeds: Values) -> Values:
            with departures.Rounding():
                return self.flat.run(feeds)

        return "when only its rounding changes", run

    def strategies(self) -> Iterator[Strategy]:
        batch_only = {
            n: {a: s for a, s in own.items() if s == BATCH} for n, own in self.axes.items()
        }
        exporters: dict[str, Any] = {"torch.export": self._captured, "tracing": self._traced}
        # torchvision's detectors have code of their own for the tracer.
        if isinstance(self.flat.model, torch.jit.ScriptModule) or self.flat.is_detector:
            del exporters["torch.export"]
        for name, exporter in exporters.items():
            yield name, functools.partial(self._write, exporter, self.axes)
        if model := self._lenient:
            yield "torch.export, with fixed sizes", functools.partial(self.finish, model, self.axes)
        for name, exporter in exporters.items() if batch_only != self.axes else ():
            label = f"{name}, with only the batch dynamic"
            yield label, functools.partial(self._write, exporter, batch_only)

    def _example_sizes(self) -> dict[str, int]:
        # An axis of size one is taken for fixed, whatever the exporter is told.
        return {BATCH: 2} | {
            symbol: size if (size := self.flat.inputs[name].shape[axis]) > 1 else 5
            for name, own in self.axes.items()
            for axis, symbol in own.items()
            if symbol != BATCH
        }

    def _example(self, axes: Axes) -> tuple[torch.Tensor, ...]:
        return tuple(resized(self.flat.inputs, axes, self._example_sizes()))

    def _write(self, exporter: Any, axes: Axes, target: Path) -> None:
        self.flat.modes = [Translating()] * bool(self._operators & TRANSLATIONS.keys())
        try:
            with exportable(self.flat.model):
                model = exporter(axes, target)
        except torch.onnx.OnnxExporterError as error:
            self._guards_on_data |= capture.guards_on_data(error)
            raise
        if fixed := self._fixed(model, axes):
            self._lenient = None if BATCH in fixed or axes is not self.axes else model
            raise ValueError(f"it fixed {listed([f'{s} at {n}' for s, n in fixed.items()])}")
        self.finish(model, axes, target)

    def _fixed(self, model: ir.Model, axes: Axes) -> dict[str, int]:
        return {
            symbol: size
            for value in model.graph.inputs
            for axis, symbol in axes.get(value.name or "", {}).items()
            if value.shape and isinstance(size := value.shape[axis], int)
        }

    def finish(self, model: ir.Model, axes: Axes, target: Path) -> None:
        self._name_dimensions(model, axes)
        self.export_notes = narrow_doubles(model)
        kept = {s for own in axes.values() for s in own.values()} - self._fixed(model, axes).keys()
        if lost := {s for own in self.axes.values() for s in own.values()} - kept:
            self.export_notes.append(
                f"The source takes any {listed(sorted(lost))}, and the graph only the example's."
            )
        self._probe_or_refuse(model, axes, (own for own in self._branches if own[0] in kept))
        passes.ClearMetadataAndDocStringPass()(model)  # It holds this machine's paths.
        if self.hints.defaults:
            model.metadata_props[DEFAULTS] = json.dumps(self.hints.defaults)
        model.ir_version = min(model.ir_version, runtime_limits()[1])
        if self.request.opset and model.opset_imports[""] != self.opset:
            raise ValueError(f"it gave opset {model.opset_imports['']}, not {self.opset}")
        editing.save(model, target)

    def _probe_or_refuse(
        self, model: ir.Model, axes: Axes, found: Iterable[branches.Branch]
    ) -> None:
        """A graph keeps one side of a branch on a size. The other is verified, or else refused."""
        is_large = sum(own.numel() for own in self.flat.model.parameters()) > _LARGE_MODEL
        longest, example = _LONGEST_IF_LARGE if is_large else _LONGEST_PROBE, self._example_sizes()
        self.hints.edges, self.hints.limits = list(self._far), {}
        for symbol, size in sorted(found):
            times = size / example[symbol]
            is_near = times <= 4 or size <= (
                longest // 16 if symbol == BATCH and is_large else longest
            )
            if is_near and times * self.flat.numbers <= _MAX_PROBE_NUMBERS:
                self.hints.edges.append(example | {symbol: size})
            elif self.hints.limits.setdefault(symbol, size) == size:
                branches.refuse_from(model, axes, symbol, size)
                self.export_notes.append(
                    f"The graph refuses a {symbol} of {size:,} or more. The source's code "
                    "branches there, and that is too large to verify."
                )

    def _captured(self, axes: Axes, _: Path) -> ir.Model:
        program = capture.capture(self.flat, self._example(axes), axes)
        model, found = capture.translate(program, self.flat, axes, self.opset)
        # They stay for later strategies, since a trace freezes the same branches.
        self._branches.update(found)
        onnxscript.optimizer.optimize_ir(model)
        onnx_fusions.fuse(model)
        return model

    def _traced(self, axes: Axes, target: Path) -> ir.Model:
        example, flat, traced = self._example(axes), self.flat, Watch()
        scratch = target.parent.parent.with_name("traced") / "model.onnx"
        scratch.parent.mkdir(exist_ok=True)
        scripted = isinstance(flat.model, torch.jit.ScriptModule)
        flat.modes.append(traced)
        try:
            with warnings.catch_warnings(action="ignore"):
                torch.onnx.export(
                    torch.jit.trace(flat, example, check_trace=False) if scripted else flat,  # type: ignore[no-untyped-call]
                    example,
                    scratch,
                    input_names=list(flat.inputs),
                    output_names=flat.outputs,
                    dynamic_axes=axes,
                    opset_version=self.opset,
                    dynamo=False,
                )
        finally:
            self._refuse_frozen_reads(example, traced)
        sizes = self._example_sizes()
        self._branches.update(branches.compared(traced.compared, sizes))
        if traced.reads:  # It branches on sizes somewhere, so verify far from the example as well.
            far = ((s, size * times) for s, size in self.hints.sizes.items() for times in (4, 16))
            self._far = [{BATCH: 17}, *({s: n} for s, n in far if n < _LONGEST_IF_LARGE)]
        return ir.load(scratch)

    def _refuse_frozen_reads(self, example: tuple[torch.Tensor, ...], traced: Watch) -> None:
        def run(watch: Watch, tensors: Iterable[torch.Tensor] | None = None) -> Watch:
            tensors = tensors or [own.clone() for own in example]
            with torch.no_grad(), watch:
                self.flat.call(*tensors)
            return watch

        eager = run(Watch(inputs := [own.clone() for own in example]), inputs)
        frozen = {own for own in traced.reads & eager.input_reads if not only_validates(own, run)}
        if not frozen and self._guards_on_data and eager.has_data_sizes:
            # A size depends on values too, as after a mask.
            frozen = {
                own for own in traced.reads - eager.input_reads if "site-packages" not in own.file
            }
        for file, line in sorted(frozen):
            message = (
                f"The model has a branch on tensor values, or reads them into Python "
                f"({Path(file).name}, line {line}). An export would freeze the example's side."
            )
            hint = (
                "Use torch.where or torch.cond there, or drop the model as torch.jit.script(model)."
            )
            self._cause = self._cause or StageError("data-dependent", message, hint)
            raise ValueError(message)

    def _name_dimensions(self, model: ir.Model, axes: Axes) -> None:
        names: dict[Any, str] = {}
        for value in model.graph.inputs:
            for axis, symbol in axes.get(value.name or "", {}).items():
                assert value.shape is not None
                if not isinstance(value.shape[axis], int):
                    names[str(value.shape[axis])] = symbol
        made = (output for node in model.graph.all_nodes() for output in node.outputs)
        for value in (*model.graph.inputs, *made):
            if value.shape is not None:
                value.shape = ir.Shape(
                    dim
                    if isinstance(dim, int) or dim.value is None
                    else re.sub(r"\w+", lambda word: names.get(word[0], word[0]), dim.value)
                    for dim in value.shape
                )

    def failure(self, errors: dict[str, str]) -> StageError:
        attempts = " ".join(
            f"({n}) {name}: {text}" for n, (name, text) in enumerate(errors.items(), 1)
        )
        return self._cause or StageError(
            "export",
            f"No export of {self.name} gives PyTorch's answers. {attempts}",
            "Rewrite what the errors name with operators that ONNX has, and without branches on "
            "sizes or values. The log has each error in full.",
        )
