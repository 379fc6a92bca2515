"""What every task does, unless it says otherwise."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace

from onnxd.messages import Port, Preprocess
from onnxd.runtime.session import Model
from onnxd.worker.graph.facts import GraphFacts
from onnxd.worker.reference.probes import Run
from onnxd.worker.reference.source import Source, Strategy
from onnxd.worker.reference.tolerance import Rules
from onnxd.worker.samples import split
from onnxd.worker.samples.batches import Batch, Samples
from onnxd.worker.samples.context import Context
from onnxd.worker.tasks.answers import Answer, read_output
from onnxd.worker.values import Values

CLASSES = re.compile(r"(?i)logit|prob|score|class|pred_?label|softmax")
VECTORS = re.compile(r"(?i)embed|hidden|pool|feature|box")


@dataclass
class Clues:
    """What is known of a model so far. Before its export there is no `graph`."""

    measure: str = "auto"
    # Whether its format says so, or its samples have labels that fit.
    classifier: bool = False
    graph: GraphFacts | None = None

    @property
    def outputs(self) -> list[Port]:
        return self.graph.outputs if self.graph else []

    def kinds(self, port: Port) -> list[str]:
        """An output holds classes or vectors, and may be either where the graph does not tell."""
        assert self.graph
        producer = self.graph.producers.get(port.name)
        if self.measure != "auto":
            return ["classes" if self.measure == "agreement" else "vectors"]
        if CLASSES.search(port.name) or (producer and "Softmax" in producer.op_type):
            return ["classes"]
        if VECTORS.search(port.name):
            return ["vectors"]
        if self.classifier and port is self.outputs[0]:
            return ["classes"]
        return ["classes", "vectors"] if len(port.shape or "??") == 2 else ["vectors"]


class BaseTask(ABC):
    @abstractmethod
    def recognize(self, clues: Clues) -> str | None:
        """The grounds on which the model has this task, if it has."""

    def exporters(self, source: Source) -> Iterator[Strategy]:
        """Each writes the main graph to a path, and any others beside it."""
        return source.strategies()

    def read_samples(self, context: Context, preprocess: Preprocess) -> Samples:
        return split.read_samples(context, preprocess)

    def drive(self, model: Model) -> Run:
        """The call that is verified, judged and timed. `model.graph(role)` opens other graphs."""
        return model.run

    def answers(
        self, rules: Rules, batch: Batch, source: Values, candidate: Values
    ) -> Iterator[Answer]:
        """What a user would read from each sample's outputs, for the metrics to compare."""
        for name in (name for name in source if name not in rules.random):
            answers = list(read_output(name, rules, batch, source[name], candidate[name]))
            if any(answer.label is not None for answer in answers):
                batch = replace(batch, labels=None)  # They are for the first output that they fit.
            yield from answers
