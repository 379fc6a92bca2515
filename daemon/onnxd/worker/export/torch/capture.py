"""Capture a module with torch.export, and translate the captured program into ONNX."""

import onnx_ir as ir
import onnxscript
import torch
from onnx_ir.passes import common as passes
from torch.export import ExportedProgram
from torch.onnx._internal.exporter import _capture_strategies, _flags

from onnxd.files import digest
from onnxd.worker.export.torch import branches, template
from onnxd.worker.export.torch.axes import Axes
from onnxd.worker.export.torch.flat import Flat


@_flags.set_onnx_exporting_flag
def capture(flat: Flat, example: tuple[torch.Tensor, ...], axes: Axes) -> ExportedProgram:
    """The first step of torch.onnx.export, which has no public way to stop after that step."""
    dynamic = tuple(
        dict.fromkeys(axes.get(name, ()), torch.export.Dim.AUTO) for name in flat.inputs
    )
    errors = []
    for strategy in _capture_strategies.CAPTURE_STRATEGIES:
        result = strategy()(flat, example, {}, (dynamic,))
        if result.exported_program is not None:
            return result.exported_program
        errors.append(result.exception)
    # The later strategies are fallbacks, whose errors say less.
    raise torch.onnx.OnnxExporterError("torch.export cannot capture the model") from errors[0]


def guards_on_data(error: BaseException | None) -> bool:
    """Whether an export failed because the module branches on the values in a tensor."""
    while error is not None:
        if "GuardOnDataDependentSymNode" in f"{type(error)} {error}":
            return True
        error = error.__cause__
    return False


def translate(
    program: ExportedProgram, flat: Flat, axes: Axes, opset: int
) -> tuple[ir.Model, list[branches.Branch]]:
    """The unoptimized graph, and the sizes at which the module would take another path."""
    # A branch on a size leaves no node in the program, so the fingerprint does not cover it.
    captured_branches = sorted(set(branches.from_guards(program, axes)))
    settings = [list(flat.inputs), flat.outputs, axes, opset]
    versions = [torch.__version__, onnxscript.__version__]
    key = digest([template.fingerprint(program), captured_branches, settings, versions])
    if reused := template.load(program, key):
        print("The graph of an earlier checkpoint gets these weights.")
        return reused
    translated = torch.onnx.export(
        program,
        input_names=list(flat.inputs),
        output_names=flat.outputs,
        opset_version=opset,
        optimize=False,
        verbose=False,
    )
    assert translated is not None and translated.exported_program is not None
    # Decomposing the operators may add branches.
    all_branches = list(branches.from_guards(translated.exported_program, axes))
    passes.ClearMetadataAndDocStringPass()(translated.model)
    template.save(translated.model, program, key, all_branches)
    return translated.model, all_branches
