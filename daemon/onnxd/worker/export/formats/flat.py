"""Present any module as one that takes and returns a flat list of named tensors."""

import copy
import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from onnxd.worker.export.formats.examples import Example


def flatten(value: Any, name: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """Tensors by their keys and positions. None, caches and other objects are left out."""
    if isinstance(value, torch.Tensor):
        yield name, value
        return
    items: Any = ()
    if isinstance(value, Mapping):
        items = value.items()
    elif dataclasses.is_dataclass(value):
        items = vars(value).items()
    elif isinstance(value, tuple | list):
        items = zip(getattr(value, "_fields", itertools.count()), value, strict=False)
    for key, item in items:
        outer = name or ("output" if isinstance(key, int) else "")
        yield from flatten(item, f"{outer}_{key}" if outer else str(key))


def _refill(value: Any, tensors: Iterator[torch.Tensor]) -> Any:
    if isinstance(value, torch.Tensor):
        return next(tensors)
    if isinstance(value, Mapping):
        return {key: _refill(item, tensors) for key, item in value.items()}
    if dataclasses.is_dataclass(value):
        value = copy.copy(value)
        vars(value).update(_refill(vars(value), tensors))
    if isinstance(value, tuple | list):
        items = [_refill(item, tensors) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


class Flat(torch.nn.Module):
    def __init__(self, module: torch.nn.Module, example: Example) -> None:
        super().__init__()
        self.model, self.example = module, example
        self.training = False
        self.inputs = {name: tensor.detach() for name, tensor in flatten(example.arguments)}

    def named_outputs(self, *tensors: torch.Tensor) -> dict[str, torch.Tensor]:
        arguments = list(_refill(self.example.arguments, iter(tensors)).items())
        split = self.example.positional
        positional = [value for _, value in arguments[:split]]
        outputs = self.model(*positional, **dict(arguments[split:]), **self.example.constants)
        named = ((name or "output", tensor) for name, tensor in flatten(outputs))
        return {f"{name}_out" if name in self.inputs else name: tensor for name, tensor in named}

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self.named_outputs(*tensors).values())
