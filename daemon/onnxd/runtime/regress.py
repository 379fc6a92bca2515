"""Numbers for each item."""

from typing import Any

from .methods import TaskModel, only_output
from .settings import ScoreSettings


class Regressor(TaskModel):
    def predict(self, items: Any) -> Any:
        """For each item, its value, or a list where the model gives several."""

        def decode(outputs: dict[str, Any], _: Any) -> Any:
            values = only_output(outputs)
            return values.item() if values.size == 1 else values.tolist()

        return self._answer_each(items, decode)


MODEL, SETTINGS = Regressor, ScoreSettings
