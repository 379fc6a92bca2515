"""Numbers for each item."""

from typing import Any

from onnxd.runtime.methods import TaskModel
from onnxd.runtime.session import MODELS


class Regressor(TaskModel):
    def predict(self, items: Any) -> Any:
        """For each item, its value, or a list where the model gives several."""

        def decode(outputs: dict[str, Any], _: Any) -> Any:
            (values,) = outputs.values()
            return values.item() if values.size == 1 else values.tolist()

        return self.answer_each(items, decode)


MODELS["regress"] = Regressor
