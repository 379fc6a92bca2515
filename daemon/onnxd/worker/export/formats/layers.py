"""Stock layers that read their tensors into Python, replaced while a module is exported."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils import rnn


def _fake_quantize(layer: Any, is_enabled: bool, X: Tensor) -> Tensor:
    if not is_enabled:
        return X
    shape = [-1 if layer.is_per_channel and axis == layer.ch_axis else 1 for axis in range(X.ndim)]
    scale, zero = (own.reshape(shape).to(X.dtype) for own in (layer.scale, layer.zero_point))
    steps = ((X * (1 / scale)).round() + zero).clamp(layer.quant_min, layer.quant_max)
    return (steps - zero) * scale  # type: ignore[no-any-return]


def _experts(layer: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
    """Every expert of a transformers layer, each on the tokens that were sent to it."""

    def product(rows: Tensor, name: str, expert: int) -> Any:
        weight = getattr(layer, name)[expert]
        found = rows @ (weight if layer.is_transposed else weight.t())
        return found + getattr(layer, f"{name}_bias")[expert] if layer.has_bias else found

    total, is_first = torch.zeros_like(hidden_states), torch.arange(hidden_states.shape[0]) == 0
    for expert in range(layer.down_proj.shape[0]):
        sent = top_k_index == expert
        # The first token always comes too, at no weight: some kernels refuse an empty tensor.
        tokens = (sent.any(1) | is_first).nonzero()[:, 0]
        rows = product(
            hidden_states[tokens], "gate_up_proj" if layer.has_gate else "up_proj", expert
        )
        rows = layer._apply_gate(rows) if layer.has_gate else layer.act_fn(rows)
        rows = product(rows, "down_proj", expert)
        if getattr(layer, "has_post_expert_norm", False):
            rows = layer._apply_post_expert_norm(rows, torch.full_like(tokens, expert))
        rows = rows * (top_k_weights * sent).sum(1)[tokens, None]
        total = total.scatter_add(0, tokens[:, None].expand_as(rows), rows)
    return total


def _use_steps(_: Any, __: Any, found: Any) -> Any:
    """The tracer translates a packed recurrence only if something reads the output of its steps."""
    steps, state = found
    if not isinstance(steps, rnn.PackedSequence):
        return found
    zero = rnn.pad_packed_sequence(steps)[0][0, 0, 0] * 0
    return steps, tuple(own + zero for own in state) if isinstance(state, tuple) else state + zero


def _resize(layer: Any, image: Tensor, target: None = None) -> tuple[Tensor, None]:
    """torchvision works out the size in float32 under the tracer, and so may be a pixel short."""
    sides = torch._shape_as_tensor(image)[-2:].double()
    # The exporter narrows a lone number too, so these stay vectors.
    limits = torch.tensor([layer.min_size[-1], layer.max_size], dtype=torch.float64)
    scale = (limits / torch.cat([sides.amin(0, True), sides.amax(0, True)])).amin(0, True)
    size: Any = (sides * scale).long()
    return functional.interpolate(image[None], [size[0], size[1]], mode="bilinear")[0], None


def stop_observers(module: torch.nn.Module) -> bool:
    """Whether any was on. It would go on learning from each input, even in eval()."""
    flags = (getattr(layer, "observer_enabled", None) for layer in module.modules())
    watching = [flag for flag in flags if isinstance(flag, Tensor) and flag.any()]
    for flag in watching:
        flag.zero_()
    return bool(watching)


@contextlib.contextmanager
def exportable(module: torch.nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as stack:

        def patch(owner: Any, name: str, value: Any) -> None:
            stack.enter_context(mock.patch.object(owner, name, value))

        # Both only look: one to raise on bad arguments, and one to pick a faster kernel.
        patch(torch.distributions.Distribution, "_validate_args", False)
        patch(
            torch.nn.modules.transformer,
            "_detect_is_causal_mask",
            lambda mask, is_causal=None, size=None: is_causal is True,
        )
        for layer in () if isinstance(module, torch.jit.ScriptModule) else module.modules():
            if isinstance(layer, torch.ao.quantization.FakeQuantize):
                is_enabled = bool(layer.fake_quant_enabled)
                patch(layer, "forward", functools.partial(_fake_quantize, layer, is_enabled))
            elif hasattr(layer, "is_transposed") and hasattr(layer, "_apply_gate"):
                patch(layer, "forward", functools.partial(_experts, layer))
            elif type(layer).__name__ == "GeneralizedRCNNTransform" and not layer.fixed_size:
                patch(layer, "resize", functools.partial(_resize, layer))
            elif isinstance(layer, torch.nn.RNNBase):
                stack.enter_context(layer.register_forward_hook(_use_steps))
        yield
