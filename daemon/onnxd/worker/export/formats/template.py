"""A captured graph without its weights, which the next checkpoint fills with its own."""

import json
from collections.abc import Iterable
from pathlib import Path

import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import TorchTensor

from onnxd.messages import TEMPLATE
from onnxd.worker.export.formats.branches import Branch

_FACTS = "onnxd.template"


def save(model: ir.Model, module: torch.nn.Module, key: str, branches: Iterable[Branch]) -> None:
    """`model` is not yet optimized, so each weight still has the name of its parameter."""
    state = module.state_dict()
    weights = {v: v.const_value for n, v in model.graph.initializers.items() if n in state}
    model.metadata_props[_FACTS] = json.dumps([key, [v.name for v in weights], sorted(branches)])
    for value in weights:
        value.const_value = ir.tensor([0], name=value.name)
    ir.save(model, TEMPLATE)
    del model.metadata_props[_FACTS]
    for value, tensor in weights.items():
        value.const_value = tensor


def load(module: torch.nn.Module, key: str) -> tuple[ir.Model, list[Branch]] | None:
    if not Path(TEMPLATE).exists():
        return None
    model, state = ir.load(TEMPLATE), module.state_dict()
    own_key, names, branches = json.loads(model.metadata_props.pop(_FACTS))
    if own_key != key:
        return None
    for name in names:
        value, tensor = model.graph.initializers[name], TorchTensor(state[name], name)
        value.const_value, value.shape, value.type = (
            tensor,
            tensor.shape,
            ir.TensorType(tensor.dtype),
        )
    return model, [(symbol, size) for symbol, size in branches]
