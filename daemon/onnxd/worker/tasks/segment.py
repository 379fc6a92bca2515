"""A class for each pixel."""

import re

from onnxd.messages import Port
from onnxd.runtime.settings import SegmentSettings
from onnxd.worker.tasks.answers import class_axis
from onnxd.worker.tasks.base import BaseTask, Clues


class Task(BaseTask):
    needs = "a first output with a score for each pixel and class"

    def outputs(self, clues: Clues) -> list[Port]:
        return [port] if (port := clues.first(4)) else []

    def recognize(self, clues: Clues) -> str | None:
        if clues.head.endswith("SemanticSegmentation"):
            return f"it is a {clues.head}"
        name = clues.outputs[0].name
        return f'its output is a map named "{name}"' if re.search("(?i)seg|mask", name) else None

    def readings(self, clues: Clues, port: Port) -> list[str]:
        if port is not clues.outputs[0]:
            return super().readings(clues, port)
        # Masks may overlap, each with a threshold of its own.
        is_exclusive = clues.head or "Softmax" in clues.last_operator(port)
        return ["masks", *["tags"] * (not is_exclusive)]

    def settings(self, clues: Clues) -> SegmentSettings:
        shape, count = clues.shape(clues.outputs[0])[1:], len(clues.names())
        axis = {shape[-1]: -1, shape[0]: 0}.get(count, class_axis(shape))
        return SegmentSettings(**vars(self.score_settings(clues)), class_axis=axis)
