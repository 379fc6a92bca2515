"""Numbers for each item."""

from typing import Any

from .methods import TaskModel
from .settings import ScoreSettings


class Regressor(TaskModel):
    def predict(self, items: Any) -> Any:
        """For each item, its value, or a list where the model gives several."""

        def decode(values: Any) -> Any:
            return (values.ravel() if values.size == len(values) else values).tolist()

        return self._answer_by_batch(items, decode)


MODEL, SETTINGS = Regressor, ScoreSettings
