"""Spans of a text: named entities, or the answer to a question."""

import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .engine import UnavailableError
from .methods import LabelledModel, only_output, softmax
from .settings import ScoreSettings
from .text import as_texts

MAX_ANSWER_TOKENS = 30
# A long context is read in windows that overlap. Models are trained on windows of this length,
# and miss answers that lie further on.
MAX_WINDOW_TOKENS, _MAX_STRIDE_TOKENS = 384, 128
# The sequence id of a pair's second text.
_CONTEXT = 1
# As the names of their characters start. These scripts put no spaces between words.
_UNSPACED_SCRIPTS = (
    "CJK",
    "HIRAGANA",
    "KATAKANA",
    "HALFWIDTH",
    "THAI",
    "LAO",
    "KHMER",
    "MYANMAR",
    "TIBETAN",
)


def window_stride(length: int) -> int:
    return min(_MAX_STRIDE_TOKENS, length // 3)


def entities(tags: Sequence[str]) -> Iterator[tuple[str, int, int]]:
    """Each run of one entity's tags: its label, its first token, and the token after its last."""
    kinds = [tag[2:] if tag[:2] in ("B-", "I-") else tag for tag in tags]
    start = 0
    for end in range(1, len(tags) + 1):
        if end == len(tags) or kinds[end] != kinds[start] or tags[end].startswith("B-"):
            label = tags[start].split("-", 1)[-1]  # Also without a prefix such as S- or E-.
            if label != "O":
                yield label, start, end
            start = end


def _is_in_word(character: str) -> bool:
    is_letter_mark_or_digit = unicodedata.category(character)[0] in "LMN"
    name = unicodedata.name(character, "")
    return is_letter_mark_or_digit and not name.startswith(_UNSPACED_SCRIPTS)


def whole_words(text: str, start: int, end: int) -> tuple[int, int]:
    """Widen a span that starts or ends inside a word, and leave out the spaces around it."""
    while start < end and text[start].isspace():
        start += 1
    while start < end and text[end - 1].isspace():
        end -= 1
    if start == end:
        return start, end
    while start > 0 and _is_in_word(text[start - 1]) and _is_in_word(text[start]):
        start -= 1
    while end < len(text) and _is_in_word(text[end - 1]) and _is_in_word(text[end]):
        end += 1
    return start, end


def best_span(starts: Any, ends: Any) -> tuple[int, int]:
    """From a passage's logits, the first and last token of the likeliest answer."""
    probabilities = np.outer(softmax(starts), softmax(ends))
    probabilities = np.tril(np.triu(probabilities), MAX_ANSWER_TOKENS - 1)
    first, last = np.unravel_index(probabilities.argmax(), probabilities.shape)
    return int(first), int(last)


def _no_answer_token(encoding: Any) -> list[int]:
    """The place of [CLS], if there is one. A model points at it when the context has no answer."""
    ends = (0, len(encoding) - 1)
    return [token for token in ends if encoding.sequence_ids[token] is None][:1]


def _tokens_of(encoding: Any, sequence: int) -> tuple[list[int], list[tuple[int, int]]]:
    """The places and the offsets of one text's tokens. Special tokens belong to no text."""
    tokens = [token for token, member in enumerate(encoding.sequence_ids) if member == sequence]
    offsets = encoding.offsets
    return tokens, [offsets[token] for token in tokens]


def _span(text: str, label: str, score: float, start: int, end: int) -> dict[str, Any]:
    return {
        "label": label,
        "score": float(score),
        "text": text[start:end],
        "start": start,
        "end": end,
    }


class SpanFinder(LabelledModel):
    def predict(self, items: Any) -> Any:
        """For each item, its spans as {"label", "score", "text", "start", "end"}, in characters.

        A model that answers questions takes {"question", "context"} or pairs, and gives one span.
        """
        if self.settings.input != "text":
            raise UnavailableError("This version has only run(). Its manifest's notes say why.")
        is_pair = isinstance(items, tuple) and all(isinstance(item, str) for item in items)
        if isinstance(items, str | Mapping) or (self._answers_questions and is_pair):
            return self.predict([items])[0]
        if self._answers_questions:
            return [self._answer_question(item) for item in items]
        every_text = [as_texts(item) for item in items]
        if any(len(texts) > 1 for texts in every_text):
            raise ValueError("An item is one text, and not a pair or a list of words.")
        texts = [text for (text,) in every_text]
        batches = self._text_reader().batches(texts, keeps_offsets=True)
        found = self._run_batches(batches, self._entities)
        return [
            [_span(text, *entity) for entity in text_entities]
            for text, text_entities in zip(texts, found, strict=True)
        ]

    @property
    def _answers_questions(self) -> bool:
        """Such a model has logits for a span's start, and logits for its end."""
        return len(self.settings.outputs) == 2

    def _unpadded(self, logits: Any, encoding: Any) -> Any:
        assert self.settings.text
        return logits[len(logits) - len(encoding) :] if self.settings.text.pads_left else logits

    def _entities(
        self, outputs: dict[str, Any], encoding: Any
    ) -> list[tuple[str, float, int, int]]:
        """The label, score, start and end of each."""
        tokens, offsets = _tokens_of(encoding, 0)
        probabilities = softmax(self._unpadded(only_output(outputs), encoding)[tokens])
        tags = [self.label(index) for index in probabilities.argmax(-1)]
        found = []
        for label, first, after in entities(tags):
            score = probabilities[first:after].max(-1).mean()
            found.append((label, score, offsets[first][0], offsets[after - 1][1]))
        return found

    def _answer_question(self, item: Any) -> list[dict[str, Any]]:
        assert self.settings.text
        pair = as_texts((item["question"], item["context"]) if isinstance(item, Mapping) else item)
        if len(pair) != 2:
            raise ValueError('An item is a (question, context) pair, or {"question", "context"}.')
        question, context = pair

        def decode(outputs: dict[str, Any], window: Any) -> tuple[float, dict[str, Any]] | None:
            tokens, offsets = _tokens_of(window, _CONTEXT)
            if not tokens:
                return None
            choices = tokens + _no_answer_token(window)
            starts, ends = (self._unpadded(logits, window)[choices] for logits in outputs.values())
            first, last = best_span(starts[: len(tokens)], ends[: len(tokens)])
            probability = softmax(starts)[first] * softmax(ends)[last]
            start, end = whole_words(context, offsets[first][0], offsets[last][1])
            return starts[first] + ends[last], _span(context, "answer", probability, start, end)

        length = min(self.settings.text.length, MAX_WINDOW_TOKENS)
        windows = self._text_reader().windows(question, context, length, window_stride(length))
        candidates = [answer for answer in self._run_batches(windows, decode) if answer]
        if not candidates:
            return []
        # Windows compete by their logits, since one without the answer may be sure of its guess.
        _, best = max(candidates, key=lambda candidate: candidate[0])
        return [best]

    def _answer_command_line(self, words: Sequence[str]) -> Any:
        return self.predict([words] if self._answers_questions else words)


MODEL, SETTINGS = SpanFinder, ScoreSettings
