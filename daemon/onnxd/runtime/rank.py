"""Passages in the order of how well they answer a query."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .methods import TaskModel, only_output, sigmoid
from .settings import RankSettings
from .text import choose_prompt


def relevance(scores: Any) -> Any:
    """A single score is the relevance. Of two scores, it is the second less the first."""
    if scores.shape[-1] == 1:
        return scores[..., 0]
    return scores[..., -1] - scores[..., 0]


class Ranker(TaskModel):
    settings: RankSettings

    def rank(
        self,
        query: str | list[str] | None,
        passages: Any,
        prompt_name: str | None = None,
        prompt: str | None = None,
    ) -> list[dict[str, Any]]:
        """{"index", "score"} for each passage, best first.

        `query` may also be a list, with a query for each passage. A model of rows ignores it.
        """

        def decode(outputs: dict[str, Any], _: Any) -> float:
            return float(relevance(np.ravel(only_output(outputs))))

        items = passages
        if self.settings.text:
            prompt = choose_prompt(self.settings.text, prompt_name, prompt)
            passages = [passages] if isinstance(passages, str | bytes) else passages
            if isinstance(query, list):
                items = list(zip(query, passages, strict=True))
            else:
                items = [(query, passage) for passage in passages]
        relevances = np.array(self._answer_each(items, decode, prompt))
        scores = sigmoid(relevances) if self.settings.sigmoid else relevances
        order = np.argsort(-relevances, kind="stable")
        return [{"index": int(index), "score": float(scores[index])} for index in order]

    def _answer_command_line(self, words: Sequence[str]) -> Any:
        return self.rank(words[0], words[1:])


MODEL, SETTINGS = Ranker, RankSettings
