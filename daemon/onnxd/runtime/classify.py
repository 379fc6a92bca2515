"""One class for each item."""

from typing import Any

import numpy as np

from onnxd.runtime.methods import TaskModel, sigmoid, softmax
from onnxd.runtime.session import MODELS


class Classifier(TaskModel):
    def predict(self, items: Any, top_k: int | None = 5) -> Any:
        """For each item, its likeliest classes as {"label", "score"}, best first."""

        def decode(outputs: dict[str, Any], _: Any) -> list[dict[str, Any]]:
            (scores,) = map(np.ravel, outputs.values())
            if not self.serving["probabilities"]:
                scores = softmax(scores) if len(scores) > 1 else sigmoid(scores)
            if len(scores) == 1 != len(self.serving["labels"]):
                scores = np.r_[1 - scores, scores]
            best = np.argsort(-scores, kind="stable")[:top_k]
            return [{"label": self.label(i), "score": float(scores[i])} for i in best]

        return self.answer_each(items, decode)


MODELS["classify"] = Classifier
