"""Where a module's export cannot be the module: each such place is noted, or refused."""

import contextlib
import inspect
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from onnxd.messages import StageError
from onnxd.worker.errors import listed
from onnxd.worker.export.formats.flat import Flat, flatten, leaves, varied
from onnxd.worker.export.formats.layers import stop_observers
from onnxd.worker.export.formats.operators import operator_name
from onnxd.worker.values import same

_PRODUCTS = ("linear", "conv", "matmul", "__matmul__", "bmm", "addmm", "einsum")
AUTOGRAD = StageError(
    "autograd",
    "The model calls autograd in forward(), and ONNX has no gradients.",
    "Write that derivative out with ordinary operators, or return only what comes before it.",
)


def quantized(name: str, keys: list[str]) -> StageError:
    return StageError(
        "quantized-weights",
        f"{name} holds quantized weights, which only PyTorch's kernels read: {listed(keys, 3)}.",
        "Drop the weights from before quantizing, with samples: onnxd quantizes and checks them.",
    )


def prepare(module: torch.nn.Module) -> Iterator[str]:
    """Put it into the state in which it is served."""
    module.eval()
    narrow = (torch.float16, torch.bfloat16)
    if kinds := {str(t.dtype) for t in module.state_dict().values() if _is(t, *narrow)}:
        module._apply(lambda t: t.float() if t.dtype in narrow else t)  # type: ignore[no-untyped-call]
        yield widened(kinds)
    if stop_observers(module):
        yield "Its quantization observers were on. They were stopped at the ranges in the drop."


def widened(kinds: set[str]) -> str:
    names = " and ".join(sorted(kind.removeprefix("torch.") for kind in kinds))
    return f"Its {names} weights were widened without loss, and it was verified in float32."


def _is(value: Any, *kinds: torch.dtype) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in kinds


def settle_input_types(flat: Flat) -> None:
    """float32 where that changes no answer, since numpy makes float64 of any number."""
    given = flat.inputs
    single, double = (
        {name: t.to(kind) if t.is_floating_point() else t for name, t in given.items()}
        for kind in (torch.float32, torch.float64)
    )
    kept = {name: t if _is(t, torch.float64) else single[name] for name, t in given.items()}
    is_wide = any(_is(t, torch.float64) for t in flat.model.parameters())
    flat.inputs, working = kept if is_wide else single, []
    if is_wide or any(_is(t, torch.float64) for t in given.values()):
        for inputs in (kept, double) if is_wide else (single, kept):
            with contextlib.suppress(Exception):
                working.append((inputs, flat.run(inputs)))
    if working:
        agree = is_wide or same(working[0][1], working[-1][1])
        flat.inputs = working[0 if agree else -1][0]


def _state(module: torch.nn.Module) -> dict[str, Any]:
    """A mark for each attribute, which changes when it does."""

    def mark(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return id(value), value._version
        if isinstance(value, list | tuple | dict):
            return len(value), [mark(own) for _, own in flatten(value)]
        return value if isinstance(value, int | float) else id(value)

    return {
        f"{prefix}.{name}".lstrip("."): mark(value)
        for prefix, layer in module.named_modules()
        for name, value in (vars(layer) | dict(layer.named_buffers(recurse=False))).items()
        if not isinstance(value, dict) or not name.startswith("_")
    }


def first_run(flat: Flat) -> list[str]:
    """Return the outputs' names, unless an answer depends on earlier calls."""

    def run(inputs: Any) -> Any:
        torch.manual_seed(0)
        return flat.run(inputs)

    before, seed = _state(flat.model), torch.manual_seed(0).get_state()
    first = run(flat.inputs)
    flat.numbers = sum(math.prod(own.shape) for own in (*first.values(), *flat.inputs.values()))
    flat.is_random = not torch.equal(seed, torch.get_rng_state())
    if changed := [name for name, own in _state(flat.model).items() if before.get(name) != own]:
        with contextlib.suppress(Exception):
            run({name: varied(own, 1) for name, own in flat.inputs.items()})
        if not same(first, run(flat.inputs)):
            raise StageError(
                "stateful",
                f"The model's forward() changes {listed(changed)}, so each answer depends on "
                "earlier calls. An ONNX graph keeps nothing between calls.",
                "Have forward() take that state as an argument, and return the new one.",
            )
    return list(first)


def frozen_and_dropped(flat: Flat) -> Iterator[str]:
    """Arguments that are no inputs of the graph, and results that are no outputs."""
    example = flat.example
    fixed = {name: own for name, own in leaves(example.arguments) if not torch.is_tensor(own)}
    if example.axes is None and not isinstance(flat.model, torch.jit.ScriptModule):
        parameters = list(inspect.signature(flat.model.forward).parameters.values())
        unset = (p for p in parameters[example.positional :] if p.name not in example.arguments)
        fixed |= {p.name: p.default for p in unset if p.default is not p.empty}
    if fixed:
        settings = listed([f"{name}={value!r:.40}" for name, value in fixed.items()], 12)
        yield (
            f"These arguments of forward() are fixed in the graph: {settings}. "
            "To make one an input, give it as a tensor in example_inputs()."
        )
    padded: list[bool] = []
    with contextlib.ExitStack() as hooks, torch.no_grad():
        for layer in flat.model.modules():
            if getattr(layer, "use_nested_tensor", False):
                hook = layer.register_forward_pre_hook(
                    lambda _, __, given: padded.append(
                        given.get("src_key_padding_mask") is not None
                    ),
                    with_kwargs=True,
                )
                hooks.callback(hook.remove)
        results = leaves(flat.call(*(own.clone() for own in flat.inputs.values())))
    if lost := [name for name, own in results if own is not None and not torch.is_tensor(own)]:
        yield f"These results of forward() are no tensors, and were left out: {listed(lost)}."
    if any(padded):
        yield (
            "nn.TransformerEncoder was verified without its fast path, as it runs in training. "
            "That path gives zeros at padded positions, and this graph does not."
        )


class Rounding(TorchFunctionMode):
    """Moves each product by its last bit, as another order of summing would.

    It also resizes in float64, since float32 rounds the coordinates of a large image.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator_name(func) == "interpolate" and _is(args[0], torch.float32):
            return func(args[0].double(), *args[1:], **(kwargs or {})).float()
        found = func(*args, **(kwargs or {}))
        if operator_name(func).startswith(_PRODUCTS) and _is(found, torch.float32):
            noise = torch.randn(found.shape, generator=torch.Generator().manual_seed(0))
            return found + found * noise * torch.finfo(torch.float32).eps
        return found
