"""A vector for each item."""

from typing import Any

import numpy as np

from .engine import UnavailableError
from .methods import TaskModel, only_output
from .settings import EmbedSettings


class Embedder(TaskModel):
    settings: EmbedSettings

    def embed(self, texts: Any, prompt_name: str | None = None, prompt: str | None = None) -> Any:
        """An array with a row for each text, as sentence-transformers' `encode` gives."""
        if self.settings.input == "text":
            if prompt is None:
                prompt = self._named_prompt(prompt_name or self.settings.default_prompt)
            if prompt and not self.settings.pools_prompt:
                raise UnavailableError("This model pools without its prompt; its graph cannot.")
            if isinstance(texts, str):
                texts = self._with_prompt(prompt, texts)
            else:
                texts = [self._with_prompt(prompt, text) for text in texts]
        return np.asarray(self._answer_each(texts, lambda outputs, _: only_output(outputs)))

    def _named_prompt(self, name: str | None) -> str:
        if not name:
            return ""
        prompts = self.settings.prompts
        if name not in prompts:
            raise ValueError(f'There is no prompt "{name}"; the model has {list(prompts)}.')
        return prompts[name]

    def _with_prompt(self, prompt: str, text: str) -> str:
        text = (prompt + text).strip()
        return text.lower() if self.settings.lower_case else text


MODEL, SETTINGS = Embedder, EmbedSettings
