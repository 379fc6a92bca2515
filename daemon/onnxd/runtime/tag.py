"""Any number of tags for each item."""

from typing import Any

import numpy as np

from .methods import LabelledModel, only_output, sigmoid
from .settings import ScoreSettings
from .sound import with_sampling_rate


class Tagger(LabelledModel):
    def predict(
        self, items: Any, threshold: float = 0.5, *, sampling_rate: int | None = None
    ) -> Any:
        """For each item, the tags past `threshold` as {"label", "score"}, best first.

        `sampling_rate` is that of arrays of sound, if it is not the model's.
        """

        def decode(outputs: dict[str, Any], _: Any) -> list[dict[str, Any]]:
            scores = np.ravel(only_output(outputs))
            if not self.settings.probabilities:
                scores = sigmoid(scores)
            return [
                {"label": self.label(index), "score": float(scores[index])}
                for index in np.argsort(-scores, kind="stable")
                # A score that is NaN is listed, so that it cannot pass for an item without tags.
                if not scores[index] <= threshold
            ]

        return self._answer_each(with_sampling_rate(items, sampling_rate), decode)


MODEL, SETTINGS = Tagger, ScoreSettings
