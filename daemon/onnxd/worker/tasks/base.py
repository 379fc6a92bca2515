"""What every task does, unless it says otherwise."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import onnx

from onnxd.messages import Measurement, Port
from onnxd.runtime.session import Model
from onnxd.runtime.settings import ItemSettings, ScoreSettings
from onnxd.worker.reference.probes import Run
from onnxd.worker.reference.tolerance import Rules
from onnxd.worker.samples.batches import Batch, Samples
from onnxd.worker.tasks import differences
from onnxd.worker.tasks.answers import Answer, read_output
from onnxd.worker.tasks.clues import VECTORS
from onnxd.worker.tasks.clues import Clues as Clues
from onnxd.worker.values import Values

# From a model's inputs and outputs to the outputs that its graph has gained.
Derive = Callable[[Values, Values], Values]


class BaseTask(ABC):
    # What a model needs to have this task, in words; and how the outputs that it reads are read.
    needs = ""
    reads: tuple[str, ...] = ()

    def outputs(self, clues: Clues) -> list[Port]:
        """The outputs that the task reads. Empty if the model cannot have this task."""
        return clues.outputs

    @abstractmethod
    def recognize(self, clues: Clues) -> str | None:
        """The grounds on which a model with such outputs has this task, if it has."""

    def extend(self, clues: Clues, graph: onnx.ModelProto, notes: list[str]) -> Derive | None:
        """Add outputs to the exported graph, and return how to get them from the source's."""
        return None

    def arrange(self, samples: Samples) -> Samples:
        """The samples as this task judges them. Only some tasks use their `groups`."""
        return replace(samples, groups=None)

    def drive(self, model: Model) -> Run:
        """The call that is verified, judged and timed. `model.graph(role)` opens other graphs."""
        return model.run

    def at_once(self, feeds: Values) -> Values:
        """Feeds that give an exact model's same answers in less time."""
        return feeds

    def graph_feeds(
        self, graph: Model, feeds: Values, open_graph: Callable[[str], Model]
    ) -> Values:
        """The feeds of one run of `graph` that does the work of a call of `drive` on `feeds`."""
        return feeds

    def for_sensitivity(self, batches: Iterable[Batch]) -> list[Batch]:
        """The batches on which to measure each layer's error, with the most useful first."""
        return list(batches)

    def profiled(self, feeds: Values) -> list[Values]:
        return [feeds] * 5

    def timings(self, run: Any, baseline: Any, feeds: Values) -> tuple[Measurement, ...]:
        """What two results of `drive` have learnt, while they were timed on `feeds`."""
        return ()

    def readings(self, clues: Clues, port: Port) -> list[str]:
        if not self.needs:
            return clues.readings(port)
        if port in self.outputs(clues):
            return list(self.reads)
        return [] if VECTORS.search(port.name) else clues.readings(port)

    def settings(self, clues: Clues) -> ItemSettings:
        """What decoding its outputs needs, for `answers` and for its method in run.py."""
        return self.score_settings(clues)

    def score_settings(self, clues: Clues) -> ScoreSettings:
        ports = self.outputs(clues)
        return ScoreSettings(
            outputs=tuple(port.name for port in ports),
            labels=tuple(clues.names()),
            probabilities=bool(self.needs) and clues.gives_chances(ports[0]),
        )

    def finds_something(self, clues: Clues, outputs: Values) -> bool:
        """False for outputs from which nothing can be learnt or verified."""
        return True

    def obstacle(self, clues: Clues) -> str | None:
        """Why its method cannot be offered for this model, as the end of a sentence."""
        return None

    def takes_pairs(self, settings: ItemSettings) -> bool:
        """Whether an item of text is a query or question with a passage."""
        return False

    def arguments(self, items: Any, settings: ItemSettings) -> list[Any]:
        """A call of its method on these texts, images or rows."""
        return [items]

    def ask(self, model: Any, items: list[Any], **options: Any) -> list[Any]:
        """Its method's answer to each item, in the form in which a `Library` answers."""
        return list(getattr(model, model.settings.method)(items, **options))

    def difference(self, wanted: Any, got: Any, tolerance: float) -> str | None:
        """How the method's answer to an item differs from the library's, if it does."""
        return differences.in_numbers("the numbers", wanted, got, tolerance)

    def answers(
        self, rules: Rules, batch: Batch, source: Values, candidate: Values
    ) -> Iterator[Answer]:
        """What a user would read from each sample's outputs, for the metrics to compare."""
        decisive_first = sorted(source, key=lambda name: name not in rules.decisive)
        for name in (name for name in decisive_first if name not in rules.random):
            answers = list(read_output(name, rules, batch, source[name], candidate[name]))
            if any(answer.label is not None for answer in answers):
                batch = replace(batch, labels=None)  # They are for the first output that they fit.
            yield from answers
