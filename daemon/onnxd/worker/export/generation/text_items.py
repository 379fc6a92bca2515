"""The awkward prompts on which `generate` is compared with transformers."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnxd.worker.export.generation.language_model import LanguageModel

ANSWER_TOKENS = 10
# A length in generation_config.json that is longer than this is not reached, to save time.
MAX_LONG_ANSWER_TOKENS = 200
_NAMES = "Zoë O'Brien flew from São Paulo to 東京."
_TOOL = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Today's weather <outside>.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "description": "Such as Zürich."}},
            "required": ["city"],
        },
    },
}
_SEARCH_ARGUMENTS = {
    "num_beams": 2,
    "length_penalty": 0.5,
    "no_repeat_ngram_size": 2,
    "min_new_tokens": 4,
    "repetition_penalty": 1.3,
}


@dataclass(frozen=True)
class Item:
    """A call of `generate`. If it is not `answered`, only the prompt's tokens are compared."""

    description: str
    prompt: Any
    arguments: dict[str, Any] = field(default_factory=lambda: {"max_new_tokens": ANSWER_TOKENS})
    answered: bool = True
    is_sample: bool = False


def random_ids(vocabulary: int, count: int) -> list[int]:
    return list(np.random.default_rng(count).integers(min(vocabulary, 20_000), size=count).tolist())


def known_words(tokenizer: Any) -> str:
    """A text that even a tokenizer of a few words can read."""
    return str(tokenizer.decode(random_ids(len(tokenizer), 8), skip_special_tokens=True))


def texts(tokenizer: Any) -> Iterator[Item]:
    words = known_words(tokenizer)
    special_names = " a ".join(tokenizer.all_special_tokens[:12])
    yield Item("words of its vocabulary", words)
    yield Item("a text with accents", _NAMES)
    yield Item("a text that ends in an emoji and a newline", " great 😀\n")
    yield Item("a text with special tokens", f"{special_names} {words}")
    unanswered = {
        "a text with spaces at both ends": f"  {words} \t ",
        "a text without spaces": "吾輩は猫である。ภาษาไทย",
        "a text with spaced punctuation": "He left . It is n't so , is it ? I 'm sure !",
        "a text that starts with its start token": f"{tokenizer.bos_token or ''}{words}",
        "a very long text": f"{words} {_NAMES}\n" * 400,
    }
    for description, text in unanswered.items():
        yield Item(description, text, answered=False)


def chats(tokenizer: Any) -> Iterator[Item]:
    words = known_words(tokenizer)

    def chat(*turns: tuple[str, str]) -> list[dict[str, str]]:
        return [{"role": role, "content": content} for role, content in turns]

    yield Item("a chat", chat(("user", words)))
    yield Item(
        "a chat that ends in the assistant's words",
        chat(("user", _NAMES), ("assistant", f"{words} ")),
    )
    unanswered = {
        "a chat of several turns": chat(
            ("user", _NAMES), ("assistant", words), ("user", " Why?\n")
        ),
        "a chat with a system message": chat(("system", words), ("user", _NAMES)),
        "a chat with special tokens": chat(("user", " ".join(tokenizer.all_special_tokens[:12]))),
    }
    for description, messages in unanswered.items():
        yield Item(description, messages, answered=False)
    yield Item("a chat with tools", chat(("user", words)), {"tools": [_TOOL]}, answered=False)
    switches = {"chat_template_kwargs": {"enable_thinking": False}}
    yield Item("a chat with a template's switch", chat(("user", words)), switches, answered=False)


def token_lists(source: LanguageModel) -> Iterator[Item]:
    """Among them are answers that cross each length at which the model or a rule changes."""
    vocabulary, generation = source.config.vocab_size, source.generation
    short = random_ids(vocabulary, min(5, max((source.context or 10) // 2, 1)))
    yield Item("a few token ids", short)
    yield Item("one token id", short[:1], {"max_new_tokens": 3})
    yield Item("a beam search", short, {"max_new_tokens": 6, **_SEARCH_ARGUMENTS})
    for length in source.turning_points:
        prompt = random_ids(vocabulary, max(length - ANSWER_TOKENS // 2, 1))
        lengths = {"max_new_tokens": ANSWER_TOKENS, "min_new_tokens": ANSWER_TOKENS}
        yield Item(f"an answer that crosses {length:,} tokens", prompt, lengths)
    longest = generation.max_new_tokens or generation.max_length
    if longest and longest <= MAX_LONG_ANSWER_TOKENS:
        yield Item("an answer of the model's own length", short, {})
    elif (needed := _tokens_to_reach_rules(generation)) and needed <= MAX_LONG_ANSWER_TOKENS:
        arguments = {"max_new_tokens": needed + ANSWER_TOKENS}
        yield Item("an answer past the model's least length", short, arguments)


def _tokens_to_reach_rules(generation: Any) -> int:
    decay_start = (generation.exponential_decay_length_penalty or (0,))[0]
    return max(generation.min_length or 0, generation.min_new_tokens or 0, decay_start)
