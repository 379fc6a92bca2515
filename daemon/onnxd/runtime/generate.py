"""Continue a text, answer a chat, or extend a list of token ids."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .answer_text import AnswerText, completes_stop
from .beams import beam_search
from .cache import encode_prompt, open_cache
from .chat import continues_last_message, render_chat
from .decoding import Decoder, new_tokens
from .rules import Constraints, with_arguments
from .settings import GenerateSettings, GenerationRules

# For a model whose generation_config.json sets no length.
DEFAULT_NEW_TOKENS = 256
# transformers' apply_chat_template acts on these itself, so a template alone cannot follow them.
_NO_TEMPLATE_SWITCHES = frozenset(
    [
        *("tools", "chat_template", "add_generation_prompt", "continue_final_message"),
        *("sanitize_control_tokens", "truncation", "max_length", "padding", "tokenizer_kwargs"),
    ]
)


def _sample(rng: Any, temperature: float, top_p: float, logits: Any) -> Any:
    weights = np.exp((logits.astype(np.float64) - logits.max()) / temperature)
    if top_p < 1:
        descending = np.sort(weights)[::-1]
        cutoff = descending[np.searchsorted(descending.cumsum(), top_p * weights.sum())]
        weights[weights < cutoff] = 0
    sums = weights.cumsum()
    return np.searchsorted(sums, rng.random() * sums[-1], "right")


def _is_text(prompt: Any) -> bool:
    """Whether it is a string or chat messages, and not token ids."""
    return isinstance(prompt, str) or any(isinstance(item, Mapping) for item in prompt)


def _split_stops(stop: Any) -> tuple[list[str], list[int]]:
    """The strings and the token ids."""
    stops = [stop] if isinstance(stop, str | int) else list(stop or ())
    strings = [item for item in stops if isinstance(item, str) and item]
    return strings, [item for item in stops if not isinstance(item, str)]


def _wanted_tokens(rules: GenerationRules, start_length: int) -> int:
    if rules.max_new_tokens is not None:
        return rules.max_new_tokens
    if rules.max_length is None:
        return DEFAULT_NEW_TOKENS
    if start_length >= rules.max_length:
        raise ValueError(
            f"The prompt has {start_length:,} tokens, and the model's max_length is "
            f"{rules.max_length:,}. Give max_new_tokens."
        )
    return rules.max_length - start_length


class Answer:
    """An answer that is computed as it is read. The attributes tell what has been read so far."""

    def __init__(
        self,
        prompt_ids: list[int],
        constraints: Constraints,
        tokens: Iterator[int],
        as_pieces: Callable[[Iterator[int]], Iterator[Any]] = iter,
    ) -> None:
        self.prompt_ids = prompt_ids
        self.new_ids: list[int] = []
        self._constraints, self._ending = constraints, threading.Event()
        self._pieces = as_pieces(_recorded(tokens, self.new_ids, self._ending))

    def __iter__(self) -> "Answer":
        return self

    def __next__(self) -> Any:
        return next(self._pieces)

    @property
    def is_cut(self) -> bool:
        """Whether it has ended at `max_new_tokens` or at the end of the context."""
        return self._ending.is_set() and self._constraints.is_cut(self.new_ids)


def _recorded(tokens: Iterator[int], record: list[int], ending: threading.Event) -> Iterator[int]:
    """No method of `Answer`, since that cycle would keep an abandoned answer's cache alive."""
    for token in tokens:
        record.append(token)
        yield token
    ending.set()  # A stop string ends the text before this.


class Generator(Decoder):
    settings: GenerateSettings

    def generate(self, prompt: Any, *arguments: Any, **keywords: Any) -> Any:
        """All that `stream` gives: a text, or for a list of ids the new ids."""
        pieces = list(self.stream(prompt, *arguments, **keywords))
        return "".join(pieces) if _is_text(prompt) else pieces

    def stream(
        self,
        prompt: Any,
        max_new_tokens: int | None = None,
        temperature: float = 0,
        top_p: float = 1,
        seed: int | None = None,
        stop: str | int | Sequence[str | int] | None = None,
        *,
        num_beams: int | None = None,
        length_penalty: float | None = None,
        no_repeat_ngram_size: int | None = None,
        min_new_tokens: int | None = None,
        repetition_penalty: float | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        before_token: Callable[[], object] | None = None,
    ) -> Answer:
        """Pieces of text for a string or a list of chat messages; ids for a list of ids.

        It ends at the model's own stop tokens, at the end of its context, and at the strings or
        token ids in `stop`. An argument that is None has its value in generation_config.json.
        `before_token` is called before each token is picked, and may raise to end the work.
        """
        if temperature < 0 or not 0 <= top_p <= 1:
            raise ValueError("temperature may not be negative, and top_p is from 0 to 1.")
        if temperature and num_beams not in (None, 1):
            raise ValueError("Beam search does not sample. Give a temperature or num_beams.")
        stop_strings, stop_ids = _split_stops(stop)
        if stop_strings and not _is_text(prompt):
            raise ValueError("With a prompt of token ids, give `stop` as ids too.")
        rules = with_arguments(
            self.settings.rules,
            eos_token_id=(*self.settings.rules.eos_token_id, *stop_ids),
            max_new_tokens=max_new_tokens,
            num_beams=1 if temperature else num_beams,
            length_penalty=length_penalty,
            no_repeat_ngram_size=no_repeat_ngram_size,
            min_new_tokens=min_new_tokens,
            repetition_penalty=repetition_penalty,
        )
        ids = self.token_ids(prompt, tools=tools, chat_template_kwargs=chat_template_kwargs)
        pick: Any = np.argmax
        if temperature:
            pick = functools.partial(_sample, np.random.default_rng(seed), temperature, top_p)
        constraints = dataclasses.replace(
            self._constraints(rules, ids, stop_strings), before_token=before_token
        )
        tokens = self._answer_tokens(constraints, pick)
        if not _is_text(prompt):
            return Answer(ids, constraints, tokens)
        continued = ids if self._continues(prompt) else ()
        text = AnswerText(self._tokenizer, self.settings.cleans_spaces, stop_strings, continued)

        def as_pieces(new_ids: Iterator[int]) -> Iterator[str]:
            return text.pieces(token for token in new_ids if token not in stop_ids)

        return Answer(ids, constraints, tokens, as_pieces)

    def _continues(self, prompt: Any) -> bool:
        """Whether the answer goes on with the prompt's own text."""
        if self.settings.start:
            return False
        return isinstance(prompt, str) or continues_last_message(prompt)

    def _constraints(
        self, rules: GenerationRules, prompt: list[int], stop_strings: list[str]
    ) -> Constraints:
        start = list(self.settings.start) or prompt
        count = self._tokens_that_fit(len(prompt), len(start), _wanted_tokens(rules, len(start)))
        constraints = Constraints(rules, start, count, prompt if self.settings.start else None)
        # Each has the first token that it reads. The model's own may begin in the prompt.
        stops = [(stop, 0) for stop in rules.stop_strings or ()]
        if (rules.num_beams or 1) > 1:  # A beam that has stopped must not be scored any further.
            stops += [(stop, len(start)) for stop in stop_strings]
        if not stops:
            return constraints

        def check(tokens: list[int]) -> bool:
            return any(completes_stop(self._tokenizer, [stop], tokens[i:]) for stop, i in stops)

        return dataclasses.replace(constraints, completes_stop=check)

    def _answer_tokens(self, constraints: Constraints, pick: Any) -> Iterator[int]:
        prompt = constraints.encoded_prompt
        encoded = encode_prompt(self, [prompt]) if prompt else {}
        capacity = len(constraints.start) + constraints.count
        new_cache = functools.partial(open_cache, self, capacity, encoded)
        if (constraints.rules.num_beams or 1) > 1:
            yield from beam_search(new_cache, constraints)
        else:
            yield from new_tokens(new_cache(), constraints, pick)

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

    def token_ids(
        self,
        prompt: Any,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """The tokens that the model reads for a string, for chat messages, or for ids."""
        is_chat = _is_text(prompt) and not isinstance(prompt, str)
        if (tools or chat_template_kwargs) and not is_chat:
            raise ValueError("tools and chat_template_kwargs need chat messages as the prompt.")
        if is_chat:
            text = self._chat_text(prompt, tools, chat_template_kwargs or {})
            ids = self._encode(text, add_special_tokens=False)
        elif isinstance(prompt, str):
            ids = self._encode(self.settings.prefix + prompt, add_special_tokens=True)
        else:
            ids, size = np.asarray(prompt).tolist(), self.settings.vocabulary
            if not all(isinstance(token, int) and 0 <= token < size for token in ids):
                raise ValueError(
                    f"A prompt is one string, chat messages, or token ids below {size:,}."
                )
        if not ids:
            raise ValueError("The prompt is empty.")
        return list(ids)

    def _encode(self, text: str, add_special_tokens: bool) -> Any:
        tokenizer = self._tokenizer
        if self.settings.splits_special_tokens:  # tokenizer.json cannot hold this setting.
            tokenizer.encode_special_tokens = True
        return tokenizer.encode(text, add_special_tokens=add_special_tokens).ids

    def _chat_text(self, messages: Any, tools: Any, variables: Mapping[str, Any]) -> str:
        template = self.settings.chat_template
        if not template:
            raise ValueError("This version has no chat template, so give it a string.")
        if names := sorted(_NO_TEMPLATE_SWITCHES & variables.keys()):
            raise ValueError(
                f"chat_template_kwargs takes the template's own switches, and not {names[0]}."
            )
        if tools is not None:
            template = self.settings.tool_template or template
        marks = self.settings.marks or {}
        return render_chat(template, messages, {**marks, "tools": tools, **variables})

    def _answer_command_line(self, words: Sequence[str]) -> Any:
        if self.settings.input == "ids":
            return self.generate([int(word) for word in words])
        return self.generate(" ".join(words))


MODEL, SETTINGS = Generator, GenerateSettings
