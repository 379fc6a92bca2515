"""Spans of a text: named entities, or the answer to a question."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from onnxd.messages import Port
from onnxd.runtime.settings import ItemSettings, ScoreSettings
from onnxd.runtime.tokens import best_span, entities
from onnxd.worker.reference.tolerance import Rules
from onnxd.worker.samples.batches import Batch, Samples
from onnxd.worker.tasks import differences
from onnxd.worker.tasks.answers import Answer
from onnxd.worker.tasks.base import BaseTask, Clues
from onnxd.worker.values import Array, Values

_ENDS = ("start_logits", "end_logits")


class Task(BaseTask):
    needs = "a score for each token and label, or start_logits and end_logits"

    def outputs(self, clues: Clues) -> list[Port]:
        if len(ends := [p for name in _ENDS for p in clues.outputs if p.name == name]) == 2:
            return ends
        return [port] if (port := clues.first(3)) else []

    def recognize(self, clues: Clues) -> str | None:
        if len(self.outputs(clues)) == 2:
            return "its outputs are the start and the end of an answer"
        if clues.head.endswith("TokenClassification"):
            return f"it is a {clues.head}"
        return "its labels are entity tags" if any(n[:2] == "B-" for n in clues.names()) else None

    def arrange(self, samples: Samples) -> Samples:
        return replace(samples, groups=None, labels=None)

    def takes_pairs(self, settings: ItemSettings) -> bool:
        return len(settings.outputs) == len(_ENDS)

    def difference(self, wanted: Any, got: Any, tolerance: float) -> str | None:
        if len(wanted) != len(got):
            return f"it finds {len(got)} spans, not {len(wanted)}"
        for wanted_span, span in zip(wanted, got, strict=True):
            # transformers makes up LABEL_0 and so on, where the method gives only the number.
            if wanted_span["label"] not in (span["label"], f"LABEL_{span['label']}"):
                return f'a span is labelled "{span["label"]}", not "{wanted_span["label"]}"'
            if (span["start"], span["end"]) != (wanted_span["start"], wanted_span["end"]):
                return "a span starts or ends elsewhere"
        wanted_scores, scores = ([span["score"] for span in spans] for spans in (wanted, got))
        return differences.in_numbers("the scores", wanted_scores, scores, tolerance, scale=1)

    def answers(
        self, rules: Rules, batch: Batch, source: Values, candidate: Values
    ) -> Iterator[Answer]:
        yield from super().answers(rules, batch, source, candidate)
        settings, ids = rules.read_settings(ScoreSettings), next(iter(batch.feeds.values()))
        special_ids = settings.text.special_ids if settings.text else ()
        masks = batch.feeds.get("attention_mask", np.ones(ids.shape[:2]))
        for row in range(batch.rows):
            unpadded = np.flatnonzero(masks[row])
            skipped = np.isin(ids[row, unpadded], special_ids)
            separators = np.flatnonzero(skipped[1:-1]) + 1
            if self.takes_pairs(settings) and len(separators):
                skipped[: separators[0]] = True  # The passage follows the question's separator.
            tokens = unpadded[~skipped]
            wanted, got = (
                _spans([outputs[name][row, tokens] for name in settings.outputs], settings.labels)
                for outputs in (source, candidate)
            )
            yield Answer(settings.outputs[0], "spans", wanted, got)


def _spans(logits: list[Array], labels: Sequence[str]) -> set[Any]:
    if not len(logits[0]):
        return set()
    if len(logits) == len(_ENDS):
        return {best_span(*logits)}
    has_names = any(not label.startswith("LABEL_") for label in labels)

    def tag(index: int) -> str:
        if has_names and index < len(labels):
            return labels[index]
        return "O" if index == 0 else str(index)  # Unnamed, the first label is outside any span.

    return set(entities([tag(index) for index in logits[0].argmax(-1)]))
