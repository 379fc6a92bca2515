"""Choose the inputs on which a forward pass is verified: made-up ones, and the first samples."""

import contextlib
import functools
import itertools
import math
import time
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from onnxd.messages import PORTABLE, Bundle, Export, Port, SampleHints, StageError, sample_name
from onnxd.worker.errors import explained
from onnxd.worker.export import outputs
from onnxd.worker.export.source import Source
from onnxd.worker.graph.facts import GraphFacts
from onnxd.worker.inputs.dimensions import Dimensions
from onnxd.worker.inputs.fill import Filler
from onnxd.worker.inputs.search import TIES, InputSearch, feed_shapes
from onnxd.worker.reference.probes import Probe
from onnxd.worker.samples import readers, split
from onnxd.worker.samples.batches import Batch, Samples, read_batches, write_batch
from onnxd.worker.samples.context import Context, npz_hint
from onnxd.worker.samples.resizing import resized_batches
from onnxd.worker.tasks.base import BaseTask, Clues, Derive
from onnxd.worker.values import Values, is_float, leaves, shape_label

# The largest batch that is judged, unless [shapes] says otherwise.
_MAX_BATCH_ROWS, _MAX_BATCH_NUMBERS = 64, 1 << 26
_ASSUMED_DYNAMIC_SIZE = 256
_EXAMPLE_ROWS = 3
_SMALL_MODEL_BYTES = 20 << 20
# These leave 800 to judge on, which prove 99% with up to three changed answers.
_MAX_SAMPLES_OF_LARGE_MODEL = 928


def _has_nan(outputs: Values) -> bool:
    return any(is_float(array) and np.isnan(array).any() for array in leaves([*outputs.values()]))


class Probing:
    """Call `gather_clues`, from which the task is decided, and then `probes`."""

    def __init__(
        self, request: Export, source: Source, facts: GraphFacts, notes: list[str]
    ) -> None:
        self.request, self.source, self.facts, self._notes = request, source, facts, notes
        hints = source.hints
        self.dimensions = Dimensions(facts, request.shapes, hints.sizes)
        self.clues = Clues(hints.classifier, facts, request.task, hints.task, hints.label_names)
        self.splits, self.batching = split.Splits(), split.Batching()
        self._derive: Derive | None = None
        self._samples: Samples | None = None
        # The only batch size that runs, of a graph that declares a dynamic one.
        self._only_batch: int | None = None
        self._context = replace(
            self.context(), max_rows=split.max_rows(request.accuracy.min_samples)
        )
        self._context.notes = notes

    def run(self, feeds: Values, made_up: bool = False) -> Values:
        """The source's outputs, with those that the graph has gained."""
        outputs = self.source.try_inputs(feeds) if made_up else self.source.run(feeds)
        return outputs | self._derive(feeds, outputs) if self._derive else outputs

    def context(self) -> Context:
        hints = self.source.hints
        known = SampleHints(hints.classifier, tuple(hints.label_names), hints.image_defaults)
        context = outputs.sample_context(self.request.drop.samples or "it", self.clues, known)
        if self._samples and self._samples.table:
            context.table = self._samples.table
        return context

    @property
    def sample_items(self) -> Sequence[object]:
        return self._samples.items if self._samples else ()

    def gather_clues(self) -> Clues:
        """Read the samples, and see what the source answers."""
        clues = self.clues
        if self.request.drop.samples and self.facts.inputs:
            self._samples = readers.read_samples(self._context, self.request.preprocess)
            clues.learn_from(self._samples)
            clues.label_names = self._context.label_names
        self._made_up = self._make_up(next(self._example_batches(), {}))
        real = [self.real_probe(feeds) for feeds in self._example_batches()]
        clues.examples = [probe.expected for probe in real or self._made_up[:1]]
        if self._samples:
            run_rows = functools.partial(self._run_rows, self._samples)
            clues.learn_from_answers(self._samples, run_rows, self._example_size())
        return clues

    def _example_size(self) -> int:
        if self._samples and self._samples.one_at_a_time:
            return 1
        return self.fixed_batch() or min(_EXAMPLE_ROWS, self.max_batch() or _EXAMPLE_ROWS)

    def add_outputs(self, facts: GraphFacts, derive: Derive) -> None:
        self.facts = self.clues.graph = facts
        self._derive = derive
        for probe in self._made_up:
            probe.expected |= derive(probe.feeds, probe.expected)

    def probes(self, task: BaseTask) -> list[Probe]:
        """Also split and write the samples. The first probe is the one to time."""
        probes = list(self._made_up)
        if self._samples:
            self._split(task.arrange(self._samples))
            batches = [*itertools.islice(read_batches("judge"), split.REAL_PROBES)]
            if self.batching.timed_shape:
                batches += itertools.islice(read_batches("timed"), 1)
            probes += self._with_a_find([self.real_probe(batch.feeds) for batch in batches], task)
        # Time real data where it has the right shape: some models' work depends on their input.
        timed = next((p for p in probes if p.real and p.shape == probes[0].shape), probes[0])
        return [timed, *(probe for probe in probes if probe is not timed)]

    def _with_a_find(self, probes: list[Probe], task: BaseTask) -> list[Probe]:
        """A detector may find nothing in the first samples."""
        end, batches = time.monotonic() + self.request.seconds, map(read_batches, ("judge", "tune"))
        in_time = itertools.takewhile(lambda _: time.monotonic() < end, itertools.chain(*batches))
        every = itertools.chain(probes, (self.real_probe(batch.feeds) for batch in in_time))
        found = next((p for p in every if task.finds_something(self.clues, p.expected)), None)
        return [*probes, found] if found and not any(found is p for p in probes) else probes

    def awkward(self) -> Iterator[Probe]:
        """More probes, for a graph that an exporter has made."""
        for about, feeds in self.source.awkward_feeds():
            yield Probe(feeds, self.run(feeds), about=about)
        if not (examples := self.source.hints.examples):
            return
        if self._search.opt.sizes or not self.dimensions.defaults:
            yield from self._search.awkward(self.source.hints.edges)
        feeds = {port.name: examples[port.name] for port in self.facts.inputs}
        if not _has_nan(expected := self.run(feeds)):
            yield Probe(feeds, expected, about="on its example")

    def _changes_for_candidates(self) -> Iterator[tuple[str, Values]]:
        yield from self.source.feeds_for_candidates()
        made_up, masks = [probe.feeds for probe in self._made_up], self.facts.mask_inputs()
        # Recipes take a mask for plain padding, which right padding alone cannot disprove.
        if feeds := next((f for f in made_up if not all(f[name].all() for name in masks)), None):
            flipped = {name: feeds[name][:, ::-1].copy() for name in masks}
            for mask in flipped.values():
                mask[:, -2:-1] = 0
            yield "with padding on the left and within", feeds | flipped
        # Engines break ties differently, and the picks may go on into other outputs.
        if made_up and any(node.op_type == "TopK" for node in self.facts.producers.values()):
            yield TIES, made_up[0] | Filler(self.facts, {}).with_ties(made_up[0])

    def for_candidates(self) -> Iterator[Probe]:
        """More probes, on which a recipe or another engine may depart from the export."""
        for about, feeds in self._changes_for_candidates():
            try:
                expected = self.run(feeds, made_up=True)
            except Exception:  # The source refuses such an input.
                continue
            yield Probe(feeds, expected, about=about)

    def real_probe(self, feeds: Values) -> Probe:
        name = sample_name(self.request.drop.samples or "")
        problem = f"The model does not run on {name} at shape {shape_label(feeds)}"
        with explained("samples", problem, npz_hint(self.facts.inputs), reads_samples=True):
            expected = self.run(feeds)
        if _has_nan(expected):
            message = f"The source itself gives NaN on {name}, and NaN never passes."
            raise StageError("nan", message, "Check the weights and the samples for NaN.")
        return Probe(feeds, expected, real=True)

    def max_batch(self) -> int | None:
        pinned = self.dimensions.pinned
        symbols = (symbol for symbol in self.dimensions.batches if symbol in pinned["max"])
        # A lone shape is the one to time, and no limit.
        ranged = (symbol for symbol in symbols if pinned["max"][symbol] > pinned["min"][symbol])
        return min((pinned["max"][symbol] for symbol in ranged), default=None)

    def _opt_batch(self) -> int:
        pinned = self.dimensions.pinned["opt"]
        return max((pinned.get(symbol, 1) for symbol in self.dimensions.batches), default=1)

    def fixed_batch(self) -> int | None:
        leading = (self.facts.inputs[0].shape or ("?",))[0] if self.facts.inputs else None
        return self._only_batch or (leading if isinstance(leading, int) else None)

    def _example_batches(self) -> Iterator[Values]:
        """A few small batches from all over the samples, without a missing value if possible."""
        if not (samples := self._samples) or not samples.identities:
            return
        every = range(len(samples.identities))
        rows = np.random.default_rng(0).permutation(sorted({*every} - {*samples.with_nan}) or every)
        for batch in np.resize(rows, (split.REAL_PROBES, self._example_size())).tolist():
            yield split.fit(samples.feeds(batch), self._context)

    def _make_up(self, sample: Values) -> list[Probe]:
        hints, dimensions = self.source.hints, self.dimensions
        if known := self.source.made_up_feeds():
            return [Probe(feeds, self.run(feeds)) for feeds in known]
        filler = Filler(self.facts, sample or hints.examples)
        run = functools.partial(self.run, made_up=True)
        self._search = search = InputSearch(dimensions, filler, run, hints.limits)
        if not hints.examples and not sample:
            search.learn_batch()
        probes = search.probes(dimensions.sizes_of(feed_shapes(sample)))
        if hints.task == "detect":  # One pixel is resized to a flat image, where every box ties.
            probes = [probe for probe in probes if not probe.shape.endswith("x1x1")]
        if probes:
            self._learn_sizes(probes)
        elif error := self._lack_of_inputs():
            raise error
        return probes

    def _lack_of_inputs(self) -> StageError | None:
        """Why no made-up input runs, unless the samples can stand in for them."""
        name, search, hint = self.source.name, self._search, npz_hint(self.facts.inputs)
        if self.request.shapes and not search.gave_nan:
            message = f"{name} does not run at the shape in [shapes]: {search.problem}."
            return StageError("options", message, "Correct [shapes] in the options file.")
        if self._samples:
            return None
        if search.gave_nan:
            message = f"{name} gives NaN on every made-up input, and NaN never passes."
            return StageError("nan", message, f"Check its weights for NaN. {hint}")
        return StageError("no-inputs", f"No made-up inputs suit {name}: {search.problem}.", hint)

    def _learn_sizes(self, probes: list[Probe]) -> None:
        """From the sizes at which the source has run."""
        dimensions = self.dimensions
        runs = [dimensions.sizes_of(feed_shapes(probe.feeds)) for probe in probes]
        for limit in ("min", "max"):
            if not any(dimensions.pinned[limit].items() <= sizes.items() for sizes in runs):
                self._notes.append(f"The source does not run at the {limit} shape in [shapes].")
        batches = {sizes[name] for sizes in runs for name in dimensions.batches if name in sizes}
        if len(batches) != 1:
            return
        (batch,) = batches
        is_guess = not self._samples and not any(map(dimensions.is_named_batch, dimensions.batches))
        if batch > 1 and is_guess:  # That axis is no batch: the channels of a lone image, say.
            dimensions.set_batches(set())
        else:
            self._only_batch = batch
            note = f"Only batch {batch} runs, although the batch axis is declared dynamic."
            self._notes.append(note)

    def _split(self, samples: Samples) -> None:
        # Whoever gives [shapes] has said which shape to time.
        shape = self._made_up[0].shape if self.request.shapes and self._made_up else None
        self.batching = replace(
            self._batching(samples), timed_rows=self._opt_batch(), timed_shape=shape
        )
        left_out, rare = self._unanswered(samples), split.rare_rows(self._answers(samples))
        min_samples = self.request.accuracy.min_samples
        self.splits = split.write_splits(
            samples, self._context, self.batching, min_samples, rare, left_out, self._max_samples()
        )
        if shape and not next(read_batches("timed"), None):
            for index, feeds in enumerate(self._resized(samples, self._made_up[0].feeds)):
                write_batch("timed", index, Batch(feeds, None, self._opt_batch()))

    def _resized(self, samples: Samples, like: Values) -> list[Values]:
        """Samples at the shapes of `like`, or none if the source does not take them so."""
        rows = [row for batch in self.splits.judge for row in batch]
        with contextlib.suppress(Exception):  # Such as indices that point past a cut.
            batches = list(resized_batches(samples, rows, self._context, like, self._opt_batch()))
            fits = shape_label(batches[0]) == shape_label(like)
            if fits and not any(_has_nan(self.source.try_inputs(feeds)) for feeds in batches):
                return batches
        return []

    def _max_samples(self) -> int:
        """The gate judges them all, however long that takes."""
        is_large = Bundle(PORTABLE).size() > _SMALL_MODEL_BYTES
        return _MAX_SAMPLES_OF_LARGE_MODEL if is_large else split.MAX_SAMPLES

    def _batching(self, samples: Samples) -> split.Batching:
        if samples.one_at_a_time:
            return split.Batching(self._only_batch, 1)
        row_sizes = [
            math.prod(d if isinstance(d, int) else _ASSUMED_DYNAMIC_SIZE for d in port.shape[1:])
            for port in (*self.facts.inputs, *self.facts.outputs)
            if port.shape
        ]
        fitting = min(_MAX_BATCH_ROWS, _MAX_BATCH_NUMBERS // max([1, *row_sizes]))
        largest = self.max_batch() or max(fitting, 4, self._opt_batch())
        # Behind a layer norm, int8 rows may share a scale, which then depends on the whole batch.
        norms = ("LayerNormalization", "RMSNormalization", "Sqrt")
        has_norm = any(node.op_type.endswith(norms) for node in self.facts.producers.values())
        return split.Batching(self.fixed_batch(), largest, wide=has_norm and largest > 4)

    def _run_rows(self, samples: Samples, rows: list[int]) -> Values:
        return self.run(split.fit(samples.feeds(rows), self._context))

    def _unanswered(self, samples: Samples) -> set[int]:
        """The rows with a missing value, if the source answers those with NaN."""
        if not samples.with_nan or len(samples.with_nan) == len(samples.identities):
            return set()
        with contextlib.suppress(Exception):  # The probes will meet that error, and explain it.
            rows = [samples.with_nan[0]] * (self.batching.fixed or 1)
            if not _has_nan(self._run_rows(samples, rows)):
                return set()
        self._notes.append(f"{len(samples.with_nan)} samples hold NaN, and were left out.")
        return set(samples.with_nan)

    def _answers(self, samples: Samples) -> list[Hashable]:
        """Each sample's class, by which the rare ones are found."""
        labels, count = samples.labels, len(samples.identities)
        if samples.groups:
            return []
        if labels is None or labels.dtype.kind not in "ib":
            # Only where some samples will be left out is it worth asking the source.
            is_worthwhile = self._context.classes and count > self._max_samples()
            port = self.clues.labelled_output
            return self._predicted_classes(samples, port) if port and is_worthwhile else []
        if labels.ndim > 1:  # Of several tags, the rarest counts.
            labels = np.where(labels, labels.sum(0), count).argmin(1)
        return list(labels.tolist())

    def _predicted_classes(self, samples: Samples, port: Port) -> list[Hashable]:
        """Of as many samples as time allows."""
        classes: list[Hashable] = []
        count, size = len(samples.identities), self.batching.fixed or self.batching.largest
        end = time.monotonic() + self.request.seconds
        with contextlib.suppress(Exception):  # The probes will meet that error, and explain it.
            while len(classes) < count and time.monotonic() < end:
                rows = np.minimum(np.arange(size) + len(classes), count - 1).tolist()
                scores = self._run_rows(samples, rows)[port.name].reshape(size, -1)
                if scores.shape[1] > 1:
                    classes += scores.argmax(1).tolist()
                else:  # Its threshold is 0 if it is a logit, and 0.5 if it is a probability.
                    classes += np.digitize(scores[:, 0], (0, 0.5)).tolist()
        return classes[:count]
