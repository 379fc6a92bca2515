"""Present any module as one that takes and returns a flat list of named tensors."""

import contextlib
import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from onnxd.worker.export.torch.example import Example, is_detector
from onnxd.worker.export.torch.undoing import Undoing
from onnxd.worker.values import Values


def leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """The values in nested dictionaries, dataclasses and sequences, each named by its path."""
    items: Any
    if isinstance(value, Mapping):
        items = value.items()
    elif dataclasses.is_dataclass(value):
        items = vars(value).items()
    elif isinstance(value, tuple | list):
        items = zip(getattr(value, "_fields", itertools.count()), value, strict=False)
    else:
        yield name, value
        return
    for key, item in items:
        if name:
            item_name = f"{name}_{key}"
        elif isinstance(key, int):
            item_name = f"output_{key}"
        else:
            item_name = str(key)
        yield from leaves(item, item_name)


def flatten(value: Any) -> Iterator[tuple[str, torch.Tensor]]:
    return ((name, leaf) for name, leaf in leaves(value) if isinstance(leaf, torch.Tensor))


def varied(tensor: torch.Tensor, shift: float = 0) -> torch.Tensor:
    """Scale each float by a random positive factor, so that copies of a row differ."""
    if not tensor.is_floating_point():
        return tensor
    noise = torch.randn(tensor.shape, generator=torch.Generator().manual_seed(0))
    return (tensor + shift) * (noise / 4).exp()


def _refill(value: Any, tensors: Iterator[torch.Tensor]) -> Any:
    """A copy of the nested `value`, with each tensor replaced by the next of `tensors`."""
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
        self.outputs: list[str] = []
        # The first run sets these two: whether the module draws random numbers, and how many
        # elements its inputs and outputs hold together.
        self.is_random = False
        self.elements = 0
        self.is_detector = is_detector(module)
        # These modes are active in `forward`, which only exporters call.
        self.modes: list[TorchFunctionMode] = []
        self.undoing_changes: Callable[[], Any] = contextlib.nullcontext

    def keep_answers(self) -> None:
        """From now on, no run may change what the model answers."""
        self.undoing_changes = Undoing(self.model, lambda: self.run_as_it_is(self.inputs)).changes

    def call(self, *tensors: torch.Tensor) -> Any:
        arguments = list(_refill(self.example.arguments, iter(tensors)).items())
        split = self.example.positional
        positional = [value for _, value in arguments[:split]]
        return self.model(*positional, **dict(arguments[split:]), **self.example.constants)

    def run(self, feeds: Values) -> Values:
        with self.undoing_changes():
            return self.run_as_it_is(feeds)

    def run_as_it_is(self, feeds: Values) -> Values:
        inputs = [torch.from_numpy(np.asarray(feeds[name]).copy()) for name in self.inputs]
        with torch.no_grad():
            results = self.call(*inputs)
        outputs = {}
        for name, tensor in flatten(results):
            name = name or "output"
            if name in self.inputs:
                name = f"{name}_out"
            outputs[name] = tensor.detach().numpy().copy()
        return outputs

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        with contextlib.ExitStack() as stack:
            for mode in self.modes:
                stack.enter_context(mode)
            return tuple(tensor for _, tensor in flatten(self.call(*tensors)))
