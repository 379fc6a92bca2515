"""Choose token after token, under the rules of the model's generation_config.json."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from onnxd.runtime.cache import Cache
from onnxd.runtime.session import Model, UnavailableError

# After a repeat of so many tokens, so many of those that followed it are tried in the same run.
DRAFTS = ((8, 7), (4, 3))


def _draft(tokens: Sequence[int]) -> list[int]:
    text = "".join(map(chr, tokens))
    for repeated, count in DRAFTS:
        if len(text) > repeated and (start := text.rfind(text[-repeated:], 0, -1)) >= 0:
            return list(tokens[start + repeated :][:count])
    return []


def _apply_rules(
    rules: Mapping[str, Any], logits: Any, tokens: list[int], made: int, left: int
) -> None:
    if (penalty := rules.get("repetition_penalty", 1)) != 1:
        logits[tokens] *= np.where(logits[tokens] < 0, penalty, 1 / penalty)
    banned = [
        *rules.get("suppress_tokens", ()),
        *rules.get("begin_suppress_tokens", []) * (not made),
    ]
    if size := rules.get("no_repeat_ngram_size"):
        grams = (tokens[start : start + size] for start in range(len(tokens) - size + 1))
        banned += [own[-1] for own in grams if own[:-1] == tokens[len(tokens) - size + 1 :]]
    if len(tokens) < rules.get("min_length", 0) or made < rules.get("min_new_tokens", 0):
        banned += rules["eos_token_id"]
    logits[[token for token in banned if token < len(logits)]] = -np.inf
    for key, applies in (
        ("forced_bos_token_id", len(tokens) == 1),
        ("forced_eos_token_id", left == 1),
    ):
        if applies and key in rules:
            logits[:], logits[rules[key]] = -np.inf, 0


def new_tokens(
    cache: Cache,
    rules: Mapping[str, Any],
    start: Sequence[int],
    count: int,
    pick: Callable[[Any], Any] = np.argmax,
    prompt: Sequence[int] = (),
) -> Iterator[int]:
    """At most `count` that follow `start`. Drafts are also sought in an encoder's `prompt`."""
    tokens, draft, end = list(start), list[int](), len(start) + count
    while len(tokens) < end:
        rows = cache.feed([*tokens[cache.length :], *draft], 1 + len(draft))
        # A drafted token stays only if it would have been picked anyway.
        for logits, guess in zip(rows, [*draft, None], strict=True):
            _apply_rules(rules, logits, tokens, len(tokens) - len(start), end - len(tokens))
            tokens.append(token := int(pick(logits)))
            yield token
            if token in rules["eos_token_id"]:
                return
            if token != guess:
                break
        cache.forget(cache.length + 1 - len(tokens))
        draft = _draft([*prompt, *tokens])[: max(end - len(tokens) - 1, 0)]


class Decoder(Model):
    """Its methods use decoder.onnx. The full forward pass opens at the first `run`."""

    def open(self) -> None:
        self.graph("decoder")

    @functools.cached_property
    def tokenizer(self) -> Any:
        if self.serving["input"] == "ids":
            raise UnavailableError("This version came with no tokenizer, so it takes token ids.")
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(str(self.root / "portable/tokenizer.json"))
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer
