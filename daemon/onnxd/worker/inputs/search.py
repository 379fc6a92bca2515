"""Search for inputs on which the source runs and says something, then vary their shapes."""

import itertools
import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from onnxd.messages import StageError
from onnxd.worker.errors import brief
from onnxd.worker.inputs.batch_axis import rows_are_independent
from onnxd.worker.inputs.dimensions import Dimensions, Sizes
from onnxd.worker.inputs.fill import FLOAT_STYLES, Filler
from onnxd.worker.reference.probes import Probe, Run
from onnxd.worker.values import Values, is_float, leaves

MAX_ELEMENTS = 2**29
_MAX_VALUE_TRIES = 400
_SECONDS = 30
_MANY_ROWS = 7
TIES = "with exact zeros and ties"
# How useful a run was.
FAILED, HAS_NAN, EMPTY, INFINITE, UNDECLARED, GOOD = range(6)


@dataclass(frozen=True)
class Choice:
    sizes: Sizes
    ways: Mapping[str, int] = field(default_factory=dict)
    style: int = 0


class InputSearch:
    def __init__(
        self, dimensions: Dimensions, filler: Filler, run: Run, limits: Sizes | None = None
    ) -> None:
        """The graph refuses sizes from `limits` on."""
        self.limits, self.opt = limits or {}, Choice({})
        self.dimensions, self.filler, self.run = dimensions, filler, run
        self.problem: str | None = None
        self.gave_nan = False

    def _try(self, choice: Choice, attempt: int) -> tuple[int, Probe | None]:
        if any(choice.sizes.get(symbol, 0) >= size for symbol, size in self.limits.items()):
            return FAILED, None
        shapes = self.dimensions.shapes(choice.sizes)
        if (count := sum(map(math.prod, shapes.values()))) > MAX_ELEMENTS:
            self.problem = (
                self.problem or f"{count:,} input elements pass the limit of {MAX_ELEMENTS:,}"
            )
            return FAILED, None
        feeds = self.filler.fill(shapes, choice.sizes, choice.ways, choice.style, attempt)
        return self._run(feeds)

    def _run(self, feeds: Values) -> tuple[int, Probe | None]:
        try:
            outputs = self.run(feeds)
        except StageError:
            raise
        except Exception as error:
            self.problem = self.problem or brief(error, 250).rstrip(".")
            return FAILED, None
        arrays = leaves(list(outputs.values()))
        floats = [array for array in arrays if is_float(array)]
        if any(np.isnan(array).any() for array in floats):
            self.gave_nan = True
            return HAS_NAN, None
        probe = Probe(feeds, outputs)
        if not all(array.size for array in arrays):
            return EMPTY, probe
        if not all(np.isfinite(array).all() for array in floats):
            return INFINITE, probe
        for port in self.dimensions.facts.outputs:
            got = getattr(outputs.get(port.name), "shape", None)
            if got is not None and port.shape is not None:
                pairs = zip(port.shape, got, strict=False)
                if len(got) != len(port.shape) or any(
                    a != b for a, b in pairs if isinstance(a, int)
                ):
                    return UNDECLARED, probe
        return GOOD, probe

    def _variations(self, sizes: Sizes) -> Iterator[Choice]:
        """Other values at the same sizes: fewest changes from the first guess first."""
        counts = {name: n for name, n in self.filler.way_counts.items() if n > 1}
        yield from (Choice(sizes, {}, style) for style in range(1, len(FLOAT_STYLES)))
        for changed in range(1, len(counts) + 1):
            for names in itertools.combinations(counts, changed):
                for ways in itertools.product(*(range(1, counts[name]) for name in names)):
                    for style in (0, 1):
                        yield Choice(sizes, dict(zip(names, ways, strict=True)), style)

    def _opt(self, seen: Sizes) -> Choice | None:
        end = time.monotonic() + _SECONDS
        unique = {tuple(sorted(s.items())): s for s in self.dimensions.guesses(seen)}
        guesses = list(unique.values())
        best, best_rank = None, HAS_NAN

        def improves(choice: Choice) -> int:
            nonlocal best, best_rank
            rank, _ = self._try(choice, 0)
            if rank > best_rank:
                best, best_rank = choice, rank
            return rank

        def in_time(_: object) -> bool:
            return best_rank < GOOD and time.monotonic() < end

        running = (s for s in itertools.takewhile(in_time, guesses) if improves(Choice(s)))
        for sizes in list(itertools.islice(running, 1)) or guesses[:4]:
            variations = itertools.islice(self._variations(sizes), _MAX_VALUE_TRIES)
            for choice in itertools.takewhile(in_time, variations):
                improves(choice)
        return best

    def learn_batch(self) -> None:
        """Of the axes that may be the batch, take those along which rows are independent."""
        dimensions = self.dimensions
        options = dimensions.possible_batches()
        for symbols in options if len(options) > 1 else ():
            dimensions.set_batches(symbols)
            sizes = dimensions.defaults | dimensions.pinned["opt"] | dict.fromkeys(symbols, 3)
            probe, axes = self._try(Choice(sizes), 0)[1], dimensions.batch_axes()
            values = [*probe.feeds.values(), *probe.expected.values()] if probe else []
            are_arrays = all(isinstance(own, np.ndarray) for own in values)
            if probe and axes and are_arrays and rows_are_independent(self.run, probe.feeds, axes):
                return
        dimensions.set_batches(options[0])
        self.problem, self.gave_nan = None, False

    def awkward(self, edges: list[Sizes]) -> Iterator[Probe]:
        """After `probes`: inputs on which exporters go wrong, and the sizes in `edges`."""
        filler, opt = self.filler, self.opt
        for sizes in edges:
            for style in dict.fromkeys([opt.style, 1]):
                if probe := self._try(Choice(opt.sizes | sizes, opt.ways, style), 1)[1]:
                    yield probe
                    break
        many = replace(opt, sizes=opt.sizes | dict.fromkeys(self.dimensions.batches, _MANY_ROWS))
        if not (base := self._try(many, 1)[1] or self._try(opt, 1)[1]):
            return
        yield base
        others = {
            "with repeated indices": filler.with_repeats(base.feeds),
            TIES: filler.with_ties(base.feeds),
        }
        for about, changed in others.items():
            if changed and (probe := self._run(base.feeds | changed)[1]):
                yield replace(probe, about=about)

    def probes(self, seen: Sizes) -> list[Probe]:
        """Probes at `opt` first, then at the other shapes that the source takes."""
        if (opt := self._opt(seen)) is None:
            return []
        self.opt, attempts = opt, itertools.count()
        found = [self._try(opt, next(attempts))[1] for _ in range(4 if self.filler.flags else 2)]
        taken = [opt.sizes]
        for options in self.dimensions.others(opt.sizes):
            for sizes in options:
                if sizes in taken:
                    break
                if probe := self._try(replace(opt, sizes=sizes), next(attempts))[1]:
                    found.append(probe)
                    taken.append(sizes)
                    break
        found += [self._try(opt, next(attempts))[1] for _ in range(4 - len(found))]
        return [probe for probe in found if probe]


def feed_shapes(feeds: Values) -> dict[str, tuple[int, ...]]:
    return {name: value.shape for name, value in feeds.items() if hasattr(value, "shape")}
