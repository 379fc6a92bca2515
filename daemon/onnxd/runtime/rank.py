"""Passages in the order of how well they answer a query."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxd.runtime.methods import TaskModel, sigmoid
from onnxd.runtime.session import MODELS


def relevance(scores: Any) -> Any:
    """A lone score as it is. Of two, the second's lead over the first."""
    return scores[..., -1] - scores[..., 0] * (scores.shape[-1] > 1)


class Ranker(TaskModel):
    def rank(self, query: str | None, passages: Any) -> list[dict[str, Any]]:
        """{"index", "score"} for each passage, best first. A model of rows ignores `query`."""
        is_text = self.serving.get("input") == "text"
        items = [(query, passage) for passage in passages] if is_text else passages
        found = self.answer_each(items, lambda own, _: relevance(np.ravel(*own.values())))
        scores = sigmoid(found) if self.serving["sigmoid"] else found
        order = np.argsort(-np.array(found), kind="stable")
        return [{"index": int(index), "score": float(scores[index])} for index in order]

    def command(self, words: Sequence[str]) -> Any:
        return self.rank(words[0], words[1:])


MODELS["rank"] = Ranker
