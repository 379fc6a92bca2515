"""Captured programs: TorchScript archives and torch.export's .pt2."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from onnxd.messages import Export, StageError
from onnxd.worker.errors import explained, require_trust
from onnxd.worker.export.formats import shown
from onnxd.worker.export.formats.definition import Script
from onnxd.worker.export.formats.examples import example_inputs, named
from onnxd.worker.export.formats.flat import flatten
from onnxd.worker.export.formats.torch_source import TorchSource
from onnxd.worker.inputs.dimensions import BATCH
from onnxd.worker.reference.source import Strategy

_RESAVE = "Copy it again, or save it with a torch no newer than onnxd's."


def _refuse_training(name: str, calls: Iterator[tuple[str, dict[str, Any]]]) -> None:
    """Training mode is frozen into a capture, where eval() can no longer turn it off."""
    for operator, arguments in calls:
        drops = "dropout" in operator and arguments.get("train") and arguments.get("p")
        learns = "batch_norm" in operator and arguments.get("training")
        if drops or (learns and arguments.get("running_mean") is not None):
            raise StageError(
                "training-mode",
                f"{name} was captured in training mode: its {operator} would go on training.",
                "Call model.eval() before capturing and saving it.",
            )


def open_torchscript(request: Export, path: Path) -> TorchSource:
    name = shown(path)
    require_trust(request.code, f"{name}, a TorchScript archive,")
    with explained("corrupt", f"{name} does not load as TorchScript", _RESAVE):
        module = torch.jit.load(str(path), map_location="cpu")  # type: ignore[no-untyped-call]

    def calls() -> Iterator[tuple[str, dict[str, Any]]]:
        for node in module.inlined_graph.nodes():
            if node.kind() in ("aten::dropout", "aten::feature_dropout", "aten::batch_norm"):
                names = [
                    argument.name for argument in torch._C.parse_schema(node.schema()).arguments
                ]
                given = dict(zip(names, node.inputs(), strict=True))
                kept = {"running_mean": True} if "Tensor" in str(given.get("running_mean")) else {}
                yield node.kind(), {key: value.toIValue() for key, value in given.items()} | kept

    _refuse_training(name, calls())
    definition = request.drop.definition
    script = Script(definition, request.code) if definition else None
    return TorchSource(
        "torchscript", name, request, module, example_inputs(request, module, script)
    )


class _Program(TorchSource):
    """Its shapes and types were settled when it was captured."""

    program: torch.export.ExportedProgram

    def strategies(self) -> Iterator[Strategy]:
        yield "the captured program", self._convert
        # Captured again, it gets the translations of operators that the exporter lacks.
        yield "torch.export", functools.partial(self._write, self._captured, self.axes)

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
        explained("corrupt", f"{name} does not load as a program", _RESAVE),
        path.open("rb") as file,
    ):
        program = torch.export.load(file)

    def calls() -> Iterator[tuple[str, dict[str, Any]]]:
        for node in program.graph.nodes:
            if schema := getattr(node.target, "_schema", None):
                names = (argument.name for argument in schema.arguments)
                yield schema.name, dict(zip(names, node.args, strict=False)) | node.kwargs

    _refuse_training(name, calls())
    module = program.module()
    if program.example_inputs:
        example = named(module, *program.example_inputs)
    else:
        script = Script(request.drop.definition, request.code) if request.drop.definition else None
        example = example_inputs(request, module, script)
    traced = [
        node.meta["val"]
        for node in program.graph.find_nodes(op="placeholder")
        if node.name in program.graph_signature.user_inputs
        and isinstance(node.meta.get("val"), torch.Tensor)
    ]
    symbols = {str(traced[0].shape[0]): BATCH} if traced and traced[0].ndim else {}
    example.axes = {
        input_name: {
            axis: symbols.get(str(size), str(size))
            for axis, size in enumerate(tensor.shape)
            if not isinstance(size, int)
        }
        for (input_name, _), tensor in zip(flatten(example.arguments), traced, strict=True)
    }
    source = _Program("pt2", name, request, module, example)
    source.program = program
    return source
