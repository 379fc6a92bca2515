"""Choose token after token, under the rules of the model's generation_config.json."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from .engine import Cache, UnavailableError
from .files import TokenizerFile
from .session import Model
from .settings import DecoderSettings, GenerationRules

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


def _banned_tokens(rules: GenerationRules, tokens: list[int], generated: int) -> list[int]:
    banned = list(rules.suppress_tokens or ())
    if generated == 0:
        banned += rules.begin_suppress_tokens or ()
    if size := rules.no_repeat_ngram_size:
        prefix = tokens[len(tokens) - size + 1 :]
        for start in range(len(tokens) - size + 1):
            if tokens[start : start + size - 1] == prefix:
                banned.append(tokens[start + size - 1])
    if len(tokens) < (rules.min_length or 0) or generated < (rules.min_new_tokens or 0):
        banned += rules.eos_token_id
    return banned


def _force(logits: Any, token_ids: int | tuple[int, ...]) -> None:
    logits[:] = -np.inf
    logits[np.ravel(token_ids)] = 0


def _apply_rules(
    rules: GenerationRules, logits: Any, tokens: list[int], generated: int, remaining: int
) -> None:
    """Change the logits of the token that follows `tokens`, of which `generated` are new."""
    penalty = rules.repetition_penalty
    if penalty is not None and penalty != 1:
        logits[tokens] *= np.where(logits[tokens] < 0, penalty, 1 / penalty)
    banned = _banned_tokens(rules, tokens, generated)
    logits[[token for token in banned if token < len(logits)]] = -np.inf
    if len(tokens) == 1 and rules.forced_bos_token_id is not None:
        _force(logits, rules.forced_bos_token_id)
    if remaining == 1 and rules.forced_eos_token_id is not None:
        _force(logits, rules.forced_eos_token_id)


def new_tokens(
    cache: Cache,
    rules: GenerationRules,
    start: Sequence[int],
    count: int,
    pick: Callable[[Any], Any] = np.argmax,
    prompt: Sequence[int] = (),
) -> Iterator[int]:
    """At most `count` that follow `start`. Drafts are also sought in an encoder's `prompt`."""
    tokens, end = list(start), len(start) + count
    draft: list[int] = []
    while len(tokens) < end:
        rows = cache.feed([*tokens[cache.length :], *draft], 1 + len(draft))
        # A drafted token stays only if it would have been picked anyway.
        for logits, drafted in zip(rows, [*draft, None], strict=True):
            _apply_rules(rules, logits, tokens, len(tokens) - len(start), end - len(tokens))
            token = int(pick(logits))
            tokens.append(token)
            yield token
            if token in rules.eos_token_id:
                return
            if token != drafted:
                break
        cache.forget(cache.length + 1 - len(tokens))
        draft = _draft([*prompt, *tokens])[: max(end - len(tokens) - 1, 0)]


class Decoder(Model):
    """Its methods use decoder.onnx. The full forward pass opens only at the first `run`, since it
    holds the weights again."""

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
