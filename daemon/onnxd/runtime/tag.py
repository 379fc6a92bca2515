"""Any number of tags for each item."""

from typing import Any

import numpy as np

from onnxd.runtime.methods import TaskModel, sigmoid
from onnxd.runtime.session import MODELS


class Tagger(TaskModel):
    def predict(self, items: Any, threshold: float = 0.5) -> Any:
        """For each item, the tags past `threshold` as {"label", "score"}, best first."""

        def decode(outputs: dict[str, Any], _: Any) -> list[dict[str, Any]]:
            (scores,) = map(np.ravel, outputs.values())
            scores = scores if self.serving["probabilities"] else sigmoid(scores)
            # A score that is NaN is listed, so that it cannot pass for an item without tags.
            best = (i for i in np.argsort(-scores, kind="stable") if not scores[i] <= threshold)
            return [{"label": self.label(i), "score": float(scores[i])} for i in best]

        return self.answer_each(items, decode)


MODELS["tag"] = Tagger
