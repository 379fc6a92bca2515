"""A vector for each item."""

from typing import Any

import numpy as np

from onnxd.runtime.methods import TaskModel
from onnxd.runtime.session import MODELS, UnavailableError


class Embedder(TaskModel):
    def embed(self, texts: Any, prompt_name: str | None = None, prompt: str | None = None) -> Any:
        """An array with a row for each text, as sentence-transformers' `encode` gives."""
        if self.serving.get("input") == "text":
            prompts, name = self.serving["prompts"], prompt_name or self.serving["default_prompt"]
            if prompt is None and name and name not in prompts:
                raise ValueError(f'There is no prompt "{name}"; the model has {list(prompts)}.')
            prefix = prompts.get(name, "") if prompt is None else prompt
            if prefix and not self.serving["pools_prompt"]:
                raise UnavailableError("This model pools without its prompt; its graph cannot.")

            def written(text: str) -> str:
                text = (prefix + text).strip()
                return text.lower() if self.serving["lower_case"] else text

            texts = written(texts) if isinstance(texts, str) else list(map(written, texts))
        return np.asarray(self.answer_each(texts, lambda outputs, _: next(iter(outputs.values()))))


MODELS["embed"] = Embedder
