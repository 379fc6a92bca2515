"""A transformers model that generates: its limits and its logits."""

from typing import Any

import numpy as np
import torch

from onnxd.worker.tasks.generate import centred
from onnxd.worker.values import Array, Values

_MAX_VERIFIED_TOKENS = 4200
# The settings of config.json that give a length past which a model attends in another way.
_WINDOW_SETTINGS = ("sliding_window", "window_size", "attention_chunk_size", "floor_scale")
# When an answer outgrows their short rotary frequencies, transformers computes the whole cache of
# these models anew. For others it keeps the old keys, which run.py does not imitate.
_REFILLING_MODELS = ("phi3", "phimoe")


class LanguageModel:
    def __init__(self, model: Any, task: str) -> None:
        self.model, self.task = model, task
        self.config, self.generation = model.config.get_text_config(), model.generation_config
        self.has_encoder = bool(getattr(model.config, "is_encoder_decoder", False))
        self._lengthen_for_yarn()
        self.context: int | None = (
            getattr(self.config, "max_target_positions", None)
            or getattr(self.config, "max_position_embeddings", None)
            or getattr(self.config, "max_seq_len", None)
            or None
        )
        limits = [length for length in self.turning_points if length > _MAX_VERIFIED_TOKENS]
        if self.rope_switch and self.config.model_type not in _REFILLING_MODELS:
            limits.append(self.rope_switch)
        if self.context and self._rope_settings()[0].get("rope_type") == "dynamic":
            limits.append(self.context)  # Past it, each new token changes the frequencies.
        # Whether the context ends sooner than the source's, because no more can be verified.
        self.is_shortened = bool(limits)
        self.context = min(limits, default=self.context)

    def _rope_settings(self) -> list[dict[str, Any]]:
        """A model has one set of them, or a set for each type of layer."""
        rope = getattr(self.config, "rope_parameters", None) or {}
        return [rope, *(value for value in rope.values() if isinstance(value, dict))]

    def _lengthen_for_yarn(self) -> None:
        """Users turn YaRN on by its factor, and leave max_position_embeddings as it was."""
        for rope in self._rope_settings():
            if rope.get("rope_type") == "yarn" and rope.get("factor"):
                scaled = int(rope["factor"] * rope.get("original_max_position_embeddings", 0))
                longest = max(self.config.max_position_embeddings, scaled)
                self.config.max_position_embeddings = longest

    def _within_context(self, lengths: list[Any]) -> list[int]:
        context = self.context or 2**31
        return sorted({n for n in lengths if isinstance(n, int) and 0 < n < context})

    @property
    def rope_switch(self) -> int:
        """The length past which "longrope" takes its long frequencies, or 0."""
        lengths = [
            rope.get("original_max_position_embeddings")
            for rope in self._rope_settings()
            if rope.get("rope_type") == "longrope"
        ]
        return min(self._within_context(lengths), default=0)

    @property
    def turning_points(self) -> list[int]:
        """The lengths within the context past which attention or position encoding changes."""
        lengths = [getattr(self.config, name, None) for name in _WINDOW_SETTINGS]
        for rope in self._rope_settings():
            if rope.get("llama_4_scaling_beta"):
                lengths.append(rope.get("original_max_position_embeddings"))
        return self._within_context([*lengths, self.rope_switch])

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

    def run(self, feeds: Values) -> Values:
        """The logits before each token of the answer, computed with no cache."""
        start = feeds["start" if self.has_encoder else "prompt"]
        tokens = torch.from_numpy(np.concatenate([start, feeds["answer"][:, :-1]], 1))
        logits, switch = self._logits(feeds["prompt"], tokens), self.rope_switch
        if start.shape[1] <= switch < tokens.shape[1]:
            # A pass takes the frequencies of its last position for all positions.
            logits[:switch] = self._logits(feeds["prompt"], tokens[:, :switch])
        return centred(logits[start.shape[1] - 1 :].numpy().copy())

    def _logits(self, prompt: Array, tokens: torch.Tensor) -> Any:
        inputs = {"input_ids": tokens}
        if self.has_encoder:
            inputs = {self.model.main_input_name: torch.from_numpy(prompt)}
            inputs["decoder_input_ids"] = tokens
        with torch.no_grad():
            return self.model(**inputs, use_cache=False).logits[0]
