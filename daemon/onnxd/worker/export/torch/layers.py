"""Exportable stand-ins for library layers, such as those that read tensors into Python."""

import contextlib
import functools
import gc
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
    scale = layer.scale.reshape(shape).to(X.dtype)
    zero = layer.zero_point.reshape(shape).to(X.dtype)
    steps = ((X * (1 / scale)).round() + zero).clamp(layer.quant_min, layer.quant_max)
    return (steps - zero) * scale  # type: ignore[no-any-return]


def _experts(layer: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
    """A transformers mixture-of-experts layer. Each expert runs on the tokens routed to it."""

    def linear(rows: Tensor, name: str, expert: int) -> Any:
        weight = getattr(layer, name)[expert]
        result = rows @ (weight if layer.is_transposed else weight.t())
        return result + getattr(layer, f"{name}_bias")[expert] if layer.has_bias else result

    total = torch.zeros_like(hidden_states)
    is_first = torch.arange(hidden_states.shape[0]) == 0
    up_name = "gate_up_proj" if layer.has_gate else "up_proj"
    for expert in range(layer.down_proj.shape[0]):
        is_routed = top_k_index == expert
        # Some kernels refuse an empty tensor, so every expert also gets the first token. If that
        # token was not routed to the expert, its weight is zero.
        tokens = (is_routed.any(1) | is_first).nonzero()[:, 0]
        rows = linear(hidden_states[tokens], up_name, expert)
        rows = layer._apply_gate(rows) if layer.has_gate else layer.act_fn(rows)
        rows = linear(rows, "down_proj", expert)
        if getattr(layer, "has_post_expert_norm", False):
            rows = layer._apply_post_expert_norm(rows, torch.full_like(tokens, expert))
        rows = rows * (top_k_weights * is_routed).sum(1)[tokens, None]
        total = total.scatter_add(0, tokens[:, None].expand_as(rows), rows)
    return total


def _make_state_depend_on_steps(_layer: Any, _args: Any, result: Any) -> Any:
    """The tracer translates a packed RNN only if something reads the output of its steps."""
    steps, state = result
    if not isinstance(steps, rnn.PackedSequence):
        return result
    zero = rnn.pad_packed_sequence(steps)[0][0, 0, 0] * 0
    if isinstance(state, tuple):
        return steps, tuple(part + zero for part in state)
    return steps, state + zero


def _pad_packed(
    original: Any,
    sequence: rnn.PackedSequence,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: Any = None,
) -> tuple[Tensor, Tensor]:
    """The tracer's own pads with zeros, and to the width that the batch had before packing."""
    padded, lengths = original(sequence)
    lengths = lengths.long()
    steps = torch.arange(lengths.max() if total_length is None else total_length)
    padded = padded.index_select(0, steps.minimum(lengths.max() - 1))
    is_step = (steps[:, None] < lengths)[(..., *[None] * (padded.ndim - 2))]
    padded = padded.masked_fill(~is_step, padding_value)
    return padded.transpose(0, 1) if batch_first else padded, lengths


def _resize(layer: Any, image: Tensor, target: None = None) -> tuple[Tensor, None]:
    """A detector's resize. When traced, torchvision's uses float32, and may be a pixel short."""
    sides = torch._shape_as_tensor(image)[-2:].double()
    # The exporter would turn float64 scalars into float32, so these stay vectors.
    limits = torch.tensor([layer.min_size[-1], layer.max_size], dtype=torch.float64)
    scale = (limits / torch.cat([sides.amin(0, True), sides.amax(0, True)])).amin(0, True)
    size: Any = (sides * scale).long()
    return functional.interpolate(image[None], [size[0], size[1]], mode="bilinear")[0], None


def stop_observers(module: torch.nn.Module) -> bool:
    """Turn off the quantization observers, and return whether any was on.

    An observer goes on learning from each input, even after eval().
    """
    flags = (getattr(layer, "observer_enabled", None) for layer in module.modules())
    enabled = [flag for flag in flags if isinstance(flag, Tensor) and flag.any()]
    for flag in enabled:
        flag.zero_()
    return bool(enabled)


@contextlib.contextmanager
def _replaced_everywhere(function: Any, wrapper: Any) -> Iterator[None]:
    """Also where a module has imported it by name. `wrapper` gets the function first."""
    namespaces = [holder for holder in gc.get_referrers(function) if isinstance(holder, dict)]
    with contextlib.ExitStack() as stack:
        for namespace in namespaces:
            for name in [name for name, value in namespace.items() if value is function]:
                namespace[name] = functools.partial(wrapper, function)
                stack.callback(namespace.update, {name: function})
        yield


@contextlib.contextmanager
def exportable(module: torch.nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as stack:

        def patch(owner: Any, name: str, value: Any) -> None:
            stack.enter_context(mock.patch.object(owner, name, value))

        # Both read tensors but change no result. The first raises on bad arguments, and the
        # second picks a faster kernel.
        patch(torch.distributions.Distribution, "_validate_args", False)
        patch(
            torch.nn.modules.transformer,
            "_detect_is_causal_mask",
            lambda mask, is_causal=None, size=None: is_causal is True,
        )
        # The layers of a TorchScript module are compiled, and cannot be patched.
        layers = [] if isinstance(module, torch.jit.ScriptModule) else list(module.modules())
        if any(isinstance(layer, torch.nn.RNNBase) for layer in layers):
            stack.enter_context(_replaced_everywhere(rnn.pad_packed_sequence, _pad_packed))
        for layer in layers:
            if isinstance(layer, torch.ao.quantization.FakeQuantize):
                is_enabled = bool(layer.fake_quant_enabled)
                patch(layer, "forward", functools.partial(_fake_quantize, layer, is_enabled))
            elif hasattr(layer, "is_transposed") and hasattr(layer, "_apply_gate"):
                patch(layer, "forward", functools.partial(_experts, layer))
            elif type(layer).__name__ == "GeneralizedRCNNTransform" and not layer.fixed_size:
                patch(layer, "resize", functools.partial(_resize, layer))
            elif isinstance(layer, torch.nn.RNNBase):
                stack.enter_context(layer.register_forward_hook(_make_state_depend_on_steps))
        yield
