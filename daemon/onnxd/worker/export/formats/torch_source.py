"""Export a PyTorch module, falling back through strategies that cannot hide a wrong graph."""

import functools
import re
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from torch.overrides import TorchFunctionMode

from onnxd.messages import Export, StageError
from onnxd.worker.errors import explained
from onnxd.worker.export.formats.axes import Axes, find_axes, resized
from onnxd.worker.export.formats.examples import Example
from onnxd.worker.export.formats.flat import Flat
from onnxd.worker.graph import editing
from onnxd.worker.inputs.dimensions import BATCH
from onnxd.worker.reference.source import Source, Strategy
from onnxd.worker.sessions import runtime_limits
from onnxd.worker.values import Values

DEFAULT_OPSET = 20
_LONGEST_EDGE = 4096


class _ValueReads(TorchFunctionMode):
    """Notes the lines at which Python reads a tensor's values, which a trace would freeze."""

    READS = frozenset(
        {"__bool__", "__int__", "__float__", "__index__", "__array__", "__contains__"}
        | {"item", "tolist", "numpy", "equal", "allclose", "is_nonzero"}
    )

    def __init__(self) -> None:
        super().__init__()
        self.lines: set[tuple[str, int]] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in self.READS:
            frame: Any = sys._getframe(1)
            while frame:
                self.lines.add((frame.f_code.co_filename, frame.f_lineno))
                inside_torch = frame.f_globals.get("__name__", "").startswith("torch.")
                frame = frame.f_back if inside_torch else None
        return func(*args, **(kwargs or {}))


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
        self.flat = Flat(self.prepared(module), example)
        self.flat.inputs = {
            name: tensor.float() if tensor.is_floating_point() and format != "pt2" else tensor
            for name, tensor in self.flat.inputs.items()
        }
        self.hints.examples = {name: t.numpy() for name, t in self.flat.inputs.items()}
        self._guards_on_data = False
        self.hints.versions["torch"] = str(torch.__version__)
        hint = "Check that the example inputs or samples have the shapes and types that it takes."
        shapes = ", ".join(f"{name} {list(t.shape)}" for name, t in self.flat.inputs.items())
        with explained("definition", f"The model does not run on {shapes or 'no inputs'}", hint):
            self.outputs = list(self.run(self.hints.examples))
        if not self.outputs:
            raise StageError("definition", "The model returns no tensor.", "Return its results.")
        self.axes = example.axes or find_axes(self.flat, request.shapes)
        for input_name, own in self.axes.items():
            shape = self.flat.inputs[input_name].shape
            self.hints.sizes |= {s: shape[axis] for axis, s in own.items() if s != BATCH}

    def prepared(self, module: torch.nn.Module) -> torch.nn.Module:
        # The fast path of PyTorch's transformer layers zeroes padding, and cannot be exported.
        torch.backends.mha.set_fastpath_enabled(False)
        return module.float().eval()

    def run(self, feeds: Values) -> Values:
        tensors = [torch.from_numpy(np.array(feeds[name])) for name in self.flat.inputs]
        with torch.no_grad():
            outputs = self.flat.named_outputs(*tensors)
        return {name: tensor.detach().numpy().copy() for name, tensor in outputs.items()}

    def strategies(self) -> Iterator[Strategy]:
        batch_only = {
            n: {a: s for a, s in own.items() if s == BATCH} for n, own in self.axes.items()
        }
        scripted = isinstance(self.flat.model, torch.jit.ScriptModule)
        exporters = {"torch.export": self._captured, "tracing": self._traced}
        for axes in [self.axes] + [batch_only] * (batch_only != self.axes):
            for name, exporter in list(exporters.items())[scripted:]:
                label = name if axes is self.axes else f"{name}, with only the batch dynamic"
                yield label, functools.partial(self._write, exporter, axes)

    def _example(self, axes: Axes) -> tuple[torch.Tensor, ...]:
        # An axis of size one is taken for fixed, whatever the exporter is told.
        sizes = {symbol: 5 for symbol, size in self.hints.sizes.items() if size == 1}
        return tuple(resized(self.flat.inputs, axes, {BATCH: 2, **sizes}))

    def _write(self, exporter: Any, axes: Axes, target: Path) -> None:
        try:
            self.finish(exporter(axes, target), axes, target)
        except torch.onnx.OnnxExporterError as error:
            self._guards_on_data |= "GuardOnDataDependentSymNode" in str(error)
            raise

    def finish(self, model: ir.Model, axes: Axes, target: Path) -> None:
        self._name_dimensions(model, axes)
        passes.ClearMetadataAndDocStringPass()(model)  # It holds this machine's paths.
        model.ir_version = min(model.ir_version, runtime_limits()[1])
        if self.request.opset and model.opset_imports[""] != self.opset:
            raise ValueError(f"it gave opset {model.opset_imports['']}, not {self.opset}")
        editing.save(model, target)

    def _captured(self, axes: Axes, _: Path) -> ir.Model:
        dynamic = tuple(
            dict.fromkeys(axes.get(n, ()), torch.export.Dim.AUTO) for n in self.flat.inputs
        )
        program = torch.onnx.export(
            self.flat,
            self._example(axes),
            input_names=list(self.flat.inputs),
            output_names=self.outputs,
            dynamic_shapes=(dynamic,),
            opset_version=self.opset,
            verbose=False,
        )
        assert program is not None and program.exported_program is not None
        limits = {str(k): v for k, v in program.exported_program.range_constraints.items()}
        # A branch on a size becomes a range that ONNX does not enforce, so verify just outside it.
        # The edges stay for later strategies, since a trace freezes the same branch.
        for value in program.model.graph.inputs:
            for axis, symbol in axes.get(value.name or "", {}).items():
                if value.shape and (limit := limits.get(str(value.shape[axis]))):
                    outside = [limit.lower - 1] * bool(limit.lower > 2)
                    outside += [limit.upper + 1] * bool(limit.upper < _LONGEST_EDGE)
                    self.hints.edges += [{symbol: int(size)} for size in outside]
        return program.model

    def _traced(self, axes: Axes, target: Path) -> ir.Model:
        example = self._example(axes)
        with _ValueReads() as reads, torch.no_grad():
            self.flat(*(tensor.clone() for tensor in example))
        scratch = target.parent.parent.with_name("traced") / "model.onnx"
        scratch.parent.mkdir(exist_ok=True)
        scripted = isinstance(self.flat.model, torch.jit.ScriptModule)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.onnx.export(
                torch.jit.trace(self.flat, example, check_trace=False) if scripted else self.flat,  # type: ignore[no-untyped-call]
                example,
                scratch,
                input_names=list(self.flat.inputs),
                output_names=self.outputs,
                dynamic_axes=axes,
                opset_version=self.opset,
                dynamo=False,
            )
        frozen = {(w.filename, w.lineno) for w in caught if w.category.__name__ == "TracerWarning"}
        # A size can depend on values too, as after a mask; torch.export tells when one does.
        own = {place for place in frozen if "site-packages" not in place[0]}
        for file, line in sorted(frozen & reads.lines or (own if self._guards_on_data else ())):
            raise StageError(
                "data-dependent",
                f"The model has a branch on tensor values, or reads them into Python "
                f"({Path(file).name}, line {line}). An export would freeze the example's side.",
                "Use torch.where or torch.cond there, or drop the model as "
                "torch.jit.script(model).",
            )
        if frozen:  # It branches on sizes somewhere, so verify far from the example as well.
            far = (
                (symbol, size * times)
                for symbol, size in self.hints.sizes.items()
                for times in (4, 16)
            )
            self.hints.edges += [{BATCH: 17}, *({s: n} for s, n in far if n <= _LONGEST_EDGE // 4)]
        return ir.load(scratch)

    def _name_dimensions(self, model: ir.Model, axes: Axes) -> None:
        names: dict[Any, str] = {}
        for value in model.graph.inputs:
            for axis, symbol in axes.get(value.name or "", {}).items():
                assert value.shape is not None
                if not isinstance(value.shape[axis], int):
                    names[str(value.shape[axis])] = symbol
                elif symbol == BATCH:
                    raise ValueError(f'it fixed the batch of "{value.name}" at {value.shape[axis]}')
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
        return StageError(
            "export",
            f"No export of {self.name} gives PyTorch's answers. {attempts}",
            "Rewrite what the errors name with operators that ONNX has, and without branches on "
            "sizes or values. The log has each error in full.",
        )
