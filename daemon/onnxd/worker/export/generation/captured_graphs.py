"""Graphs with a key-value cache, captured from the source's own code with torch.export.

The model runs with onnxd's attention function, and with a cache that holds nothing. Each call of
that function becomes one Attention node, which reads and extends a past of its own.
"""

import inspect
import itertools
from typing import Any, NoReturn

import onnx_ir as ir
import onnxscript.optimizer
import torch
import transformers
from onnx_ir.passes import common as passes
from onnxscript.rewriter import onnx_fusions
from transformers.masking_utils import eager_mask

from onnxd.messages import DECODER, ENCODER
from onnxd.runtime.cache import PAST, PRESENT
from onnxd.worker.export.generation.language_model import LanguageModel
from onnxd.worker.export.torch import branches
from onnxd.worker.export.torch.attention import attending_with
from onnxd.worker.export.torch.axes import Axes
from onnxd.worker.export.torch.layers import exportable
from onnxd.worker.graph import weights
from onnxd.worker.graph.epsilons import keeping_epsilons

_ATTENTION = "onnxd"
# The one for which onnxscript fuses norms and rotary embeddings.
_OPSET = 23
_CROSS = "cross."
# torch.export would fix an axis of size 1, and take axes of equal size for the same.
_NEW_TOKENS, _PAST_TOKENS, _PROMPT_TOKENS = 3, 5, 7

Tensors = dict[str, torch.Tensor]


def _by_token(by_head: torch.Tensor) -> torch.Tensor:
    return by_head.transpose(1, 2).flatten(2)


def _attention(query: Any, key: Any, value: Any, *others: Any, **settings: Any) -> Any:
    return torch.onnx.ops.attention(
        _by_token(query), _by_token(key), _by_token(value), *others, **settings
    )


class _Pass(transformers.Cache):  # type: ignore[misc]
    """The state of one pass through the decoder. To the model, it is a cache of `length` tokens.

    A state that `given` lacks starts as zeros, so a first pass finds out which there are.
    """

    def __init__(self, length: int, given: Tensors) -> None:
        super().__init__(layers=[])
        self._length, self.given = length, dict(given)
        self.presents: Tensors = {}
        self._layers = itertools.count()
        # The keys and values of cross-attention, as the model computes them.
        self.crosses: Tensors = {}

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._length

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self._length + query_length, 0

    def update(self, keys: Any, values: Any, *_: Any, **__: Any) -> tuple[Any, Any]:
        return keys, values

    def get_recurrent_state(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError("its state is not one of keys and values")

    has_previous_state = get_recurrent_state

    def get_conv_state(self, *_: Any, **__: Any) -> None:
        """With None, the model takes its path for any number of tokens."""

    def update_conv_state(self, new: Any, *_: Any, conv_kernel_size: int, **__: Any) -> Any:
        """The convolution's inputs, behind the earlier ones that its kernel still reaches.

        All earlier inputs are kept, so that drafts and beams can take tokens back.
        """
        name, by_token = f"{next(self._layers)}.conv", new.transpose(1, 2)[:, None]
        present = self.presents[name] = torch.cat([self._past(name, by_token), by_token], 2)
        positions = torch.arange(1 - conv_kernel_size, 0) + self._length
        earlier = present.index_select(2, positions.clamp(min=0))[:, 0].transpose(1, 2)
        return torch.cat([earlier * (positions >= 0), new], 2)

    def _past(self, name: str, new: torch.Tensor) -> torch.Tensor:
        if PAST + name not in self.given:
            self.given[PAST + name] = new.new_zeros(1, new.shape[1], self._length, new.shape[3])
        return self.given[PAST + name]

    def attend(self, query: Any, key: Any, value: Any, mask: Any, **settings: Any) -> Any:
        layer = next(self._layers)
        names = f"{layer}.key", f"{layer}.value"
        pasts = map(self._past, names, (key, value))
        output, *presents, _ = _attention(query, key, value, mask, *pasts, **settings)
        self.presents.update(zip(names, presents, strict=True))
        return output

    def cross(self, computed: torch.Tensor) -> torch.Tensor:
        name = f"{_CROSS}{len(self.crosses)}"
        self.crosses[name] = computed
        return self.given.setdefault(name, computed)


def _attend(
    module: Any, query: Any, key: Any, value: Any, mask: Any, **kwargs: Any
) -> tuple[torch.Tensor, None]:
    """An attention function in transformers' form."""
    for name, argument in kwargs.items():
        if torch.is_tensor(argument) and argument.is_floating_point():
            raise ValueError(f"its attention reads {name}, which ONNX's lacks")
    heads = query.shape[1]
    settings = {
        "q_num_heads": heads,
        "kv_num_heads": key.shape[1],
        "scale": kwargs.get("scaling") or query.shape[3] ** -0.5,
        "softcap": kwargs.get("softcap") or 0.0,
    }
    state = kwargs.get("onnxd_pass")
    if state is None:  # In the encoder.
        output, *_ = _attention(query, key, value, mask, **settings)
    elif module.is_causal:
        output = state.attend(query, key, value, mask, **settings)
    elif settings["softcap"]:
        raise ValueError("its cross-attention caps its scores")
    else:  # One prompt has no padding to mask.
        output = torch.onnx.ops.symbolic(
            "com.microsoft::MultiHeadAttention",
            [_by_token(query), state.cross(key), state.cross(value)],
            {"num_heads": heads, "scale": settings["scale"]},
            dtype=query.dtype,
            shape=[1, query.shape[2], heads * value.shape[3]],
            version=1,
        )
    return output.unflatten(2, (heads, -1)), None


class _Decoder(torch.nn.Module):
    def __init__(self, source: LanguageModel) -> None:
        super().__init__()
        self.model, self.context, self._has_encoder = (
            source.model,
            source.context,
            source.has_encoder,
        )
        parameters = inspect.signature(self.model.forward).parameters
        self._cache_argument = "cache" if "cache" in parameters else "past_key_values"

    def encode(self, prompt: torch.Tensor) -> Any:
        return self.model.get_encoder()(input_ids=prompt) if self._has_encoder else None

    def decode(self, ids: torch.Tensor, state: _Pass, encoded: Any) -> Any:
        inputs: dict[str, Any] = {"input_ids": ids, self._cache_argument: state}
        if self._has_encoder:
            cache = transformers.EncoderDecoderCache(state, _Pass(0, {}))
            inputs = {"decoder_input_ids": ids, "encoder_outputs": encoded}
            inputs[self._cache_argument] = cache
        return self.model(**inputs, use_cache=True, onnxd_pass=state).logits

    def forward(self, inputs: Tensors) -> tuple[torch.Tensor, ...]:
        ids = inputs["input_ids"]
        state = _Pass(inputs["attention_mask"].shape[1] - ids.shape[1], inputs)
        # Nothing reads this encoding, since cross-attention's keys and values are given.
        logits = self.decode(ids, state, self.encode(_ids(_PROMPT_TOKENS)))
        return logits, *state.presents.values()


class _Encoder(_Decoder):
    def forward(self, inputs: Tensors) -> tuple[torch.Tensor, ...]:
        """Only the decoder's projections for cross-attention stay in the graph."""
        state = _Pass(0, {})
        self.decode(_ids(_NEW_TOKENS), state, self.encode(inputs["prompt"]))
        return tuple(state.crosses.values())


def _ids(count: int) -> torch.Tensor:
    return torch.ones(1, count, dtype=torch.int64)


def _refuse_branches(program: Any, axes: Axes, context: int | None) -> None:
    """The graph keeps only the short side of a branch on the sequence's length."""
    for name, size in branches.from_guards(program, axes):
        is_length = name in ("attention_mask", "prompt")
        if is_length and _PAST_TOKENS + _NEW_TOKENS < size < (context or 2**31):
            raise ValueError(f"its code takes another path from {size:,} tokens on")


def _export(module: _Decoder, inputs: Tensors, outputs: list[str]) -> ir.Model:
    # Ids and masks have their tokens on axis 1, and states on axis 2.
    axes = {name: {tensor.ndim // 2: name} for name, tensor in inputs.items()}
    dynamic = {name: dict.fromkeys(axes[name], torch.export.Dim.AUTO) for name in inputs}
    program = torch.onnx.export(
        module.eval(),
        (inputs, {}),
        dynamic_shapes=(dynamic,),
        input_names=list(inputs),
        output_names=outputs,
        opset_version=_OPSET,
        optimize=False,
        verbose=False,
    )
    assert program is not None
    _refuse_branches(program.exported_program, axes, module.context)
    with keeping_epsilons():
        onnxscript.optimizer.optimize_ir(program.model)
    onnx_fusions.fuse(program.model)
    passes.CommonSubexpressionEliminationPass()(program.model)  # Each fusion brings its own sines.
    return weights.widened(program.model)


def _capture(source: LanguageModel) -> dict[str, ir.Model]:
    decoder, first = _Decoder(source), _Pass(_PAST_TOKENS, {})
    decoder.decode(_ids(_NEW_TOKENS), first, decoder.encode(_ids(_PROMPT_TOKENS)))
    if not first.presents:
        raise ValueError("it does not attend through transformers' attention interface")
    inputs = {"input_ids": _ids(_NEW_TOKENS), "attention_mask": _ids(_PAST_TOKENS + _NEW_TOKENS)}
    outputs = ["logits", *(PRESENT + name for name in first.presents)]
    models = {DECODER: _export(decoder, inputs | first.given, outputs)}
    if source.has_encoder:
        prompt = {"prompt": _ids(_PROMPT_TOKENS)}
        models[ENCODER] = _export(_Encoder(source), prompt, list(first.crosses))
    return models


def build(source: LanguageModel) -> dict[str, ir.Model]:
    transformers.AttentionInterface.register(_ATTENTION, _attend)
    transformers.AttentionMaskInterface.register(_ATTENTION, eager_mask)
    with torch.no_grad(), exportable(source.model), attending_with(source.model, _ATTENTION):
        return _capture(source)
