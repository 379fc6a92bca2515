"""An ONNX graph without its weights, which the next checkpoint may fill with its own.

Translating a captured program into ONNX is slow. The last translation is reused only if the new
program differs from the last in nothing but the values in its state dict.
"""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

import onnx_ir as ir
import torch
from google.protobuf.message import DecodeError
from onnx_ir.tensor_adapters import TorchTensor
from torch.export import ExportedProgram

from onnxd.files import digest
from onnxd.messages import TEMPLATE
from onnxd.worker.export.torch.branches import Branch

_METADATA_KEY = "onnxd.template"


def fingerprint(program: ExportedProgram) -> str:
    """A digest of everything in the program that `load` does not refill."""
    # The code spells out each Python number that forward() used, wherever that number was kept.
    graphs = [
        (module.code, [str(node.meta.get("val")) for node in module.graph.nodes])
        for module in program.graph_module.modules()
        if isinstance(module, torch.fx.GraphModule)
    ]
    # Non-persistent buffers, plain tensor attributes, and tensors that forward() creates.
    constants = {
        name: hashlib.sha256(_onnx_tensor(tensor, name).tobytes()).hexdigest()
        for name, tensor in program.constants.items()
        if isinstance(tensor, torch.Tensor)
    }
    return digest([graphs, constants, str(program.graph_signature), str(program.range_constraints)])


def _onnx_tensor(tensor: torch.Tensor, name: str) -> TorchTensor:
    """The exporter stores a complex tensor as pairs of real numbers."""
    return TorchTensor(torch.view_as_real(tensor) if tensor.is_complex() else tensor, name)


def save(model: ir.Model, program: ExportedProgram, key: str, branches: Iterable[Branch]) -> None:
    """`model` is not yet optimized, so each weight still has the name of its parameter."""
    weights = {
        value: value.const_value
        for name, value in model.graph.initializers.items()
        if name in program.state_dict
    }
    names = [value.name for value in weights]
    model.metadata_props[_METADATA_KEY] = json.dumps([key, names, sorted(branches)])
    for value in weights:
        value.const_value = ir.tensor([0], name=value.name)
    ir.save(model, TEMPLATE)
    del model.metadata_props[_METADATA_KEY]
    for value, tensor in weights.items():
        value.const_value = tensor


def load(program: ExportedProgram, key: str) -> tuple[ir.Model, list[Branch]] | None:
    """The graph that was saved under `key`, with the program's weights; and its branches."""
    if not Path(TEMPLATE).exists():
        return None
    try:
        model = ir.load(TEMPLATE)
        saved_key, names, branches = json.loads(model.metadata_props.pop(_METADATA_KEY))
    except (DecodeError, KeyError):
        return None  # The file is damaged, and the new graph will replace it.
    if saved_key != key:
        return None
    for name in names:
        value, tensor = model.graph.initializers[name], _onnx_tensor(program.state_dict[name], name)
        value.const_value = tensor
        value.shape, value.type = tensor.shape, ir.TensorType(tensor.dtype)
    return model, [(symbol, size) for symbol, size in branches]
