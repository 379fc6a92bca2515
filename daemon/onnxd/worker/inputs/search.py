"""Search for inputs on which the source model gives useful outputs, then vary their shapes."""

import itertools
import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum, auto

import numpy as np

from onnxd.messages import Port, StageError
from onnxd.worker.errors import brief
from onnxd.worker.inputs.batch_axis import rows_are_independent
from onnxd.worker.inputs.dimensions import Dimensions, Sizes
from onnxd.worker.inputs.fill import FLOAT_DISTRIBUTIONS, Filler
from onnxd.worker.reference.probes import Probe, Run
from onnxd.worker.values import Values, is_float, leaves

# Describes the probe that `Filler.with_ties` makes.
TIES = "with exact zeros and ties"
_MAX_INPUT_ELEMENTS = 2**29
_MAX_VALUE_TRIES_PER_SHAPE = 400
_TIME_LIMIT_SECONDS = 30
_LARGE_BATCH_ROWS = 7
_MIN_PROBES = 4


class Usefulness(IntEnum):
    """Of a run's outputs as a reference, from worst to best."""

    FAILED = auto()
    HAS_NAN = auto()
    EMPTY = auto()
    INFINITE = auto()
    UNDECLARED_SHAPE = auto()
    GOOD = auto()


@dataclass(frozen=True)
class Choice:
    """How to make feeds. `Filler.fill` explains the fields."""

    sizes: Sizes
    proposals: Mapping[str, int] = field(default_factory=dict)
    distribution: int = 0


def _has_declared_shape(output: object, port: Port) -> bool:
    shape = getattr(output, "shape", None)
    if shape is None or port.shape is None:
        return True
    if len(shape) != len(port.shape):
        return False
    pairs = zip(port.shape, shape, strict=True)
    return all(declared == size for declared, size in pairs if isinstance(declared, int))


class InputSearch:
    def __init__(
        self, dimensions: Dimensions, filler: Filler, run: Run, limits: Sizes | None = None
    ) -> None:
        """`limits` holds, by symbol, the smallest size that the graph refuses."""
        self.dimensions, self.filler, self.run = dimensions, filler, run
        self.limits = limits or {}
        # The choice that `probes` found for the `opt` shape.
        self.opt = Choice({})
        # Why the first failed run failed, and whether any run gave NaN.
        self.problem: str | None = None
        self.gave_nan = False

    def _try(self, choice: Choice, attempt: int) -> tuple[Usefulness, Probe | None]:
        if any(choice.sizes.get(symbol, 0) >= limit for symbol, limit in self.limits.items()):
            return Usefulness.FAILED, None
        shapes = self.dimensions.shapes(choice.sizes)
        count = sum(map(math.prod, shapes.values()))
        if count > _MAX_INPUT_ELEMENTS:
            self._note_problem(
                f"{count:,} input elements pass the limit of {_MAX_INPUT_ELEMENTS:,}"
            )
            return Usefulness.FAILED, None
        feeds = self.filler.fill(
            shapes, choice.sizes, choice.proposals, choice.distribution, attempt
        )
        return self._run(feeds)

    def _probe(self, choice: Choice, attempt: int) -> Probe | None:
        _, probe = self._try(choice, attempt)
        return probe

    def _note_problem(self, problem: str) -> None:
        if not self.problem:
            self.problem = problem

    def _run(self, feeds: Values) -> tuple[Usefulness, Probe | None]:
        try:
            outputs = self.run(feeds)
        except StageError:
            raise
        except Exception as error:
            self._note_problem(brief(error, 250).rstrip("."))
            return Usefulness.FAILED, None
        arrays = leaves(list(outputs.values()))
        floats = [array for array in arrays if is_float(array)]
        if any(np.isnan(array).any() for array in floats):
            self.gave_nan = True
            return Usefulness.HAS_NAN, None
        probe = Probe(feeds, outputs)
        if not all(array.size for array in arrays):
            return Usefulness.EMPTY, probe
        if not all(np.isfinite(array).all() for array in floats):
            return Usefulness.INFINITE, probe
        for port in self.dimensions.facts.outputs:
            if not _has_declared_shape(outputs.get(port.name), port):
                return Usefulness.UNDECLARED_SHAPE, probe
        return Usefulness.GOOD, probe

    def _variations(self, sizes: Sizes) -> Iterator[Choice]:
        """Other values at the same sizes, starting with those that change the fewest inputs."""
        counts = {name: count for name, count in self.filler.proposal_counts.items() if count > 1}
        for distribution in range(1, len(FLOAT_DISTRIBUTIONS)):
            yield Choice(sizes, {}, distribution)
        for changed_count in range(1, len(counts) + 1):
            for names in itertools.combinations(counts, changed_count):
                for indices in itertools.product(*(range(1, counts[name]) for name in names)):
                    for distribution in (0, 1):
                        yield Choice(sizes, dict(zip(names, indices, strict=True)), distribution)

    def _find_opt(self, sample_sizes: Sizes) -> Choice | None:
        """Find sizes at which the model runs, then vary the values until its outputs are good."""
        deadline = time.monotonic() + _TIME_LIMIT_SECONDS
        guesses = _without_duplicates(self.dimensions.opt_guesses(sample_sizes))
        best, best_usefulness = None, Usefulness.HAS_NAN

        # If the model runs at no sizes, the values may be at fault: vary them at the likeliest.
        sizes_to_vary = guesses[:4]
        for sizes in guesses:
            if time.monotonic() >= deadline:
                return None
            usefulness, _ = self._try(Choice(sizes), 0)
            if usefulness > best_usefulness:
                best, best_usefulness = Choice(sizes), usefulness
            if usefulness != Usefulness.FAILED:
                sizes_to_vary = [sizes]
                break

        for sizes in sizes_to_vary:
            for choice in itertools.islice(self._variations(sizes), _MAX_VALUE_TRIES_PER_SHAPE):
                if best_usefulness == Usefulness.GOOD or time.monotonic() >= deadline:
                    return best
                usefulness, _ = self._try(choice, 0)
                if usefulness > best_usefulness:
                    best, best_usefulness = choice, usefulness
        return best

    def _batch_rows_are_independent(self) -> bool:
        """Under the current guess at the batch symbols."""
        dimensions = self.dimensions
        sizes = (
            dimensions.defaults | dimensions.pinned["opt"] | dict.fromkeys(dimensions.batches, 3)
        )
        probe, axes = self._probe(Choice(sizes), 0), dimensions.batch_axes()
        if not probe or not axes:
            return False
        inputs_and_outputs = [*probe.feeds.values(), *probe.expected.values()]
        if not all(isinstance(value, np.ndarray) for value in inputs_and_outputs):
            return False
        return bool(rows_are_independent(self.run, probe.feeds, axes))

    def learn_batch(self) -> None:
        """Of the axes that may be the batch, take those along which rows are independent."""
        options = self.dimensions.possible_batches()
        if len(options) > 1:
            for symbols in options:
                self.dimensions.set_batches(symbols)
                if self._batch_rows_are_independent():
                    return
        self.dimensions.set_batches(options[0])
        self.problem, self.gave_nan = None, False

    def awkward(self, edges: list[Sizes]) -> Iterator[Probe]:
        """Probes at the sizes in `edges`, then with values that exporters often get wrong.

        Call `probes` first.
        """
        opt = self.opt
        distributions = [1] if opt.distribution == 1 else [opt.distribution, 1]
        for sizes in edges:
            for distribution in distributions:
                if probe := self._probe(Choice(opt.sizes | sizes, opt.proposals, distribution), 1):
                    yield probe
                    break
        large_batch = opt.sizes | dict.fromkeys(self.dimensions.batches, _LARGE_BATCH_ROWS)
        base = self._probe(replace(opt, sizes=large_batch), 1) or self._probe(opt, 1)
        if not base:
            return
        yield base
        changes = {
            "with repeated indices": self.filler.with_repeats(base.feeds),
            "with padding past the longest row": self.filler.with_spare_padding(base.feeds),
            TIES: self.filler.with_ties(base.feeds),
        }
        for about, changed_feeds in changes.items():
            if changed_feeds:
                _, probe = self._run(base.feeds | changed_feeds)
                if probe:
                    yield replace(probe, about=about)

    def probes(self, sample_sizes: Sizes) -> list[Probe]:
        """Probes at the `opt` shape first, then at the other shapes that the source model takes."""
        opt = self._find_opt(sample_sizes)
        if opt is None:
            return []
        self.opt = opt
        attempts = itertools.count()
        # Four attempts give two boolean flags every combination.
        opt_count = 4 if self.filler.bool_inputs else 2
        probes = [self._probe(opt, next(attempts)) for _ in range(opt_count)]
        probed_sizes = [opt.sizes]
        for options in self.dimensions.other_shapes(opt.sizes):
            for sizes in options:
                if sizes in probed_sizes:
                    break
                if probe := self._probe(replace(opt, sizes=sizes), next(attempts)):
                    probes.append(probe)
                    probed_sizes.append(sizes)
                    break
        while len(probes) < _MIN_PROBES:
            probes.append(self._probe(opt, next(attempts)))
        return [probe for probe in probes if probe]


def _without_duplicates(guesses: Iterator[Sizes]) -> list[Sizes]:
    return list({frozenset(sizes.items()): sizes for sizes in guesses}.values())


def feed_shapes(feeds: Values) -> dict[str, tuple[int, ...]]:
    return {name: value.shape for name, value in feeds.items() if hasattr(value, "shape")}
