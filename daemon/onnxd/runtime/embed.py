"""A vector for each item."""

from typing import Any

import numpy as np

from .methods import TaskModel, only_output
from .settings import ItemSettings
from .text import choose_prompt


class Embedder(TaskModel):
    def embed(self, texts: Any, prompt_name: str | None = None, prompt: str | None = None) -> Any:
        """An array with a row for each text, as sentence-transformers' `encode` gives."""
        if self.settings.text:
            prompt = choose_prompt(self.settings.text, prompt_name, prompt)
        return np.asarray(self._answer_each(texts, lambda outputs, _: only_output(outputs), prompt))

    def count_tokens(
        self, texts: Any, prompt_name: str | None = None, prompt: str | None = None
    ) -> list[int]:
        """For each of the texts, how many tokens `embed` reads."""
        if not self.settings.text:
            raise ValueError("This model embeds no texts.")
        counts: dict[int, int] = {}
        for batch in self._batches(texts, choose_prompt(self.settings.text, prompt_name, prompt)):
            counts.update(zip(batch.positions, map(len, batch.details), strict=True))
        return [counts[position] for position in sorted(counts)]


MODEL, SETTINGS = Embedder, ItemSettings
