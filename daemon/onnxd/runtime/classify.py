"""One class for each item."""

import functools
from typing import Any

import numpy as np

from .methods import LabelledModel, sigmoid, softmax
from .settings import ScoreSettings
from .sound import with_sampling_rate


class Classifier(LabelledModel):
    """Its first output holds the scores. A second one holds the label that the model picks."""

    @functools.cached_property
    def _label_indices(self) -> dict[Any, int]:
        return {label: index for index, label in enumerate(self.settings.labels)}

    def predict(
        self, items: Any, top_k: int | None = 5, *, sampling_rate: int | None = None
    ) -> Any:
        """For each item, its likeliest classes as {"label", "score"}, best first.

        A model that picks its class by a rule of its own, such as a threshold, has that one first.
        `sampling_rate` is that of arrays of sound, if it is not the model's.
        """

        def decode(output: Any, picked: Any = None) -> list[list[dict[str, Any]]]:
            scores = output.reshape(len(output), -1)
            is_lone = scores.shape[1] == 1
            if not self.settings.probabilities:
                scores = sigmoid(scores) if is_lone else softmax(scores)
            if is_lone and len(self.settings.labels) != 1:  # The second of two classes.
                scores = np.hstack([1 - scores, scores])
            order = -scores
            if picked is not None:
                indices = [*map(self._label_indices.__getitem__, picked.ravel().tolist())]
                order[np.arange(len(order)), indices] = -np.inf
            best = order.argsort(1, kind="stable")[:, :top_k].tolist()
            label = self.label
            return [
                [{"label": label(index), "score": row[index]} for index in indices]
                for row, indices in zip(scores.tolist(), best, strict=True)
            ]

        return self._answer_by_batch(with_sampling_rate(items, sampling_rate), decode)


MODEL, SETTINGS = Classifier, ScoreSettings
