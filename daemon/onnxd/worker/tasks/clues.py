"""What is known of a model, from which its task is told."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnxd.messages import Port
from onnxd.worker.graph.facts import GraphFacts
from onnxd.worker.samples.batches import Samples
from onnxd.worker.samples.context import model_config
from onnxd.worker.samples.labels import class_names
from onnxd.worker.tasks.scored import RunRows, Scored, score
from onnxd.worker.values import Array, Values, leaves

VECTORS = re.compile(r"(?i)embed|hidden|pool")
REVERSED = "by the labels, its lowest score is the best, as a distance is"
NO_LOGITS = "its scores are neither logits nor probabilities"
_CHANCES = re.compile(r"(?i)logit|prob|class|pred_?label|softmax")
_FEATURES = re.compile(
    r"(?i)(embed(ding)?|hidden|pool(ed|er)|feat(ure)?|latent)s?(_(output|state|vector|map)s?)?_?\d*$"
)
# A regressor of shares has outputs that sum to 1 within this, which logits never keep to.
_SHARES_TOLERANCE = 0.25
_LINEAR = ("Gemm", "MatMul", "Add", "Conv")
_KEEP_VALUES = ("Identity", "Cast", "Squeeze", "Resize")
# Nobody pools these by their last token.
_TWO_WAY_ENCODERS = re.compile("bert|mpnet|electra|vit|dino")
_PICKS_TOKENS = re.compile(r"LMHead|CausalLM|MaskedLM|ConditionalGeneration|CTC|MultipleChoice")


def holds_features(port: Port) -> bool:
    return bool(_FEATURES.search(port.name))


def is_no_answer(port: Port) -> bool:
    """It holds features, or the scores of an auxiliary head, which only training needs."""
    return holds_features(port) or bool(re.search(r"(?i)(?<![a-z])aux", port.name))


@dataclass
class Clues:
    # Whether the model's format or class says that it is a classifier.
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
    scored: Scored = field(default_factory=Scored)
    # Whether its output of labels has named a class that its scores do not explain.
    has_other_labels: bool = False

    def learn_from(self, samples: Samples) -> None:
        self.labels, self.grouped, self.has_samples = samples.labels, samples.is_grouped, True

    def learn_from_answers(self, samples: Samples, run_rows: RunRows, batch_size: int) -> None:
        has_library = self.head or self.classifier or self.classes
        if self.labels is not None and self.label_kind == "i" and not has_library:
            self.scored = score(samples, self.labels, run_rows, batch_size)

    @property
    def outputs(self) -> list[Port]:
        return self.graph.outputs if self.graph else []

    @property
    def classes(self) -> list[Any]:
        """The labels that the graph itself holds."""
        return self.graph.classes if self.graph else []

    @property
    def head(self) -> str:
        """The model's Hugging Face class."""
        return str(next(iter(self.config.get("architectures") or ()), ""))

    @property
    def label_kind(self) -> str:
        """As numpy's: "i" for classes, "b" for tags and "f" for targets."""
        return "" if self.labels is None else self.labels.dtype.kind

    @property
    def has_soft_labels(self) -> bool:
        """Whether a library's classifier has probabilities as its samples' targets."""
        if self.labels is None or self.label_kind != "f":
            return False
        return self.head.endswith("Classification") and bool((abs(self.labels - 0.5) <= 0.5).all())

    def shape(self, port: Port) -> tuple[Any, ...]:
        """The output's shape in the first example, or else its declared shape."""
        seen = getattr(self.examples[0].get(port.name), "shape", None) if self.examples else None
        return tuple(seen or port.shape or ())

    def first(self, *ranks: int) -> Port | None:
        """The first output, if it holds floats along that many axes."""
        return self._if_floats(next(iter(self.outputs), None), ranks)

    def answer(self, *ranks: int) -> Port | None:
        """As `first`, but a model may give its features before the output that labels are for."""
        if not (usual := min(self.outputs, key=is_no_answer, default=None)):
            return None
        name = self.scored.fitting_output(usual.name)
        port = next(port for port in self.outputs if port.name == name)
        return self._if_floats(port, ranks) or self.first(*ranks)

    @property
    def labelled_output(self) -> Port | None:
        """The one that labels are read for, before the source has run."""
        floats = (port for port in self.outputs if "float" in port.type and port.shape)
        others = (port for port in floats if not VECTORS.search(port.name))
        return min(others, key=is_no_answer, default=None)

    def _if_floats(self, port: Port | None, ranks: tuple[int, ...]) -> Port | None:
        fits = port and port.type.startswith("float") and len(self.shape(port)) in ranks
        return port if fits else None

    def is_lone(self, port: Port) -> bool:
        return self.shape(port)[1:] in ((), (1,))

    def last_operator(self, port: Port) -> str:
        producers, name = self.graph.producers if self.graph else {}, port.name
        while (node := producers.get(name)) and node.op_type in _KEEP_VALUES:
            name = node.input[0]
        return node.op_type if node else ""

    def gives_chances(self, port: Port) -> bool:
        """Whether the output is past its softmax or sigmoid."""
        arrays = [array for example in self.examples for array in leaves(example[port.name])]
        arrays += leaves(self.scored.scores.get(port.name, []))
        within = arrays and all(
            array.dtype.kind == "f" and (abs(array - 0.5) < 0.50001).all() for array in arrays
        )
        # A linear head's answer to a made-up input may lie in that range by chance.
        is_untried = not self.has_samples and self.last_operator(port) in _LINEAR
        is_logits = "logit" in port.name.lower() or is_untried
        is_last = self.last_operator(port) in ("Softmax", "Sigmoid")
        return is_last or bool(within and not is_logits) or self.gives_shares(port)

    def gives_shares(self, port: Port) -> bool:
        """Whether a plain head has learnt its labels' zeros and ones, as from squared errors."""
        if self.head or self.classes or _CHANCES.search(port.name) or not self.has_samples:
            return False
        if self.is_lone(port):
            return self.scored.is_cut_at_half(port.name)
        if "Softmax" in self.last_operator(port) or len(self.shape(port)) != 2:
            return False
        sums = [np.sum(example[port.name], -1) for example in self.examples]
        return bool(sums) and all((abs(row - 1) < _SHARES_TOLERANCE).all() for row in sums)

    def gives_logarithms(self, port: Port) -> bool:
        """An exported logsigmoid ends in a negation."""
        is_negative = all((example[port.name] <= 0).all() for example in self.examples)
        return is_negative and self.last_operator(port) in ("Log", "Neg", "LogSoftmax")

    def names(self) -> list[Any]:
        shape = self.shape(self.outputs[0]) if self.outputs else ()
        count = shape[1] if len(shape) == 2 and not self.is_lone(self.outputs[0]) else None
        return self.classes or class_names(self.label_names, count)

    def readings(self, port: Port) -> list[str]:
        """Every way in which a user might read an output that no task explains."""
        if "Softmax" in self.last_operator(port):
            return ["classes", "peaks"]
        if VECTORS.search(port.name):
            readings = ["vectors", "embeddings", "first"]
            if not _TWO_WAY_ENCODERS.search(str(self.config.get("model_type"))):
                readings.append("last")
            return readings
        thresholded = []
        if self.is_lone(port):
            thresholded.append("ordered")
        if self.last_operator(port) == "Sigmoid":
            thresholded.append("tags")
        picks_class = _PICKS_TOKENS.search(self.head) or self.classifier or self.label_kind == "i"
        if port is self.outputs[0] and picks_class:
            return ["classes", *thresholded]
        if _CHANCES.search(port.name):
            return ["classes", "tags", "rows", "peaks", *thresholded]
        return ["numbers", "ordered", "classes", "tags", "rows", "peaks", "vectors"]
