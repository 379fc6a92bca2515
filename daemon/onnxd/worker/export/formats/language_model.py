"""A transformers model that generates: its own answers, and the settings of its generation."""

import functools
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from onnxd.messages import WORK
from onnxd.worker.export.formats import cached_graphs
from onnxd.worker.tasks.generate import centred
from onnxd.worker.values import Array, Values

# What run.py applies of generation_config.json, and what it leaves although it changes the output.
_RULES = (
    *("repetition_penalty", "no_repeat_ngram_size", "suppress_tokens", "begin_suppress_tokens"),
    *("min_length", "min_new_tokens", "forced_bos_token_id", "forced_eos_token_id"),
)
_NEUTRAL = {
    **{"num_beams": 1, "encoder_no_repeat_ngram_size": 0, "encoder_repetition_penalty": 1},
    **dict.fromkeys(["bad_words_ids", "sequence_bias", "exponential_decay_length_penalty"]),
}


def task_of(model: Any) -> str:
    if not model.can_generate() or model.dtype != torch.float32:
        return ""
    if model.config.model_type == "whisper" and model.config.is_encoder_decoder:
        return "transcribe"
    return "generate" if model.main_input_name == "input_ids" else ""


class LanguageModel:
    def __init__(self, model: Any) -> None:
        self.model, self.task = model, task_of(model)
        self.config, self.generation = model.config.get_text_config(), model.generation_config
        self.has_encoder = bool(getattr(model.config, "is_encoder_decoder", False))
        sizes = ("max_target_positions", "max_position_embeddings")
        self.context: int | None = next(
            filter(None, (getattr(self.config, n, 0) for n in sizes)), None
        )

    @property
    def window(self) -> int:
        """The length past which it attends, or counts positions, in another way."""
        names = ("sliding_window", "window_size", "attention_chunk_size")
        sizes = [getattr(self.config, name, None) for name in names]
        if (rope := getattr(self.config, "rope_parameters", None) or {}).get(
            "rope_type"
        ) == "longrope":
            sizes.append(rope.get("original_max_position_embeddings"))
        return max(
            (n for n in sizes if isinstance(n, int) and n < (self.context or 2**31)), default=0
        )

    @property
    def start(self) -> list[int]:
        """An encoder-decoder's first tokens."""
        places = (self.generation, self.config)
        names = ("decoder_start_token_id", "bos_token_id", "pad_token_id")
        found = (getattr(own, name, None) for name in names for own in places)
        return [next((own for own in found if own is not None), 0)] * self.has_encoder

    @property
    def rules(self) -> dict[str, Any]:
        given = {
            key: own for key in _RULES if (own := getattr(self.generation, key, None)) is not None
        }
        ends = self.generation.eos_token_id
        return given | {"eos_token_id": [] if ends is None else np.ravel(ends).tolist()}

    @property
    def ignored(self) -> list[str]:
        return [
            k
            for k, usual in _NEUTRAL.items()
            if getattr(self.generation, k, None) not in (None, usual)
        ]

    def graphs(self) -> Iterator[Any]:
        """Functions that each build them in another way, the fastest first."""
        norms = {own.eps for own in self.model.modules() if isinstance(own, torch.nn.LayerNorm)}
        epsilon = norms.pop() if len(norms) == 1 else None
        # Saved anew, since an adapter may have been merged, and mobius reads only safetensors.
        with tempfile.TemporaryDirectory(dir=WORK) as folder:
            self.model.save_pretrained(folder)
            for is_plain in (False, True):
                yield functools.partial(
                    cached_graphs.build, Path(folder), is_plain, self.has_encoder, epsilon
                )

    def run(self, feeds: Values) -> Values:
        """The logits before each token of the answer, in one pass with no cache."""
        prompt, answer = (torch.from_numpy(feeds[name]) for name in ("prompt", "answer"))
        start = torch.from_numpy(feeds.get("start", feeds["prompt"]))
        name = "decoder_input_ids" if self.has_encoder else "input_ids"
        inputs = {self.model.main_input_name: prompt, name: torch.cat([start, answer[:, :-1]], 1)}
        with torch.no_grad():
            logits = self.model(**inputs, use_cache=False).logits
        return centred(logits[0, start.shape[1] - 1 :].numpy().copy())

    def answer(self, prompt: Array, count: int, start: Sequence[int] = ()) -> list[int]:
        """transformers' own greedy answer."""
        inputs, start = {self.model.main_input_name: torch.from_numpy(prompt)}, start or self.start
        if self.task == "generate":
            inputs["attention_mask"] = torch.ones(prompt.shape, dtype=torch.int64)
        if start:
            inputs["decoder_input_ids"] = torch.tensor([start])
        # Not the model's own method, which for Whisper decodes again when it is unsure.
        made = transformers.GenerationMixin.generate(
            self.model, **inputs, **_NEUTRAL, max_new_tokens=count, do_sample=False, use_cache=True
        )
        return list(made[0, len(start) or prompt.size :].tolist())
