"""Random prompts and answers, on which a generator's graphs are verified and timed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from onnxd.messages import ShapeRange
from onnxd.worker.values import Array, Values

_TIMED_PROMPT_TOKENS, _TIMED_ANSWER_TOKENS = 128, 64
# Higher ids may be reserved ones, which the model was never trained on.
_MAX_TOKEN_ID = 20_000


@dataclass
class MadeUpFeeds:
    vocabulary: int
    context: int | None
    # The tokens that an encoder-decoder's answer starts from. Empty for other models.
    start: Sequence[int]
    # The shape of the features that Whisper's encoder reads. None if the prompt is tokens.
    sound_shape: tuple[int, ...] | None = None
    _rng: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))

    def timed(self, shapes: Mapping[str, ShapeRange]) -> Values:
        shape = shapes.get("input_ids")
        return self.feeds(shape.opt[-1] if shape else _TIMED_PROMPT_TOKENS, _TIMED_ANSWER_TOKENS)

    def feeds(self, prompt: int, answer: int, step: int = 1, is_long: bool = False) -> Values:
        """With that many random tokens, or as many as the context has room for."""
        room = self.context or 2**31
        answer = min(answer, room - 1 if is_long else max(room // 3, 2))
        prompt = min(prompt, room if self.start else room - answer)
        feeds: Values = {"prompt": self._token_ids(prompt)}
        if self.sound_shape:
            feeds["prompt"] = self._rng.normal(0, 0.5, self.sound_shape).astype(np.float32)
        if self.start:
            feeds["start"] = np.array([self.start])
        feeds["answer"] = self._token_ids(answer)
        if step > 1:
            feeds["step"] = np.int64(step)
        return feeds

    def _token_ids(self, count: int) -> Array:
        return self._rng.integers(min(self.vocabulary, _MAX_TOKEN_ID), size=(1, count))
