"""Choose token after token, and hold what the models that do so have in common."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from .engine import Cache, UnavailableError
from .files import TokenizerFile
from .rules import Constraints
from .session import Model
from .settings import DecoderSettings

# Pairs of (repeated, drafted). If the last `repeated` tokens have occurred before, the `drafted`
# tokens that followed them there are tried in the same run.
DRAFTS = ((8, 7), (4, 3))


def _draft(tokens: Sequence[int]) -> list[int]:
    text = "".join(map(chr, tokens))  # As a string, for its fast search.
    for repeated, drafted in DRAFTS:
        if len(text) > repeated:
            start = text.rfind(text[-repeated:], 0, -1)
            if start >= 0:
                return list(tokens[start + repeated :][:drafted])
    return []


def new_tokens(
    cache: Cache, constraints: Constraints, pick: Callable[[Any], Any] = np.argmax
) -> Iterator[int]:
    """The answer's tokens, each picked from the scores that the constraints leave."""
    tokens = list(constraints.start)
    end, prompt = len(tokens) + constraints.count, constraints.encoded_prompt or ()
    draft: list[int] = []
    while len(tokens) < end:
        rows = cache.feed([*tokens[cache.length :], *draft], 1 + len(draft))
        # A drafted token stays only if it would have been picked anyway.
        for logits, drafted in zip(rows, [*draft, None], strict=True):
            constraints.adjust(logits, tokens)
            token = int(pick(logits))
            tokens.append(token)
            yield token
            if constraints.is_finished(tokens):
                return
            if token != drafted:
                break
        cache.forget(cache.length + 1 - len(tokens))
        draft = _draft([*prompt, *tokens])[: max(end - len(tokens) - 1, 0)]


class Decoder(Model):
    """A model whose methods use decoder.onnx.

    The full forward pass opens only at the first `run`, since it holds the weights again.
    """

    settings: DecoderSettings

    def _start(self) -> None:
        self.graph("decoder")
        if self.settings.input != "ids":
            self._tokenizer_file = TokenizerFile(self.root)

    @property
    def _tokenizer(self) -> Any:
        if self.settings.input == "ids":
            raise UnavailableError("This version came with no tokenizer, so it takes token ids.")
        return self._tokenizer_file.get()
