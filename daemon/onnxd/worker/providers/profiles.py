"""The range of shapes that an engine is built for, at its inputs and inside the graph."""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from onnxd.messages import ShapeRange, StageError
from onnxd.worker import sessions
from onnxd.worker.graph.facts import GraphFacts
from onnxd.worker.graph.watch import open_watching
from onnxd.worker.inputs.dimensions import Dimensions, Sizes
from onnxd.worker.inputs.search import feed_shapes
from onnxd.worker.reference.probes import Reference
from onnxd.worker.samples.batches import read_batches
from onnxd.worker.values import Values

MAX_ROWS, MAX_TOKENS = 32, 512
# TensorRT's limit on rank, and so on the length of a tensor that holds a shape.
_MAX_AXES = 8


class Profile:
    """A dimension's range is that of `[shapes]`, else that of the samples and the defaults."""

    def __init__(
        self, graph: Path, wanted: Mapping[str, ShapeRange], libraries: tuple[str, ...]
    ) -> None:
        self._graph, self._libraries = graph, libraries
        facts = GraphFacts(onnx.load(graph, load_external_data=False))
        self._dimensions = dimensions = Dimensions(facts, wanted, {})
        probes = [probe.feeds for probe in Reference.load().probes]
        self._example = probes[0]
        samples = (batch.feeds for split in ("tune", "judge") for batch in read_batches(split))
        seen = [dimensions.sizes_of(feed_shapes(f)) for f in itertools.chain(probes, samples)]
        low, opt, high = {}, {}, {}
        for symbol, default in dimensions.defaults.items():
            values = [sizes.get(symbol, default) for sizes in seen]
            low[symbol], opt[symbol], high[symbol] = min(values), values[0], max(values)
        for symbol in high.keys() - dimensions.pinned["max"].keys():
            if low[symbol] < high[symbol]:
                high[symbol] = self._widened(symbol, high[symbol], opt)
        self._sizes = [low | dimensions.pinned["min"], opt, high | dimensions.pinned["max"]]
        shapes_by_limit = [dimensions.shapes(sizes) for sizes in self._sizes]
        self.inputs = {
            name: _ordered(name, ShapeRange(*(shapes[name] for shapes in shapes_by_limit)))
            for name, dims in dimensions.dims.items()
            if any(isinstance(dim, str) for dim in dims)
        }

    def _widened(self, symbol: str, greatest_seen: int, opt: Sizes) -> int:
        """The most that a dimension may be: callers send more rows and tokens than samples have."""
        if symbol in self._dimensions.batches:
            return max(greatest_seen, MAX_ROWS)
        if greatest_seen < MAX_TOKENS and self._counts_tokens(symbol):
            with contextlib.suppress(Exception):  # The model has fewer positions.
                longest = self._feeds({**opt, symbol: MAX_TOKENS})
                sessions.open_plain(self._graph, self._libraries).run(longest)
                return MAX_TOKENS
        return greatest_seen

    def _counts_tokens(self, symbol: str) -> bool:
        return any(dims[1:] == [symbol] for dims in self._dimensions.dims.values())

    def _feeds(self, sizes: Sizes) -> Values:
        """The example, cut or repeated along each axis, so that its values stay valid."""
        feeds = {}
        for name, shape in self._dimensions.shapes(sizes).items():
            feeds[name] = self._example[name]
            for axis, size in enumerate(shape):
                feeds[name] = np.take(feeds[name], np.arange(size), axis, mode="wrap")
        return feeds

    def inner(self, names: Sequence[str]) -> dict[str, ShapeRange]:
        """The ranges of values inside the graph, from running it at the three shapes."""
        model = open_watching(self._graph, names, self._libraries)
        runs = [model.run(self._feeds(sizes)) for sizes in self._sizes]
        ranges = {}
        for name in names:
            arrays = [outputs[name] for outputs in runs]
            # The profile of a tensor that holds a shape is its values.
            if _holds_shape(arrays):
                sizes = np.array([array.ravel() for array in arrays])
            else:
                sizes = np.array([array.shape for array in arrays])
            limits = sizes.min(axis=0), sizes[1], sizes.max(axis=0)
            ranges[name] = ShapeRange(*(tuple(limit.tolist()) for limit in limits))
        return ranges


def _holds_shape(arrays: Sequence[Any]) -> bool:
    """From one tensor's values in several runs."""
    first = arrays[0]
    if any(array.shape != first.shape for array in arrays):
        return False
    return bool(first.dtype.kind == "i" and first.ndim <= 1 and first.size <= _MAX_AXES)


def _ordered(name: str, shapes: ShapeRange) -> ShapeRange:
    if not all(a <= b <= c for a, b, c in zip(shapes.min, shapes.opt, shapes.max, strict=True)):
        message = f'"{name}" would range from {shapes.min} over {shapes.opt} to {shapes.max}.'
        raise StageError("options", message, "Give it min <= opt <= max in [shapes].")
    return shapes
