"""One class for each item."""

from typing import Any

import numpy as np

from .methods import LabelledModel, only_output, sigmoid, softmax
from .settings import ScoreSettings
from .sound import with_sampling_rate


class Classifier(LabelledModel):
    def predict(
        self, items: Any, top_k: int | None = 5, *, sampling_rate: int | None = None
    ) -> Any:
        """For each item, its likeliest classes as {"label", "score"}, best first.

        `sampling_rate` is that of arrays of sound, if it is not the model's.
        """

        def decode(outputs: dict[str, Any], _: Any) -> list[dict[str, Any]]:
            scores = np.ravel(only_output(outputs))
            if not self.settings.probabilities:
                scores = softmax(scores) if len(scores) > 1 else sigmoid(scores)
            if len(scores) == 1 and len(self.settings.labels) != 1:  # The second of two classes.
                scores = np.r_[1 - scores, scores]
            best = np.argsort(-scores, kind="stable")[:top_k]
            return [{"label": self.label(index), "score": float(scores[index])} for index in best]

        return self._answer_each(with_sampling_rate(items, sampling_rate), decode)


MODEL, SETTINGS = Classifier, ScoreSettings
