"""Continue a text, answer a chat, or extend a list of token ids."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .cache import encode_prompt, open_cache
from .chat import chat_template
from .decoding import Decoder, new_tokens
from .settings import GenerateSettings

# Whether a token begins with a space depends on those before it, so these are decoded with it.
_TOKENS_OF_CONTEXT = 4


def _sample(rng: Any, temperature: float, top_p: float, logits: Any) -> Any:
    weights = np.exp((logits.astype(np.float64) - logits.max()) / temperature)
    if top_p < 1:
        descending = np.sort(weights)[::-1]
        cutoff = descending[np.searchsorted(descending.cumsum(), top_p * weights.sum())]
        weights[weights < cutoff] = 0
    sums = weights.cumsum()
    return np.searchsorted(sums, rng.random() * sums[-1], "right")


def _new_pieces(texts: Iterable[str], stops: Sequence[str]) -> Iterator[str]:
    """What each of these growing texts adds to the last, up to the first stop string.

    An ending that may be half a character, or the start of a stop, waits for the next text.
    """
    sent, text = 0, ""
    stop_prefixes = [stop[:size] for stop in stops for size in range(1, len(stop))]
    for text in texts:
        stop_positions = [text.index(stop) for stop in stops if stop in text]
        if stop_positions:
            text = text[: min(stop_positions)]
            break
        complete = text.rstrip("\ufffd")
        doubtful = max((len(end) for end in stop_prefixes if complete.endswith(end)), default=0)
        certain = len(complete) - doubtful
        if certain > sent:
            yield text[sent:certain]
            sent = certain
    if text[sent:]:
        yield text[sent:]


def _is_text(prompt: Any) -> bool:
    """Whether it is a string or chat messages, and not token ids."""
    return isinstance(prompt, str) or any(isinstance(item, Mapping) for item in prompt)


def _split_stops(stop: Any) -> tuple[list[str], list[int]]:
    """The strings and the token ids."""
    stops = [stop] if isinstance(stop, str | int) else list(stop or ())
    strings = [item for item in stops if isinstance(item, str) and item]
    return strings, [item for item in stops if not isinstance(item, str)]


class Generator(Decoder):
    settings: GenerateSettings

    def generate(self, prompt: Any, *arguments: Any, **keywords: Any) -> Any:
        """All that `stream` gives: a text, or for a list of ids the new ids."""
        pieces = list(self.stream(prompt, *arguments, **keywords))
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
            raise ValueError(
                "temperature and max_new_tokens may not be negative, and top_p is in (0, 1]."
            )
        stop_strings, stop_ids = _split_stops(stop)
        if stop_strings and not _is_text(prompt):
            raise ValueError("With a prompt of token ids, give `stop` as ids too.")
        end_ids = (*self.settings.rules.eos_token_id, *stop_ids)
        rules = dataclasses.replace(self.settings.rules, eos_token_id=end_ids)
        ids, has_encoder = self.token_ids(prompt), bool(self.settings.start)
        start = self.settings.start or ids
        count = self._tokens_that_fit(len(ids), len(start), max_new_tokens)
        encoded = encode_prompt(self, [ids]) if has_encoder else {}
        cache = open_cache(self, len(start) + count, encoded)
        pick: Any = np.argmax
        if temperature:
            pick = functools.partial(_sample, np.random.default_rng(seed), temperature, top_p)
        tokens = new_tokens(cache, rules, start, count, pick, ids if has_encoder else ())
        if not _is_text(prompt):
            return tokens
        continues_prompt = isinstance(prompt, str) and not has_encoder
        before = ids[-_TOKENS_OF_CONTEXT:] if continues_prompt else []
        spoken = (token for token in tokens if token not in end_ids)
        return _new_pieces(self._growing_texts(before, spoken), stop_strings)

    def _tokens_that_fit(self, prompt_length: int, start_length: int, wanted: int) -> int:
        context = self.settings.context
        if not context:
            return wanted
        if prompt_length > context or start_length >= context:
            raise ValueError(
                f"The prompt has {prompt_length:,} tokens, "
                f"and the model's context holds {context:,}."
            )
        return min(wanted, context - start_length)

    def _growing_texts(self, before: list[int], tokens: Iterable[int]) -> Iterator[str]:
        """After each token, the text of all tokens so far, without the text of those `before`."""
        ids = list(before)
        skipped = len(self._tokenizer.decode(ids))
        for token in tokens:
            ids.append(token)
            yield self._tokenizer.decode(ids)[skipped:]

    def token_ids(self, prompt: Any) -> list[int]:
        """The tokens that the model reads for a string, for chat messages, or for ids."""
        if isinstance(prompt, str):
            ids = self._tokenizer.encode(prompt).ids
        elif _is_text(prompt):
            ids = self._tokenizer.encode(self._chat_text(prompt), add_special_tokens=False).ids
        else:
            ids, size = np.asarray(prompt).tolist(), self.settings.vocabulary
            if not all(isinstance(token, int) and 0 <= token < size for token in ids):
                raise ValueError(
                    f"A prompt is one string, chat messages, or token ids below {size:,}."
                )
        if not ids:
            raise ValueError("The prompt is empty.")
        return list(ids)

    def _chat_text(self, messages: Any) -> Any:
        if not self.settings.chat_template:
            raise ValueError("This model has no chat template, so give it a string.")
        return chat_template(self.settings.chat_template).render(
            messages=messages, add_generation_prompt=True, tools=None, **(self.settings.marks or {})
        )

    def _answer_command_line(self, words: Sequence[str]) -> Any:
        if self.settings.input == "ids":
            return self.generate([int(word) for word in words])
        return self.generate(" ".join(words))


MODEL, SETTINGS = Generator, GenerateSettings
