"""Fill inputs of given shapes with values. Each input has a list of ways, likeliest first."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx

from onnxd.worker.graph import protos
from onnxd.worker.graph.facts import GraphFacts
from onnxd.worker.inputs import operands
from onnxd.worker.values import Array, Values, is_float

# Mean and deviation, or None and a range. The wide ones wake detectors that noise leaves silent.
FLOAT_STYLES = ((0, 1), (None, (0.05, 0.95)), (None, (1.05, 3)), (0, 6), (None, (0, 255)))
_WORDS = ("the", "Monday", "good", "film", "bad", "river", "42", "not very", "cat", "Dog")


class Filler:
    def __init__(self, facts: GraphFacts, examples: Values) -> None:
        self.facts, self.examples = facts, examples
        self.flags = [port.name for port in facts.inputs if port.type == "bool"]
        self.way_counts: dict[str, int] = {}

    def fill(
        self,
        shapes: Mapping[str, tuple[int, ...]],
        sizes: Mapping[str, int],
        ways: Mapping[str, int],
        style: int,
        attempt: int,
    ) -> Values:
        """`attempt` seeds the values, and makes flags and masks take each of their forms."""
        rng = np.random.default_rng([20261, attempt])
        feeds: Values = {}
        for name, kind in self.facts.input_types.items():
            dtype = onnx.helper.tensor_dtype_to_np_dtype(protos.element(kind).elem_type)

            def tensor(name: str = name, dtype: np.dtype[Any] = dtype) -> Array:
                options = self._positions(name, shapes)
                options += self._ways(name, dtype, shapes[name], sizes, rng, style, attempt)
                self.way_counts[name] = len(options)
                return np.asarray(options[ways.get(name, 0) % len(options)]).astype(dtype)

            inner = kind.optional_type.elem_type if kind.HasField("optional_type") else kind
            if inner.HasField("map_type"):
                feeds[name] = {key: float(rng.normal()) for key in self._vocabulary(name)}
            else:
                feeds[name] = (
                    [tensor() for _ in range(3)] if inner.HasField("sequence_type") else tensor()
                )
        return feeds

    def with_repeats(self, feeds: Values) -> Values:
        """The inputs that say where to scatter, with each place named more than once."""
        shapes = {name: own.shape for name, own in feeds.items()}
        return {
            name: own // 2
            for name, own in feeds.items()
            if own.dtype.kind == "i" and not self._positions(name, shapes)
            if any(
                "Scatter" in use.node.op_type and use.index == 1 for use in self.facts.uses(name)
            )
        }

    def with_ties(self, feeds: Values) -> Values:
        """The floats on a coarse grid. Its step is a power of two, so that sums stay exact."""
        spreads = {n: a.std() for n, a in feeds.items() if a.dtype.kind == "f" and a.size > 1}
        steps = {
            name: 2.0 ** round(np.log2(own)) for name, own in spreads.items() if 0 < own < 1e30
        }
        return {name: (feeds[name] / step).round() * step + 0.0 for name, step in steps.items()}

    def _positions(self, name: str, shapes: Mapping[str, tuple[int, ...]]) -> list[Any]:
        """Lengths and offsets: the example's, stretched with the axis that they count along."""
        own = self.examples.get(name)
        if own is None or own.dtype.kind != "i" or not own.ndim == len(shapes[name]) == 1:
            return []
        axes = [
            pair
            for other, example in self.examples.items()
            if other != name and other in shapes
            for pair in zip(np.shape(example), shapes[other], strict=False)
            if pair[0] >= own.max(initial=1)
        ]
        steps = np.diff(own)
        is_sorted = own.size > 1 and ((steps > 0).all() or (steps < 0).all())
        if not axes or not (re.search(r"(?i)len(s|gths?)?$|offset|ptr", name) or is_sorted):
            return []
        before, after = min(axes, key=lambda pair: pair[0])
        places = np.linspace(0, own.size - 1, shapes[name][0])
        stretched = np.interp(places, np.arange(own.size), own) * after / before
        if own.min() == 0 and own.max() < before:  # An index must stay inside its axis.
            stretched = stretched.clip(max=after - 1)
        return [stretched.round().clip(min=min(own.min(), 1))]

    def _vocabulary(self, name: str) -> list[Any]:
        """The strings or keys that the operators on this input know."""
        attributes = [a for use in self.facts.uses(name) for a in use.node.attribute]
        words: list[Any] = [word.decode() for a in attributes for word in a.strings]
        return words or [key for a in attributes if a.name == "int64_vocabulary" for key in a.ints]

    def _ways(
        self,
        name: str,
        dtype: np.dtype[Any],
        shape: tuple[int, ...],
        sizes: Mapping[str, int],
        rng: np.random.Generator,
        style: int,
        attempt: int,
    ) -> list[Any]:
        if dtype.kind == "O":
            words = [rng.choice([*self._vocabulary(name)[:50], *_WORDS], shape)]
            return [*words, rng.integers(0, 100, shape).astype(str)]
        example = self.examples.get(name)
        floating = is_float(np.empty(0, dtype))
        ways: list[Any] = []
        if (
            "mask" in name.lower()
            and len(shape) == 2 + (name == "pixel_mask")
            and not (example is not None and np.abs(example.astype(float)).max() > 1)
        ):
            ways.append(_padding_mask(shape, attempt, example))
        for use in self.facts.consumers[name] if floating else self.facts.uses(name):
            ways += operands.proposals(operands.Site(self.facts, use, shape, sizes, rng))
        if floating:
            return [*ways, _floats(shape, rng, style, example)]
        if dtype.kind == "b":
            flag = attempt >> self.flags.index(name) % 2 if name in self.flags else attempt
            varied = (
                rng.random(shape) < 0.5 if np.prod(shape) > 1 else np.full(shape, flag % 2 == 0)
            )
            return [*ways, varied, np.ones(shape), np.zeros(shape)]
        return ways + self._integers(name, dtype, shape, sizes, rng, example)

    def _integers(
        self,
        name: str,
        dtype: np.dtype[Any],
        shape: tuple[int, ...],
        sizes: Mapping[str, int],
        rng: np.random.Generator,
        example: Array | None,
    ) -> list[Any]:
        ways: list[Any] = []
        rows = operands.table_rows(self.facts, name, sizes)
        if "position" in name.lower() and shape:
            ways.append(np.broadcast_to(np.arange(shape[-1]) % (rows or shape[-1]), shape))
        if re.search(r"(?i)len(s|gths?)?$", name) and len(shape) == 1 and not rows:
            longest = max(sizes.values(), default=1)
            ways.append(np.maximum(longest - np.arange(shape[0]), 1))
        if rows:
            ways.append(rng.integers(0, rows, shape))
        if example is not None and example.size:
            ways.append(rng.integers(example.min(), example.max(), shape, endpoint=True))
            ways.append(np.resize(example, shape))
        if re.fullmatch(r"(?i)sr|sampl\w+_rate", name):
            ways.append(np.full(shape, 16000))
        if dtype == np.uint8 and len(shape) >= 3:
            ways.append(rng.integers(0, 256, shape))
        # Not zero at first: an integer division by zero kills the process.
        ways += [rng.integers(1, 8, shape), np.ones(shape)]
        if not any(use.node.op_type in ("Div", "Mod") for use in self.facts.uses(name)):
            ways += [rng.integers(0, 2, shape), np.zeros(shape)]
        return ways


def _padding_mask(shape: tuple[int, ...], attempt: int, example: Array | None) -> Array:
    """No padding on the first attempt, which is timed; then rows of different lengths."""
    if len(shape) == 3:
        down, across = (_padding_mask((shape[0], side), attempt, None) for side in shape[1:])
        return down[:, :, None] & across[::-1, None]
    rows, length = shape
    padding = (np.arange(rows) + 1) * length // (2 * rows + 1) if attempt else np.zeros(rows)
    mask = np.arange(length) < length - padding[:, None]
    # PyTorch's own attention marks the padding, not the tokens.
    inverted = example is not None and example.size and not example[:, 0].any()
    return np.asarray(~mask if inverted else mask)


def _floats(
    shape: tuple[int, ...], rng: np.random.Generator, style: int, example: Array | None
) -> Array:
    if style == 0 and example is not None and example.size > 1 and np.isfinite(example).all():
        example = example.astype(np.float64)
        if example.std() > 0 and example.min() >= 0:
            return np.asarray(rng.uniform(example.min(), example.max(), shape))
        if example.std() > 0:
            return np.asarray(rng.normal(example.mean(), example.std(), shape))
    mean, spread = FLOAT_STYLES[style]
    if isinstance(spread, tuple):
        return np.asarray(rng.uniform(spread[0], spread[1], shape))
    return np.asarray(rng.normal(mean or 0, spread, shape))
