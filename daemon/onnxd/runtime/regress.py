"""Numbers for each item."""

from typing import Any

from .methods import TaskModel
from .settings import ScoreSettings
from .sound import with_sampling_rate


class Regressor(TaskModel):
    def predict(self, items: Any, *, sampling_rate: int | None = None) -> Any:
        """For each item, its value, or a list where the model gives several.

        `sampling_rate` is that of arrays of sound, if it is not the model's.
        """

        def decode(values: Any) -> Any:
            return (values.ravel() if values.size == len(values) else values).tolist()

        return self._answer_by_batch(with_sampling_rate(items, sampling_rate), decode)


MODEL, SETTINGS = Regressor, ScoreSettings
