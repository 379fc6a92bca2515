"""One class for each item."""

from typing import Any

import numpy as np

from .methods import LabelledModel, only_output, sigmoid, softmax
from .settings import ScoreSettings


class Classifier(LabelledModel):
    def predict(self, items: Any, top_k: int | None = 5) -> Any:
        """For each item, its likeliest classes as {"label", "score"}, best first."""

        def decode(outputs: dict[str, Any], _: Any) -> list[dict[str, Any]]:
            scores = np.ravel(only_output(outputs))
            if not self.settings.probabilities:
                scores = softmax(scores) if len(scores) > 1 else sigmoid(scores)
            if len(scores) == 1 and len(self.settings.labels) != 1:  # The second of two classes.
                scores = np.r_[1 - scores, scores]
            best = np.argsort(-scores, kind="stable")[:top_k]
            return [{"label": self.label(index), "score": float(scores[index])} for index in best]

        return self._answer_each(items, decode)


MODEL, SETTINGS = Classifier, ScoreSettings
