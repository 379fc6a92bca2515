"""Captured programs: TorchScript archives and torch.export's .pt2."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from onnxd.messages import Export, StageError
from onnxd.worker.errors import explained, require_trust
from onnxd.worker.export.source import Strategy
from onnxd.worker.export.sources import shown
from onnxd.worker.export.sources.definition import Script
from onnxd.worker.export.sources.examples import example_inputs
from onnxd.worker.export.torch.axes import Axes
from onnxd.worker.export.torch.example import named
from onnxd.worker.export.torch.flat import flatten
from onnxd.worker.export.torch.torch_source import TorchSource
from onnxd.worker.graph.epsilons import keeping_epsilons
from onnxd.worker.inputs.dimensions import BATCH

_RESAVE_HINT = "Copy it again, or save it with a torch no newer than onnxd's."


# An operator's name, and its arguments by name.
_Call = tuple[str, dict[str, Any]]


def _torchscript_calls(module: Any) -> Iterator[_Call]:
    """Only the calls that behave differently in training."""
    for node in module.inlined_graph.nodes():
        if node.kind() in ("aten::dropout", "aten::feature_dropout", "aten::batch_norm"):
            names = [argument.name for argument in torch._C.parse_schema(node.schema()).arguments]
            inputs = dict(zip(names, node.inputs(), strict=True))
            arguments = {name: value.toIValue() for name, value in inputs.items()}
            # toIValue() gives None for a buffer, as if the layer kept no running mean.
            if "Tensor" in str(inputs.get("running_mean")):
                arguments["running_mean"] = True
            yield node.kind(), arguments


def _program_calls(program: torch.export.ExportedProgram) -> Iterator[_Call]:
    for node in program.graph.nodes:
        if schema := getattr(node.target, "_schema", None):
            names = (argument.name for argument in schema.arguments)
            yield schema.name, dict(zip(names, node.args, strict=False)) | node.kwargs


def _refuse_training(name: str, calls: Iterator[_Call]) -> None:
    """A capture freezes training mode, so that eval() can no longer turn that mode off."""
    for operator, arguments in calls:
        drops_out = "dropout" in operator and arguments.get("train") and arguments.get("p")
        updates_statistics = (
            "batch_norm" in operator
            and arguments.get("training")
            and arguments.get("running_mean") is not None
        )
        if drops_out or updates_statistics:
            raise StageError(
                "training-mode",
                f"{name} was captured in training mode: its {operator} would go on training.",
                "Call model.eval() before capturing and saving it.",
            )


def open_torchscript(request: Export, path: Path) -> TorchSource:
    name = shown(path)
    require_trust(request.code, f"{name}, a TorchScript archive,")
    with explained("corrupt", f"{name} does not load as TorchScript", _RESAVE_HINT):
        module = torch.jit.load(str(path), map_location="cpu")  # type: ignore[no-untyped-call]
    _refuse_training(name, _torchscript_calls(module))
    definition = request.drop.definition
    script = Script(definition, request.code) if definition else None
    return TorchSource(
        "torchscript", name, request, module, example_inputs(request, module, script)
    )


class _Program(TorchSource):
    """A .pt2 program, whose shapes and types were settled when it was captured."""

    program: torch.export.ExportedProgram

    def strategies(self) -> Iterator[Strategy]:
        as_captured = "the captured program", self._convert
        # Only a second capture applies our translations of the operators that the exporter lacks.
        again = "torch.export", functools.partial(self._write, self._captured, self.axes)
        yield from (again, as_captured) if self._needs_translation else (as_captured, again)

    @keeping_epsilons()
    def _convert(self, target: Path) -> None:
        converted = torch.onnx.export(
            self.program,
            input_names=list(self.flat.inputs),
            output_names=self.flat.outputs,
            opset_version=self.opset,
            verbose=False,
        )
        assert converted is not None
        self.finish(converted.model, self.axes, target)


def open_program(request: Export, path: Path) -> TorchSource:
    name = shown(path)
    require_trust(request.code, f"{name}, a torch.export program,")
    with (
        explained("corrupt", f"{name} does not load as a program", _RESAVE_HINT),
        path.open("rb") as file,
    ):
        program = torch.export.load(file)
    _refuse_training(name, _program_calls(program))
    module = program.module()
    if program.example_inputs:
        example = named(module, *program.example_inputs)
    else:
        script = Script(request.drop.definition, request.code) if request.drop.definition else None
        example = example_inputs(request, module, script)
    example.axes = _program_axes(program, [name for name, _ in flatten(example.arguments)])
    source = _Program("pt2", name, request, module, example)
    source.program = program
    return source


def _program_axes(program: torch.export.ExportedProgram, input_names: list[str]) -> Axes:
    """The axes that the program was captured with. The first input's axis 0 is the batch."""
    tensors = [
        node.meta["val"]
        for node in program.graph.find_nodes(op="placeholder")
        if node.name in program.graph_signature.user_inputs
        and isinstance(node.meta.get("val"), torch.Tensor)
    ]
    batch_symbol = str(tensors[0].shape[0]) if tensors and tensors[0].ndim else None
    axes: Axes = {}
    for name, tensor in zip(input_names, tensors, strict=True):
        axes[name] = {}
        for axis, size in enumerate(tensor.shape):
            if not isinstance(size, int):
                axes[name][axis] = BATCH if str(size) == batch_symbol else str(size)
    return axes
