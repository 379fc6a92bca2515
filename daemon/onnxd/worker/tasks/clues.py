"""What is known of a model, from which its task is told."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from onnxd.messages import Port
from onnxd.worker.graph.facts import GraphFacts
from onnxd.worker.samples.batches import Samples
from onnxd.worker.samples.context import model_config
from onnxd.worker.samples.labels import class_names
from onnxd.worker.values import Array, Values, leaves

VECTORS = re.compile(r"(?i)embed|hidden|pool")
_CHANCES = re.compile(r"(?i)logit|prob|class|pred_?label|softmax")
_PICKS_TOKENS = re.compile(r"LMHead|CausalLM|MaskedLM|ConditionalGeneration|CTC|MultipleChoice")


@dataclass
class Clues:
    # Whether its format or its class says that it is one.
    classifier: bool = False
    graph: GraphFacts | None = None
    # The `task` option, and the task that the ONNX metadata names.
    wanted: str = "auto"
    stated: str = ""
    label_names: Sequence[str] = ()
    config: dict[str, Any] = field(default_factory=model_config)
    # Of its samples: their labels, and whether they are queries with their passages.
    labels: Array | None = None
    grouped: bool = False
    has_samples: bool = False
    # The source's outputs on a few inputs.
    examples: list[Values] = field(default_factory=list)

    def learn_from(self, samples: Samples) -> None:
        self.labels, self.grouped, self.has_samples = samples.labels, samples.is_grouped, True

    @property
    def outputs(self) -> list[Port]:
        return self.graph.outputs if self.graph else []

    @property
    def head(self) -> str:
        """Its Hugging Face class."""
        return str(next(iter(self.config.get("architectures") or ()), ""))

    @property
    def label_kind(self) -> str:
        """As numpy's: "i" for classes, "b" for tags and "f" for targets."""
        return "" if self.labels is None else self.labels.dtype.kind

    def shape(self, port: Port) -> tuple[Any, ...]:
        """As it was seen, else as it is declared."""
        seen = getattr(self.examples[0].get(port.name), "shape", None) if self.examples else None
        return tuple(seen or port.shape or ())

    def first(self, *ranks: int) -> Port | None:
        """The first output, if it holds floats along that many axes."""
        port = next(iter(self.outputs), None)
        fits = port and port.type.startswith("float") and len(self.shape(port)) in ranks
        return port if fits else None

    def is_lone(self, port: Port) -> bool:
        return self.shape(port)[1:] in ((), (1,))

    def last_operator(self, port: Port) -> str:
        producers, name = self.graph.producers if self.graph else {}, port.name
        while (node := producers.get(name)) and node.op_type in ("Identity", "Cast", "Squeeze"):
            name = node.input[0]
        return node.op_type if node else ""

    def gives_chances(self, port: Port) -> bool:
        """Whether it is past its softmax or sigmoid."""
        seen = [own for example in self.examples for own in leaves(example[port.name])]
        within = seen and all(
            own.dtype.kind == "f" and (abs(own - 0.5) < 0.50001).all() for own in seen
        )
        is_logits = "logit" in port.name.lower()
        return self.last_operator(port) in ("Softmax", "Sigmoid") or bool(within and not is_logits)

    def names(self) -> list[str]:
        return class_names(self.label_names)

    def readings(self, port: Port) -> list[str]:
        """Every way in which a user might read an output that no task explains."""
        if "Softmax" in self.last_operator(port):
            return ["classes"]
        if VECTORS.search(port.name):
            looks_back = re.search(
                "bert|mpnet|electra|vit|dino", str(self.config.get("model_type"))
            )
            return ["vectors", "embeddings", "first", *["last"] * (not looks_back)]
        lone, first = ["ordered"] * self.is_lone(port), port is self.outputs[0]
        lone += ["tags"] * (self.last_operator(port) == "Sigmoid")
        if first and (_PICKS_TOKENS.search(self.head) or self.classifier or self.label_kind == "i"):
            return ["classes", *lone]
        if _CHANCES.search(port.name):
            return ["classes", "tags", "rows", *lone]
        return ["numbers", "ordered", "classes", "tags", "rows", "vectors"]
