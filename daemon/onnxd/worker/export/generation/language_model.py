"""A transformers model that generates: its reference answers, and its generation settings."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from onnxd.messages import WORK
from onnxd.worker.export.generation import cached_graphs
from onnxd.worker.graph import weights
from onnxd.worker.tasks.generate import centred
from onnxd.worker.values import Array, Values

# The settings in generation_config.json that run.py applies.
_APPLIED_SETTINGS = (
    *("repetition_penalty", "no_repeat_ngram_size", "suppress_tokens", "begin_suppress_tokens"),
    *("min_length", "min_new_tokens", "forced_bos_token_id", "forced_eos_token_id"),
)
# Settings that change the output but that run.py ignores, each with the value that turns it off.
_IGNORED_SETTINGS = {
    "num_beams": 1,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "bad_words_ids": None,
    "sequence_bias": None,
    "exponential_decay_length_penalty": None,
}


class LanguageModel:
    def __init__(self, model: Any, task: str) -> None:
        self.model, self.task = model, task
        self.config, self.generation = model.config.get_text_config(), model.generation_config
        self.has_encoder = bool(getattr(model.config, "is_encoder_decoder", False))
        self.context: int | None = (
            getattr(self.config, "max_target_positions", None)
            or getattr(self.config, "max_position_embeddings", None)
            or None
        )

    @property
    def window(self) -> int:
        """The length past which attention or position encoding changes, or 0 if neither does."""
        names = ("sliding_window", "window_size", "attention_chunk_size")
        sizes = [getattr(self.config, name, None) for name in names]
        rope = getattr(self.config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            sizes.append(rope.get("original_max_position_embeddings"))
        context = self.context or 2**31
        return max((size for size in sizes if isinstance(size, int) and size < context), default=0)

    @property
    def start(self) -> list[int]:
        """The tokens with which an encoder-decoder's answer starts."""
        if not self.has_encoder:
            return []
        for name in ("decoder_start_token_id", "bos_token_id", "pad_token_id"):
            for config in (self.generation, self.config):
                token = getattr(config, name, None)
                if token is not None:
                    return [token]
        return [0]

    @property
    def rules(self) -> dict[str, Any]:
        rules = {}
        for name in _APPLIED_SETTINGS:
            value = getattr(self.generation, name, None)
            if value is not None:
                rules[name] = value
        end_tokens = self.generation.eos_token_id
        rules["eos_token_id"] = [] if end_tokens is None else np.ravel(end_tokens).tolist()
        return rules

    @property
    def ignored(self) -> list[str]:
        return [
            name
            for name, neutral in _IGNORED_SETTINGS.items()
            if getattr(self.generation, name, None) not in (None, neutral)
        ]

    def write_graphs(self, folder: Path, is_plain: bool) -> tuple[str, ...]:
        """Return their names. Plain ones have no fused attention, and are slower."""
        layers = self.model.modules()
        epsilons = {layer.eps for layer in layers if isinstance(layer, torch.nn.LayerNorm)}
        epsilon = epsilons.pop() if len(epsilons) == 1 else None
        # Save the model again: an adapter may have been merged, and mobius reads only safetensors.
        with tempfile.TemporaryDirectory(dir=WORK) as saved:
            self.model.save_pretrained(saved)
            graphs = cached_graphs.build(Path(saved), is_plain, self.has_encoder, epsilon)
            weights.save_together(graphs, folder)
        return tuple(graphs)

    def run(self, feeds: Values) -> Values:
        """The logits before each token of the answer, in one pass with no cache."""
        prompt, answer = torch.from_numpy(feeds["prompt"]), torch.from_numpy(feeds["answer"])
        start = torch.from_numpy(feeds.get("start", feeds["prompt"]))
        tokens = torch.cat([start, answer[:, :-1]], 1)
        if self.has_encoder:
            inputs = {self.model.main_input_name: prompt, "decoder_input_ids": tokens}
        else:
            inputs = {"input_ids": tokens}
        with torch.no_grad():
            logits = self.model(**inputs, use_cache=False).logits
        return centred(logits[0, start.shape[1] - 1 :].numpy().copy())

    def answer(self, prompt: Array, count: int, start: Sequence[int] = ()) -> list[int]:
        """The greedy answer that transformers generates."""
        start = start or self.start
        inputs = {self.model.main_input_name: torch.from_numpy(prompt)}
        if self.task == "generate":
            inputs["attention_mask"] = torch.ones(prompt.shape, dtype=torch.int64)
        if start:
            inputs["decoder_input_ids"] = torch.tensor([start])
        # Call the base method, since Whisper's generate() decodes again when it is unsure.
        tokens = transformers.GenerationMixin.generate(
            self.model,
            **inputs,
            **_IGNORED_SETTINGS,
            max_new_tokens=count,
            do_sample=False,
            use_cache=True,
        )
        given_length = len(start) if start else prompt.size
        return list(tokens[0, given_length:].tolist())
