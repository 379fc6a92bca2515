"""Spans of a text: named entities, or the answer to a question."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .engine import UnavailableError
from .methods import LabelledModel, softmax
from .settings import ScoreSettings
from .text import token_batches

_MAX_ANSWER_TOKENS = 30
# By how much the windows of a long context overlap.
_MAX_STRIDE_TOKENS = 128
# The sequence id of a pair's second text.
_CONTEXT = 1


def entities(tags: Sequence[str]) -> Iterator[tuple[str, int, int]]:
    """Each run of one entity's tags: its label, its first token, and the token after its last."""
    labels = [tag[2:] if tag[:2] in ("B-", "I-") else tag for tag in tags]
    start = 0
    for end in range(1, len(tags) + 1):
        if end == len(tags) or labels[end] != labels[start] or tags[end].startswith("B-"):
            if labels[start] != "O":
                yield labels[start], start, end
            start = end


def best_span(starts: Any, ends: Any) -> tuple[float, int, int]:
    """From a passage's logits, the likeliest answer: its probability, first and last token."""
    probabilities = np.outer(softmax(starts), softmax(ends))
    probabilities = np.tril(np.triu(probabilities), _MAX_ANSWER_TOKENS - 1)
    first, last = np.unravel_index(probabilities.argmax(), probabilities.shape)
    return float(probabilities[first, last]), int(first), int(last)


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
        if isinstance(items, str | Mapping):
            return self.predict([items])[0]
        if self._answers_questions:
            return [self._answer_question(item) for item in items]
        items = list(items)
        rows = self._run_batches(self._batches(items))
        return [self._entities(text, *row) for text, row in zip(items, rows, strict=True)]

    @property
    def _answers_questions(self) -> bool:
        """Such a model has logits for a span's start, and logits for its end."""
        return len(self.settings.outputs) == 2

    def _entities(self, text: str, outputs: dict[str, Any], encoding: Any) -> list[dict[str, Any]]:
        # Special tokens belong to no sequence.
        tokens = np.flatnonzero([sequence is not None for sequence in encoding.sequence_ids])
        probabilities = softmax(next(iter(outputs.values()))[tokens])
        tags, offsets = [self.label(index) for index in probabilities.argmax(-1)], encoding.offsets
        spans = []
        for label, first, after in entities(tags):
            score = probabilities[first:after].max(-1).mean()
            start, end = offsets[tokens[first]][0], offsets[tokens[after - 1]][1]
            spans.append(_span(text, label, score, start, end))
        return spans

    def _answer_question(self, item: Any) -> list[dict[str, Any]]:
        assert self.settings.text
        pair = (item["question"], item["context"]) if isinstance(item, Mapping) else item
        stride = min(_MAX_STRIDE_TOKENS, self.settings.text.length // 4)
        (first_window,) = self._encode([pair], stride)
        windows = [first_window, *first_window.overflowing]
        candidates = []
        for outputs, window in self._run_batches(token_batches(self, windows)):
            tokens = np.flatnonzero([sequence == _CONTEXT for sequence in window.sequence_ids])
            if not len(tokens):
                continue
            starts, ends = (logits[tokens] for logits in outputs.values())
            probability, first, last = best_span(starts, ends)
            # Whole words, although the model points at pieces of them.
            start, _ = window.word_to_chars(window.token_to_word(tokens[first]), _CONTEXT)
            _, end = window.word_to_chars(window.token_to_word(tokens[last]), _CONTEXT)
            span = _span(pair[1], "answer", probability, start, end)
            candidates.append((starts[first] + ends[last], span))
        if not candidates:
            return []
        # Windows compete by their logits, since each window's probabilities sum to one.
        _, best = max(candidates, key=lambda candidate: candidate[0])
        return [best]

    def _answer_command_line(self, words: Sequence[str]) -> Any:
        return self.predict([words] if self._answers_questions else words)


MODEL, SETTINGS = SpanFinder, ScoreSettings
