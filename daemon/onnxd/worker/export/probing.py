"""Choose the inputs on which an export is verified: made-up ones, and the first real samples."""

import itertools

import numpy as np

from onnxd.messages import Export, StageError
from onnxd.worker import tasks
from onnxd.worker.errors import explained
from onnxd.worker.export import outputs
from onnxd.worker.graph.facts import GraphFacts
from onnxd.worker.inputs.dimensions import Dimensions
from onnxd.worker.inputs.fill import Filler
from onnxd.worker.inputs.search import InputSearch, feed_shapes
from onnxd.worker.reference.probes import Probe
from onnxd.worker.reference.source import Source
from onnxd.worker.samples import split
from onnxd.worker.samples.batches import Batch, read_batches
from onnxd.worker.samples.context import Context, npz_hint
from onnxd.worker.tasks.base import Clues
from onnxd.worker.values import is_float, leaves, shape_label

REAL_PROBES = 3


class Probing:
    def __init__(self, request: Export, source: Source, facts: GraphFacts) -> None:
        self.request, self.source, self.facts = request, source, facts
        self.dimensions = Dimensions(facts, request.shapes, source.hints.sizes)
        self.notes = list(source.notes)
        self.tuning = self.judging = 0
        self.clues = Clues(request.accuracy.measure, source.hints.classifier, facts)
        self.fixed_rows: int | None = None

    def probes(self) -> list[Probe]:
        hints, dimensions = self.source.hints, self.dimensions
        samples = self._samples()
        first = samples[0].feeds if samples else {}
        filler = Filler(self.facts, first or hints.examples)
        search = InputSearch(dimensions, filler, self.source.try_inputs)
        made = search.probes(dimensions.sizes_of(feed_shapes(first)), hints.edges)
        if not made:
            name, hint = self.source.name, npz_hint(self.facts.inputs)
            if search.gave_nan and not samples:
                message = f"{name} gives NaN on every made-up input, and NaN never passes."
                raise StageError("nan", message, f"Check its weights for NaN. {hint}")
            if self.request.shapes and not search.gave_nan:
                message = f"{name} does not run at the shape in [shapes]: {search.problem}."
                raise StageError("options", message, "Correct [shapes] in the options file.")
            if not samples:
                raise StageError(
                    "no-inputs", f"No made-up inputs suit {name}: {search.problem}.", hint
                )
        sizes = [dimensions.sizes_of(feed_shapes(probe.feeds)) for probe in made]
        for limit in ("min", "max") if made else ():
            if not any(dimensions.pinned[limit].items() <= own.items() for own in sizes):
                self.notes.append(f"The source does not run at the {limit} shape in [shapes].")
        rows = {own[symbol] for own in sizes for symbol in dimensions.batches if symbol in own}
        if len(rows) == 1:
            self.fixed_rows = min(rows)
            self.notes.append(
                f"Only batch {min(rows)} runs, although the batch axis is declared dynamic."
            )
            samples = self._samples() if samples else samples
        probes = made + [self.real_probe(batch) for batch in samples]
        # Time real data where it has the right shape: some models' work depends on their input.
        opt = next((p for p in probes if p.real and p.shape == probes[0].shape), probes[0])
        return [opt, *(probe for probe in probes if probe is not opt)]

    def _samples(self) -> list[Batch]:
        """Split and write the samples, and return the first few batches."""
        request, hints = self.request, self.source.hints
        if not request.drop.samples or not self.facts.inputs:
            return []
        classes = outputs.class_count(self.facts)
        context = Context(
            request.drop.samples,
            self.facts.inputs,
            classes,
            hints.image_defaults,
            hints.label_names,
        )
        task = tasks.load(tasks.recognize(self.clues).name)
        samples = task.read_samples(context, request.preprocess)
        leading = (self.facts.inputs[0].shape or ("?",))[0]
        fixed = self.fixed_rows or (
            leading if isinstance(leading, int) and not samples.one_at_a_time else None
        )
        self.tuning, self.judging = split.write_splits(
            samples, context, fixed, request.accuracy.min_samples
        )
        self.clues.classifier |= samples.labels is not None
        self.notes += [note for note in context.notes if note not in self.notes]
        return list(itertools.islice(read_batches("judge"), REAL_PROBES))

    def real_probe(self, batch: Batch) -> Probe:
        name, shape = self.request.drop.samples, shape_label(batch.feeds)
        with explained(
            "samples",
            f"The model does not run on {name} at shape {shape}",
            npz_hint(self.facts.inputs),
        ):
            expected = self.source.run(batch.feeds)
        if any(is_float(a) and np.isnan(a).any() for a in leaves(list(expected.values()))):
            message = f"The source itself gives NaN on {name}, and NaN never passes."
            raise StageError("nan", message, "Check the weights and the samples for NaN.")
        return Probe(batch.feeds, expected, real=True)
