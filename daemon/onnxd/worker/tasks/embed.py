"""One vector for each sample."""

from typing import Any

import onnx

from onnxd.messages import Port
from onnxd.runtime.settings import EmbedSettings
from onnxd.worker.samples.context import has_tokenizer, model_config
from onnxd.worker.tasks import differences, pooling
from onnxd.worker.tasks.base import BaseTask, Clues, Derive
from onnxd.worker.tasks.clues import VECTORS


class Task(BaseTask):
    needs = "an output with a vector for each row or token"

    def outputs(self, clues: Clues) -> list[Port]:
        floats = [port for port in clues.outputs if port.type.startswith("float")]
        pooled = [port for port in floats if len(clues.shape(port)) == 2]
        own = [port for port in pooled if port.name == pooling.OUTPUT]
        return (own or pooled or [port for port in floats if len(clues.shape(port)) == 3])[:1]

    def recognize(self, clues: Clues) -> str | None:
        if pooling.is_described():
            return "it has the modules of sentence-transformers"
        if all(VECTORS.search(port.name) for port in clues.outputs):
            return "its outputs are named as embeddings"
        return None

    def extend(self, clues: Clues, graph: onnx.ModelProto, notes: list[str]) -> Derive | None:
        assert clues.graph
        tokens, masks = clues.first(3), clues.graph.mask_inputs()
        has_it = any(port.name == pooling.OUTPUT for port in clues.outputs)
        if has_it or not tokens or not masks or not (pooling.is_described() or has_tokenizer()):
            return None
        try:
            steps = pooling.Pooling()
        except pooling.UnsupportedError as error:
            notes.append(f"It has no {pooling.OUTPUT}, as {error}.")
            return None
        steps.append_to(graph, tokens, masks[0])
        notes.append(f"The output {pooling.OUTPUT} was added: {steps}.")
        return lambda feeds, own: {pooling.OUTPUT: steps(own[tokens.name], feeds[masks[0]])}

    def readings(self, clues: Clues, port: Port) -> list[str]:
        if port.name == pooling.OUTPUT:
            return ["vectors", "embeddings"]
        if pooling.is_described() and self.outputs(clues)[0].name == pooling.OUTPUT:
            return []
        # Nothing says how it is pooled, so each usual way must hold.
        is_read = port in self.outputs(clues) and not VECTORS.search(port.name)
        return ["vectors", "embeddings", "first", "last"] if is_read else clues.readings(port)

    def settings(self, clues: Clues) -> EmbedSettings:
        (port,), whole = self.outputs(clues), model_config("config_sentence_transformers.json")
        return EmbedSettings(
            outputs=(port.name,),
            prompts=whole.get("prompts") or {},
            default_prompt=whole.get("default_prompt_name"),
            pools_prompt=model_config("1_Pooling/config.json").get("include_prompt", True),
            lower_case=bool(model_config("sentence_bert_config.json").get("do_lower_case")),
        )

    def obstacle(self, clues: Clues) -> str | None:
        (port,) = self.outputs(clues)
        if len(clues.shape(port)) == 3 or (pooling.is_described() and port.name != pooling.OUTPUT):
            return "its graph does not pool"
        return None

    def difference(self, wanted: Any, got: Any, tolerance: float) -> str | None:
        return differences.in_numbers("the vectors", wanted, got, tolerance)
