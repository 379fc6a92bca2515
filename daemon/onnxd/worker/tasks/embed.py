"""One vector for each sample."""

from typing import Any

import onnx

from onnxd.messages import Port
from onnxd.runtime.settings import ItemSettings
from onnxd.worker.samples.context import has_tokenizer
from onnxd.worker.tasks import differences, modules, pooling
from onnxd.worker.tasks.base import BaseTask, Clues, Derive
from onnxd.worker.tasks.clues import VECTORS, holds_features


def _has_modules() -> bool:
    return modules.describes_pooling() or bool(modules.listed_modules())


def _has_its_own_vector(clues: Clues) -> bool:
    """CLIP's text model is trained for the vector of its end token, and not for a mean."""
    has_pooler = any(port.name == "pooler_output" for port in clues.outputs)
    return clues.head == "CLIPTextModel" and has_pooler


class Task(BaseTask):
    needs = "an output with a vector for each row or token"

    def outputs(self, clues: Clues) -> list[Port]:
        floats = [port for port in clues.outputs if port.type.startswith("float")]
        floats.sort(key=lambda port: not holds_features(port))
        for_rows = [port for port in floats if len(clues.shape(port)) == 2]
        for_tokens = [port for port in floats if len(clues.shape(port)) == 3]
        named = [port for port in for_rows if port.name == pooling.EMBEDDING]
        return (named or for_rows or for_tokens)[:1]

    def recognize(self, clues: Clues) -> str | None:
        if _has_modules():
            return "it has the modules of sentence-transformers"
        if all(VECTORS.search(port.name) for port in clues.outputs):
            return "its outputs are named as embeddings"
        return None

    def extend(self, clues: Clues, graph: onnx.ModelProto, notes: list[str]) -> Derive | None:
        if not (_has_modules() or has_tokenizer()):
            return None
        if not _has_modules() and _has_its_own_vector(clues):
            return None
        return pooling.add_output(pooling.EMBEDDING, clues, graph, notes)

    def readings(self, clues: Clues, port: Port) -> list[str]:
        if port.name == pooling.EMBEDDING:
            return ["vectors", "embeddings"]
        if modules.describes_pooling() and self.outputs(clues)[0].name == pooling.EMBEDDING:
            return []
        # Nothing says how it is pooled, so each usual way must hold.
        is_read = port in self.outputs(clues) and not VECTORS.search(port.name)
        return ["vectors", "embeddings", "first", "last"] if is_read else clues.readings(port)

    def settings(self, clues: Clues) -> ItemSettings:
        return ItemSettings(outputs=(self.outputs(clues)[0].name,))

    def obstacle(self, clues: Clues) -> str | None:
        (port,) = self.outputs(clues)
        if port.name == pooling.EMBEDDING:
            return None
        if _has_modules() or len(clues.shape(port)) == 3:
            return pooling.unsupported() or "its graph does not pool"
        return None

    def difference(self, wanted: Any, got: Any, tolerance: float) -> str | None:
        return differences.in_numbers("the vectors", wanted, got, tolerance)
