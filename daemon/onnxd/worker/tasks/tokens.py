"""Spans of a text: named entities, or the answer to a question."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from onnxd.messages import Port
from onnxd.runtime.tokens import best_span, entities
from onnxd.worker.reference.tolerance import Rules
from onnxd.worker.samples.batches import Batch, Samples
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

    def arguments(self, items: Any, settings: dict[str, Any]) -> list[Any]:
        asks = len(settings["outputs"]) == 2
        return [[[items[1], passage] for passage in items] if asks else items]

    def answers(
        self, rules: Rules, batch: Batch, source: Values, candidate: Values
    ) -> Iterator[Answer]:
        yield from super().answers(rules, batch, source, candidate)
        how, ids = rules.settings, next(iter(batch.feeds.values()))
        for row in range(batch.rows):
            mask = batch.feeds.get("attention_mask", np.ones(ids.shape[:2]))[row]
            inside = np.flatnonzero(mask)
            special = np.isin(ids[row, inside], how.get("special_ids", ()))
            if len(how["outputs"]) == 2:  # The passage follows the question's separator.
                breaks = np.flatnonzero(special[1:-1])
                special[: breaks[0] + 1 if len(breaks) else 0] = True
            a, b = (
                _spans([own[name][row, inside[~special]] for name in how["outputs"]], how["labels"])
                for own in (source, candidate)
            )
            yield Answer(how["outputs"][0], "spans", a, b)


def _spans(logits: list[Array], labels: list[str]) -> set[Any]:
    if not len(logits[0]):
        return set()
    if len(logits) == 2:
        return {best_span(*logits)[1:]}
    # Without names, the first label is taken for the one outside any span.
    names = labels if any(not name.startswith("LABEL_") for name in labels) else []
    tags = [names[i] if i < len(names) else str(i or "O") for i in logits[0].argmax(-1)]
    return set(entities(tags))
