"""Continue a text, answer a chat, or extend a list of token ids."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from onnxd.runtime.cache import encode_prompt, open_cache
from onnxd.runtime.chat import chat_template
from onnxd.runtime.decoding import Decoder, new_tokens
from onnxd.runtime.session import MODELS


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _sample(rng: Any, temperature: float, top_p: float, logits: Any) -> Any:
    weights = np.exp((logits.astype(np.float64) - logits.max()) / temperature)
    if top_p < 1:
        falling = np.sort(weights)[::-1]
        weights *= weights >= falling[np.searchsorted(falling.cumsum(), top_p * weights.sum())]
    sums = weights.cumsum()
    return np.searchsorted(sums, rng.random() * sums[-1], "right")


def _pieces(texts: Iterable[str], stops: Sequence[str]) -> Iterator[str]:
    """What each longer text adds, less any end that may be half a character or half a stop."""
    sent, text = 0, ""
    starts = [stop[:size] for stop in stops for size in range(1, len(stop))]
    for text in texts:
        if places := [text.index(stop) for stop in stops if stop in text]:
            text = text[: min(places)]
            break
        whole = text.rstrip("\ufffd")
        sure = len(whole) - max(map(len, filter(whole.endswith, starts)), default=0)
        if sure > sent:
            yield text[sent:sure]
            sent = sure
    if text[sent:]:
        yield text[sent:]


def _is_text(prompt: Any) -> bool:
    return isinstance(prompt, str) or any(isinstance(own, Mapping) for own in prompt)


class Generator(Decoder):
    def generate(self, prompt: Any, *settings: Any, **named: Any) -> Any:
        """All that `stream` gives: a text, or for a list of ids the new ids."""
        pieces = list(self.stream(prompt, *settings, **named))
        return "".join(pieces) if _is_text(prompt) else pieces

    def stream(
        self,
        prompt: Any,
        max_new_tokens: int = 256,
        temperature: float = 0,
        top_p: float = 1,
        seed: int | None = None,
        stop: str | int | Sequence[str | int] | None = None,
    ) -> Iterator[Any]:
        """Pieces of text for a string or a list of chat messages; ids for a list of ids.

        It ends at the model's own stop tokens, at the end of its context, and at the strings or
        token ids in `stop`.
        """
        if temperature < 0 or not 0 < top_p <= 1 or max_new_tokens < 0:
            _refuse("temperature and max_new_tokens may not be negative, and top_p is in (0, 1].")
        stops = [stop] if isinstance(stop, str | int) else list(stop or ())
        words = [own for own in stops if isinstance(own, str) and own]
        if words and not _is_text(prompt):
            _refuse("With a prompt of token ids, give `stop` as ids too.")
        rules = dict(self.serving["rules"])
        rules["eos_token_id"] = [*rules["eos_token_id"], *(s for s in stops if s not in words)]
        ids, context = self.token_ids(prompt), self.serving["context"]
        start = self.serving["start"] or ids
        if context and (len(ids) > context or len(start) >= context):
            _refuse(
                f"The prompt has {len(ids):,} tokens, and the model's context holds {context:,}."
            )
        count = min(max_new_tokens, context - len(start)) if context else max_new_tokens
        read = [] if start is ids else ids
        cache = open_cache(self, len(start) + count, encode_prompt(self, [read]) if read else {})
        pick: Any = functools.partial(_sample, np.random.default_rng(seed), temperature, top_p)
        tokens = new_tokens(cache, rules, start, count, pick if temperature else np.argmax, read)
        if not _is_text(prompt):
            return tokens
        # Whether a token begins with a space depends on those before it.
        before = ids[-4:] if isinstance(prompt, str) and not read else []
        skipped, ends = len(self.tokenizer.decode(before)), rules["eos_token_id"]
        growing = itertools.accumulate(([own] for own in tokens if own not in ends), initial=before)
        return _pieces((self.tokenizer.decode(own)[skipped:] for own in growing), words)

    def token_ids(self, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            ids = self.tokenizer.encode(prompt).ids
        elif _is_text(prompt):
            if not (template := self.serving.get("chat_template")):
                _refuse("This model has no chat template, so give it a string.")
            text = chat_template(template).render(
                messages=prompt, add_generation_prompt=True, tools=None, **self.serving["marks"]
            )
            ids = self.tokenizer.encode(text, add_special_tokens=False).ids
        else:
            ids, size = np.asarray(prompt).tolist(), self.serving["vocabulary"]
            if not all(isinstance(own, int) and 0 <= own < size for own in ids):
                _refuse(f"A prompt is one string, chat messages, or token ids below {size:,}.")
        return list(ids) or _refuse("The prompt is empty.")

    def command(self, words: Sequence[str]) -> Any:
        takes_ids = self.serving["input"] == "ids"
        return self.generate([*map(int, words)] if takes_ids else " ".join(words))


MODELS["generate"] = Generator
