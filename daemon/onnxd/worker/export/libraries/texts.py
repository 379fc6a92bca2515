"""Texts and pairs of texts: how the method prepares them, and the awkward ones."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from onnxd.messages import TOKENIZER, VERSION
from onnxd.runtime.settings import ItemSettings
from onnxd.worker import tasks
from onnxd.worker.export.libraries.base import Item, ItemKind, Library
from onnxd.worker.samples.context import has_tokenizer, lone_tokenizer_setting, model_config
from onnxd.worker.samples.text import load_tokenizer
from onnxd.worker.samples.tokenization import Tokenization, tokenization

_SENTENCE = "Zoë O'Brien flew from São Paulo to 東京 on 3 May, for $1,200."
_QUESTION = "Who flew?"
_UNSPACED = "東京は日本の首都であり、多くの人が住んでいます。กรุงเทพเป็นเมืองหลวง😀"
# A longer text takes too long to run, so only its tokens are compared.
_MAX_TOKENS_TO_RUN = 1100
# How far a long text passes the limit, and the length of the one that runs if the limit is high.
_EXCESS_TOKENS, _LONG_TOKENS = 40, 600
_MAX_SAMPLES_TO_RUN, _MAX_SAMPLES_TO_TOKENIZE = 6, 200
_MAX_WORDS_TO_DRAW_FROM = 2000


class Texts(ItemKind):
    def fits(self) -> bool:
        return self.subject.context.inputs[0].type.startswith("int") and has_tokenizer()

    @functools.cached_property
    def _how(self) -> Tokenization:
        return tokenization(load_tokenizer("it"), self.subject.task, self.subject.context.inputs[0])

    def add_preparation(self, settings: ItemSettings) -> ItemSettings:
        tokenizer, steps = self._how.tokenizer, self._how.steps
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ValueError(
                f"its tokenizer, {type(tokenizer).__name__}, is written in Python, and cannot be "
                "saved as a tokenizer.json"
            )
        if not steps.pools_prompt and steps.prompts.get(steps.default_prompt or ""):
            raise ValueError("its pooling leaves out its prompt (include_prompt); its graph cannot")
        first, *others = self.subject.context.inputs
        sees_padding = not others and not isinstance((first.shape or ("?",))[-1], int)
        if sees_padding and "Fixed" in lone_tokenizer_setting("padding").get("strategy", ""):
            raise ValueError("its tokenizer pads to a fixed length, and its graph does not fix it")
        tokenizer.backend_tokenizer.save(f"{VERSION}/{TOKENIZER}")
        notes, library_limit = self.subject.context.notes, self._how.library_limit
        if library_limit != steps.length:
            notes.append(
                f"Its {settings.method}() reads at most {steps.length} tokens of a text. Its "
                f"tokenizer's own limit is {library_limit or 'not set'}."
            )
        if not steps.pools_prompt:
            notes.append(
                f"Its {settings.method}() takes no prompt, since its pooling would have to leave "
                "the prompt out (include_prompt)."
            )
        return replace(settings, input="text", text=steps)

    def proof_items(self, settings: ItemSettings) -> Any:
        long = self._text_of(min(self._how.steps.length + _EXCESS_TOKENS, _LONG_TOKENS))
        texts = [_SENTENCE, f" {self._text_of(3).upper()} ", long]
        if self._takes_pairs(settings):
            return [[self._text_of(2), passage] for passage in texts]
        return texts

    def open_library(self, settings: ItemSettings) -> Library | None:
        from onnxd.worker.export.libraries import pipelines, sentence_transformers

        if sentence_transformers.defines_answers(self.subject, settings):
            return sentence_transformers.open_library(self.subject, settings)
        return pipelines.open_library(self.subject, settings)

    def items(self, settings: ItemSettings) -> list[Item]:
        task, steps = self.subject.task, self._how.steps
        items, long_items = self._awkward_texts(), self._long_texts()
        plain = items[0].value
        items += long_items
        if self._takes_pairs(settings):
            query = self._text_of(2)
            items = [replace(item, value=(query, item.value)) for item in items]
            items.append(Item((f" {_QUESTION}\n", plain), "a query with spaces at either end"))
        elif task in ("classify", "tag", "regress"):
            items.append(Item((plain, _SENTENCE), "a pair of texts"))
            if steps.ignores_empty_pair:
                about = "a pair with an empty second text"
                items.append(Item((plain, ""), about, inputs_only=True))
        if task == "rank":
            items.append(Item((long_items[-1].value, plain), "a long query", inputs_only=True))
            pair = self._text_of(steps.length * 2 // 3 + 1), long_items[-1].value
            items.append(Item(pair, "a long query with a long passage", inputs_only=True))
        if task in ("embed", "rank") and steps.pools_prompt:
            value = items[0].value
            items.append(Item(value, "a text with a prompt", {"prompt": f"{self._text_of(2)} "}))
            for name in steps.prompts:
                about = f'a text with the prompt "{name}"'
                items.append(Item(value, about, {"prompt_name": name}, inputs_only=True))
        return items + self._sample_items(settings)

    def _takes_pairs(self, settings: ItemSettings) -> bool:
        return tasks.load(self.subject.task).takes_pairs(settings)

    @functools.cached_property
    def _words(self) -> list[str]:
        """From the model's vocabulary: unknown words would all be one token, and hide mistakes."""
        tokenizer, rng = self._how.tokenizer, np.random.default_rng(0)
        known = min(len(tokenizer), model_config().get("vocab_size") or len(tokenizer))
        ids = set(rng.permutation(known)[:_MAX_WORDS_TO_DRAW_FROM].tolist())
        pieces = (tokenizer.decode([token]) for token in sorted(ids - {*tokenizer.all_special_ids}))
        return [piece.strip() for piece in pieces if piece.strip().isalnum()] or _SENTENCE.split()

    def _count_tokens(self, *texts: str) -> int:
        encoded = self._how.tokenizer(*texts, add_special_tokens=False, verbose=False)
        return len(encoded["input_ids"])

    def _text_of(self, tokens: int) -> str:
        """Random words that make about this many tokens, and no fewer."""
        words = np.random.default_rng(tokens).choice(self._words, tokens).tolist()
        tokens_per_word = max(self._count_tokens(" ".join(words)), 1) / tokens
        for count in (int(tokens / tokens_per_word * 1.05) + 1, tokens):
            text = " ".join(words[:count])
            if self._count_tokens(text) >= tokens:
                break
        return text

    def _awkward_texts(self) -> list[Item]:
        tokenizer, length = self._how.tokenizer, self._how.steps.length
        short, marks = self._text_of(5), [*tokenizer.all_special_tokens[:6]]
        marks += sorted(tokenizer.get_added_vocab().keys() - {*tokenizer.all_special_tokens})[:2]
        return [
            Item(self._text_of(12), "a plain text"),
            Item(self._text_of(1), "a text of one word"),
            Item(self._text_of(min(31, length // 2 + 1)), "a longer text"),
            Item(f"{short.upper()} {short.title()}", "a text in upper case"),
            Item(_SENTENCE, "a text with accents and punctuation"),
            Item(f"  {short}\t{short} \n", "a text with spaces at either end"),
            Item(_UNSPACED, "a text in scripts without spaces"),
            Item(" ".join([short, *marks, short]), "a text that holds special tokens"),
            Item("", "an empty text", inputs_only=True),
        ]

    def _long_texts(self) -> list[Item]:
        length = self._how.steps.length
        past_limit = length + _EXCESS_TOKENS
        about = f"a text past the truncation limit of {length} tokens"
        if past_limit <= _MAX_TOKENS_TO_RUN:
            return [Item(self._text_of(past_limit), about)]
        items = [Item(self._text_of(_LONG_TOKENS), "a long text")]
        if self._how.library_limit == length:
            items.append(Item(self._text_of(past_limit), about, inputs_only=True))
        return items

    def _sample_items(self, settings: ItemSettings) -> list[Item]:
        """The tokens of many samples are compared, and the answers to a few."""
        samples, length = self.subject.samples, self._how.steps.length
        order = np.random.default_rng(0).permutation(len(samples))[:_MAX_SAMPLES_TO_TOKENIZE]
        items: list[Item] = []
        for index in order:
            texts = samples[index]
            if self._takes_pairs(settings):
                if len(texts) != 2:
                    continue
            elif self.subject.task in ("embed", "tokens"):
                texts = texts[:1]
            count = self._count_tokens(*texts)
            if self._how.library_limit != length and count + _EXCESS_TOKENS > length:
                continue
            runs = len(items) < _MAX_SAMPLES_TO_RUN and min(count, length) <= _LONG_TOKENS
            value = texts[0] if len(texts) == 1 else tuple(texts)
            items.append(Item(value, "one of its samples", inputs_only=not runs))
        return items
