"""Spans of a text: named entities, or the answer to a question."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from onnxd.runtime.methods import TaskModel, softmax
from onnxd.runtime.session import MODELS, UnavailableError
from onnxd.runtime.text import encode, token_batches

_MAX_ANSWER_TOKENS = 30
_STRIDE = 128


def entities(tags: Sequence[str]) -> Iterator[tuple[str, int, int]]:
    """Each run of one entity's tags: its label, its first token, and the one after its last."""
    labels = [tag[2:] if tag[:2] in ("B-", "I-") else tag for tag in tags]
    start = 0
    for end in range(1, len(tags) + 1):
        if end == len(tags) or labels[end] != labels[start] or tags[end].startswith("B-"):
            if labels[start] != "O":
                yield labels[start], start, end
            start = end


def best_span(starts: Any, ends: Any) -> tuple[float, int, int]:
    """Of a passage's logits: the likeliest answer's chance, and its first and last token."""
    chances = np.outer(softmax(starts), softmax(ends))
    chances = np.tril(np.triu(chances), _MAX_ANSWER_TOKENS - 1)
    first, last = np.unravel_index(chances.argmax(), chances.shape)
    return float(chances[first, last]), int(first), int(last)


class SpanFinder(TaskModel):
    def predict(self, items: Any) -> Any:
        """For each item, its spans as {"label", "score", "text", "start", "end"}, in characters.

        A model that answers questions takes {"question", "context"} or pairs, and gives one span.
        """
        if self.serving.get("input") != "text":
            raise UnavailableError("This version has only run(). Its manifest's notes say why.")
        if isinstance(items, str | Mapping):
            return self.predict([items])[0]
        if len(self.serving["outputs"]) == 2:
            return [self._answer(item) for item in items]
        items = list(items)
        rows = self.run_batches(token_batches(self, encode(self, items)))
        return [self._entities(text, *row) for text, row in zip(items, rows, strict=True)]

    def _entities(self, text: str, outputs: dict[str, Any], tokens: Any) -> list[dict[str, Any]]:
        words = np.flatnonzero([own is not None for own in tokens.sequence_ids])
        chances, offsets = softmax(next(iter(outputs.values()))[words]), tokens.offsets
        return [
            _span(
                text,
                label,
                chances[a:b].max(-1).mean(),
                offsets[words[a]][0],
                offsets[words[b - 1]][1],
            )
            for label, a, b in entities([self.label(index) for index in chances.argmax(-1)])
        ]

    def _answer(self, item: Any) -> list[dict[str, Any]]:
        pair = (item["question"], item["context"]) if isinstance(item, Mapping) else item
        (whole,) = encode(self, [pair], min(_STRIDE, self.serving["length"] // 4))
        spans = []
        for outputs, tokens in self.run_batches(token_batches(self, [whole, *whole.overflowing])):
            if len(inside := np.flatnonzero([own == 1 for own in tokens.sequence_ids])):
                starts, ends = (logits[inside] for logits in outputs.values())
                chance, first, last = best_span(starts, ends)
                # Whole words, although the model points at pieces of them.
                start, end = (
                    tokens.word_to_chars(tokens.token_to_word(inside[token]), 1)[side]
                    for side, token in enumerate((first, last))
                )
                # Windows compete by their logits, since each has chances that sum to one.
                spans.append(
                    (starts[first] + ends[last], _span(pair[1], "answer", chance, start, end))
                )
        return [max(spans, key=lambda own: own[0])[1]] if spans else []

    def command(self, words: Sequence[str]) -> Any:
        return self.predict([words] if len(self.serving["outputs"]) == 2 else words)


def _span(text: str, label: str, score: float, start: int, end: int) -> dict[str, Any]:
    return {
        "label": label,
        "score": float(score),
        "text": text[start:end],
        "start": start,
        "end": end,
    }


MODELS["tokens"] = SpanFinder
