"""The ways in which a graph may have to differ from its module. Each gets a note or an error."""

import contextlib
import inspect
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from onnxd.messages import StageError
from onnxd.worker.errors import listed
from onnxd.worker.export.torch.flat import Flat, flatten, leaves, varied
from onnxd.worker.export.torch.layers import stop_observers
from onnxd.worker.export.torch.operators import operator_name
from onnxd.worker.values import same

_MATRIX_PRODUCTS = ("linear", "conv", "matmul", "__matmul__", "bmm", "addmm", "einsum")
AUTOGRAD_ERROR = StageError(
    "autograd",
    "The model calls autograd in forward(), and ONNX has no gradients.",
    "Write that derivative out with ordinary operators, or return only what comes before it.",
)


def quantized_error(name: str, keys: list[str]) -> StageError:
    return StageError(
        "quantized-weights",
        f"{name} holds quantized weights, which only PyTorch's kernels read: {listed(keys, 3)}.",
        "Drop the weights from before quantizing, with samples: onnxd quantizes and checks them.",
    )


def refuse_sparse_attention(module: torch.nn.Module, name: str) -> None:
    """BigBird's does not export. A short example would hide that, since it gets full attention."""
    if any(getattr(layer, "attention_type", None) == "block_sparse" for layer in module.modules()):
        raise StageError(
            "huggingface",
            f"{name} has block-sparse attention, which cannot be exported.",
            'Set "attention_type": "original_full" in its configuration. That changes the answers '
            "to long texts, usually those of over 704 tokens, so check its accuracy on them.",
        )


def prepare(module: torch.nn.Module) -> Iterator[str]:
    """Put the module into the state in which it is served, and yield notes on what changed."""
    module.eval()
    half_types = (torch.float16, torch.bfloat16)

    def widen(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.float() if tensor.dtype in half_types else tensor

    weights = module.state_dict().values()
    if dtypes := {str(weight.dtype) for weight in weights if _has_dtype(weight, *half_types)}:
        module._apply(widen)  # type: ignore[no-untyped-call]
        yield widened_note(dtypes)
    if stop_observers(module):
        yield "Its quantization observers were on. They were stopped at the ranges in the drop."


def widened_note(dtypes: set[str]) -> str:
    names = " and ".join(sorted(dtype.removeprefix("torch.") for dtype in dtypes))
    return f"Its {names} weights were widened without loss, and it was verified in float32."


def _has_dtype(value: Any, *dtypes: torch.dtype) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in dtypes


def _cast_floats(inputs: dict[str, torch.Tensor], dtype: torch.dtype) -> dict[str, torch.Tensor]:
    return {
        name: tensor.to(dtype) if tensor.is_floating_point() else tensor
        for name, tensor in inputs.items()
    }


def choose_input_types(flat: Flat) -> None:
    """Make the inputs float32 where that changes no answer.

    An example is often float64 by accident, since that is numpy's default.
    """
    doubles = {
        name: tensor for name, tensor in flat.inputs.items() if tensor.dtype == torch.float64
    }
    all_single = _cast_floats(flat.inputs, torch.float32)
    with_doubles = all_single | doubles
    is_double_model = any(_has_dtype(weight, torch.float64) for weight in flat.model.parameters())
    if is_double_model:
        choices = [with_doubles, _cast_floats(flat.inputs, torch.float64)]
    elif doubles:
        choices = [all_single, with_doubles]
    else:
        flat.inputs = all_single
        return
    working, answers = [], []
    for inputs in choices:
        with contextlib.suppress(Exception):
            answers.append(flat.run(inputs))
            working.append(inputs)
    if not working:
        flat.inputs = choices[0]
    elif is_double_model or same(answers[0], answers[-1]):
        flat.inputs = working[0]
    else:
        flat.inputs = working[-1]


def _attribute_versions(module: torch.nn.Module) -> dict[str, Any]:
    """For each attribute of each layer, a value that changes whenever the attribute does."""

    def version(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return id(value), value._version
        if isinstance(value, list | tuple | dict):
            return len(value), [version(tensor) for _, tensor in flatten(value)]
        return value if isinstance(value, int | float) else id(value)

    versions = {}
    for prefix, layer in module.named_modules():
        attributes = vars(layer) | dict(layer.named_buffers(recurse=False))
        for name, value in attributes.items():
            is_private_table = isinstance(value, dict) and name.startswith("_")  # Such as hooks.
            if not is_private_table:
                versions[f"{prefix}.{name}".lstrip(".")] = version(value)
    return versions


def first_run(flat: Flat) -> list[str]:
    """Return the outputs' names. Refuse a model whose answer depends on earlier calls."""

    def run(inputs: Any) -> Any:
        torch.manual_seed(0)
        return flat.run(inputs)

    before = _attribute_versions(flat.model)
    rng_state = torch.manual_seed(0).get_state()
    first = run(flat.inputs)
    tensors = (*first.values(), *flat.inputs.values())
    flat.elements = sum(math.prod(tensor.shape) for tensor in tensors)
    flat.is_random = not torch.equal(rng_state, torch.get_rng_state())
    after = _attribute_versions(flat.model)
    if changed := [name for name, version in after.items() if before.get(name) != version]:
        # A change may be a harmless cache. Run other inputs, and see if the first answer returns.
        with contextlib.suppress(Exception):
            run({name: varied(tensor, 1) for name, tensor in flat.inputs.items()})
        if not same(first, run(flat.inputs)):
            raise StageError(
                "stateful",
                f"The model's forward() changes {listed(changed)}, so each answer depends on "
                "earlier calls. An ONNX graph keeps nothing between calls.",
                "Have forward() take that state as an argument, and return the new one.",
            )
    return list(first)


def _fixed_arguments(flat: Flat) -> dict[str, Any]:
    """The example's arguments that are not tensors, and the defaults of those that it omits."""
    example = flat.example
    fixed = {name: value for name, value in leaves(example.arguments) if not torch.is_tensor(value)}
    if example.axes is None and not isinstance(flat.model, torch.jit.ScriptModule):
        parameters = list(inspect.signature(flat.model.forward).parameters.values())
        for parameter in parameters[example.positional :]:
            if parameter.name not in example.arguments and parameter.default is not parameter.empty:
                fixed[parameter.name] = parameter.default
    return fixed


def frozen_and_dropped(flat: Flat) -> Iterator[str]:
    """Notes on the arguments that the graph does not take, and the results that it omits."""
    if fixed := _fixed_arguments(flat):
        settings = listed([f"{name}={value!r:.40}" for name, value in fixed.items()], 12)
        yield (
            f"These arguments of forward() are fixed in the graph: {settings}. "
            "To make one an input, give it as a tensor in example_inputs()."
        )
    got_padding_mask: list[bool] = []

    def record_mask(_layer: Any, _args: Any, keywords: dict[str, Any]) -> None:
        got_padding_mask.append(keywords.get("src_key_padding_mask") is not None)

    with contextlib.ExitStack() as hooks, torch.no_grad():
        for layer in flat.model.modules():
            if getattr(layer, "use_nested_tensor", False):
                hook = layer.register_forward_pre_hook(record_mask, with_kwargs=True)
                hooks.callback(hook.remove)
        results = leaves(flat.call(*(tensor.clone() for tensor in flat.inputs.values())))
    dropped = [name for name, value in results if value is not None and not torch.is_tensor(value)]
    if dropped:
        yield f"These results of forward() are no tensors, and were left out: {listed(dropped)}."
    if any(got_padding_mask):
        yield (
            "nn.TransformerEncoder was verified without its fast path, as it runs in training. "
            "That path gives zeros at padded positions, and this graph does not."
        )


class Rounding(TorchFunctionMode):
    """Perturbs the last bit of each matrix product, as another order of summing would.

    It also resizes in float64, since float32 rounds the coordinates of a large image.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operator_name(func)
        if name == "interpolate" and _has_dtype(args[0], torch.float32):
            return func(args[0].double(), *args[1:], **(kwargs or {})).float()
        result = func(*args, **(kwargs or {}))
        if name.startswith(_MATRIX_PRODUCTS) and _has_dtype(result, torch.float32):
            noise = torch.randn(result.shape, generator=torch.Generator().manual_seed(0))
            return result + result * noise * torch.finfo(torch.float32).eps
        return result
