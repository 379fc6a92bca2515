"""One vector for each sample."""

import re

from onnxd.worker.tasks.base import BaseTask, Clues


class Task(BaseTask):
    def recognize(self, clues: Clues) -> str | None:
        embeds = (
            re.search("(?i)embed|hidden|pool", port.name)
            and port.type.startswith("float")
            and clues.kinds(port) == ["vectors"]
            for port in clues.outputs
        )
        return "its outputs are named as embeddings" if clues.outputs and all(embeds) else None
