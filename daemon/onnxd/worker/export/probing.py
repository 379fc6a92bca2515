"""Choose the inputs on which an export is verified: made-up ones, and the first real samples."""

import contextlib
import functools
import itertools
import math
import time
from collections.abc import Hashable, Iterator
from dataclasses import replace

import numpy as np

from onnxd.messages import Export, SampleHints, StageError, sample_name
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
from onnxd.worker.samples.batches import Batch, Samples, read_batches
from onnxd.worker.samples.context import Context, npz_hint
from onnxd.worker.tasks.base import Clues, Derive
from onnxd.worker.values import Values, is_float, leaves, shape_label

_USUAL_LARGEST, _MAX_BATCH_NUMBERS = 64, 1 << 26


def first_clues(request: Export, source: Source, facts: GraphFacts | None = None) -> Clues:
    hints, measure = source.hints, request.accuracy.measure
    return Clues(measure, hints.classifier, facts, request.task, hints.task, hints.label_names)


class Probing:
    def __init__(
        self, request: Export, source: Source, facts: GraphFacts, derive: Derive | None
    ) -> None:
        self.request, self.source, self.facts = request, source, facts
        self.dimensions = Dimensions(facts, request.shapes, source.hints.sizes)
        self.notes = [*source.notes, *source.export_notes]
        self.splits = split.Splits()
        self.clues, self._derive = first_clues(request, source, facts), derive
        self.batching = split.Batching()
        self.fixed_rows: int | None = None

    def run(self, feeds: Values, made_up: bool = False) -> Values:
        """The source's outputs, with those that the graph has gained."""
        outputs = self.source.try_inputs(feeds) if made_up else self.source.run(feeds)
        return outputs | self._derive(feeds, outputs) if self._derive else outputs

    def context(self) -> Context:
        hints = self.source.hints
        known = SampleHints(hints.classifier, tuple(hints.label_names), hints.image_defaults)
        return outputs.sample_context(self.request.drop.samples or "it", self.clues, known)

    def probes(self) -> list[Probe]:
        hints, dimensions = self.source.hints, self.dimensions
        samples = self._samples()
        first = samples[0].feeds if samples else {}
        filler = Filler(self.facts, first or hints.examples)
        run = functools.partial(self.run, made_up=True)
        self._search = search = InputSearch(dimensions, filler, run, hints.limits)
        if not hints.examples and not samples:
            search.learn_batch()
        made = search.probes(dimensions.sizes_of(feed_shapes(first)))
        if hints.task == "detect":  # One pixel is resized to a flat image, where every box ties.
            made = [own for own in made if not own.shape.endswith("x1x1")]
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
        is_guess = not samples and not any(map(dimensions.is_named_batch, dimensions.batches))
        if len(rows) == 1 and min(rows) > 1 and is_guess:  # Such as the channels of a lone image.
            dimensions.set_batches(set())
        elif len(rows) == 1:
            self.fixed_rows = min(rows)
            self.notes.append(
                f"Only batch {min(rows)} runs, although the batch axis is declared dynamic."
            )
            samples = self._samples() if samples else samples
        probes = made + [self.real_probe(batch) for batch in samples]
        # Time real data where it has the right shape: some models' work depends on their input.
        opt = next((p for p in probes if p.real and p.shape == probes[0].shape), probes[0])
        return [opt, *(probe for probe in probes if probe is not opt)]

    def awkward(self) -> Iterator[Probe]:
        """More probes, for a graph that an exporter has made. Candidates are spared them."""
        if not (examples := self.source.hints.examples):
            return
        if self._search.opt.sizes or not self.dimensions.defaults:
            yield from self._search.awkward(self.source.hints.edges)
        feeds = {port.name: examples[port.name] for port in self.facts.inputs}
        expected = self.run(feeds)
        if not any(is_float(own) and np.isnan(own).any() for own in expected.values()):
            yield Probe(feeds, expected, about="on its example")

    def _samples(self) -> list[Batch]:
        """Split and write the samples, and return the first few batches."""
        request, clues = self.request, self.clues
        if not request.drop.samples or not self.facts.inputs:
            return []
        context = replace(self.context(), max_rows=split.max_rows(request.accuracy.min_samples))
        samples = tasks.load(tasks.recognize(clues).name).read_samples(context, request.preprocess)
        clues.labels, clues.has_samples = samples.labels, True
        clues.grouped = samples.is_grouped
        samples = tasks.load(tasks.recognize(clues).name).arrange(samples)
        self.batching, left_out = self._batching(samples), self._unanswered(samples, context)
        rare = split.rare_rows(self._answers(samples, context))
        self.splits = split.write_splits(
            samples, context, self.batching, request.accuracy.min_samples, rare, left_out
        )
        self.notes += [note for note in context.notes if note not in self.notes]
        return list(itertools.islice(read_batches("judge"), split.REAL_PROBES))

    def max_batch(self) -> int | None:
        pinned = self.dimensions.pinned
        ranged = (own for own in self.dimensions.batches if own in pinned["max"])
        # A lone shape is the one to time, and no limit.
        return min(
            (pinned["max"][s] for s in ranged if pinned["max"][s] > pinned["min"][s]), default=None
        )

    def fixed_batch(self) -> int | None:
        leading = (self.facts.inputs[0].shape or ("?",))[0] if self.facts.inputs else None
        return self.fixed_rows or (leading if isinstance(leading, int) else None)

    def _batching(self, samples: Samples) -> split.Batching:
        if samples.one_at_a_time:
            return split.Batching(self.fixed_rows, 1)
        ports = (port.shape or () for port in (*self.facts.inputs, *self.facts.outputs))
        sizes = [math.prod(d if isinstance(d, int) else 256 for d in own[1:]) for own in ports]
        opt = (self.dimensions.pinned["opt"].get(own, 0) for own in self.dimensions.batches)
        usual = max([min(_USUAL_LARGEST, _MAX_BATCH_NUMBERS // max(*sizes, 1)), 4, *opt])
        # Behind a layer norm, int8 rows may share a scale, which then depends on the whole batch.
        norms = ("LayerNormalization", "RMSNormalization", "Sqrt")
        wide = any(node.op_type.endswith(norms) for node in self.facts.producers.values())
        largest = self.max_batch() or usual
        return split.Batching(self.fixed_batch(), largest, wide and largest > 4)

    def _run_rows(self, samples: Samples, rows: list[int], context: Context) -> Values:
        return self.source.run(split.fit(samples.feeds(rows), context))

    def _unanswered(self, samples: Samples, context: Context) -> set[int]:
        """Rows with a missing value, if the source answers those with NaN."""
        if not samples.with_nan or len(samples.with_nan) == len(samples.identities):
            return set()
        with contextlib.suppress(Exception):  # The probes will meet that error, and explain it.
            rows = [samples.with_nan[0]] * (self.batching.fixed or 1)
            found = leaves(self._run_rows(samples, rows, context))
            if not any(is_float(own) and np.isnan(own).any() for own in found):
                return set()
        context.notes.append(f"{len(samples.with_nan)} samples hold NaN, and were left out.")
        return set(samples.with_nan)

    def _answers(self, samples: Samples, context: Context) -> list[Hashable]:
        """Each sample's label, or where some must be left out, the source's own answer."""
        labels, count = samples.labels, len(samples.identities)
        if samples.groups:
            return []
        if labels is not None and labels.dtype.kind in "ib":
            rarest = (
                labels if labels.ndim == 1 else np.where(labels, labels.sum(0), count).argmin(1)
            )
            return list(rarest.tolist())
        answers: list[Hashable] = []
        size, end = (
            self.batching.fixed or self.batching.largest,
            time.monotonic() + self.request.seconds,
        )
        with contextlib.suppress(Exception):
            while (
                context.classes
                and split.MAX_SAMPLES < count > len(answers)
                and time.monotonic() < end
            ):
                rows = np.minimum(np.arange(size) + len(answers), count - 1).tolist()
                found = self._run_rows(samples, rows, context).values()
                scores = next(own for own in found if is_float(own)).reshape(size, -1)
                lone = np.digitize(scores[:, 0], (0, 0.5))
                answers += (scores.argmax(1) if scores.shape[1] > 1 else lone).tolist()
        return answers[:count]

    def real_probe(self, batch: Batch) -> Probe:
        name, shape = sample_name(self.request.drop.samples or ""), shape_label(batch.feeds)
        with explained(
            "samples",
            f"The model does not run on {name} at shape {shape}",
            npz_hint(self.facts.inputs),
            reads_samples=True,
        ):
            expected = self.run(batch.feeds)
        if any(is_float(a) and np.isnan(a).any() for a in leaves(list(expected.values()))):
            message = f"The source itself gives NaN on {name}, and NaN never passes."
            raise StageError("nan", message, "Check the weights and the samples for NaN.")
        return Probe(batch.feeds, expected, real=True)
