"""Fill inputs of given shapes with values. Each input has a list of proposals, likeliest first."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from onnxd.worker.graph import protos
from onnxd.worker.graph.facts import GraphFacts
from onnxd.worker.inputs import operands
from onnxd.worker.values import Array, Values, is_float

Shapes = Mapping[str, tuple[int, ...]]

# A method of numpy's Generator, and its two parameters. The wide distributions make a detector
# find boxes where standard noise gives none.
FLOAT_DISTRIBUTIONS = (
    ("normal", (0, 1)),
    ("uniform", (0.05, 0.95)),
    ("uniform", (1.05, 3)),
    ("normal", (0, 6)),
    ("uniform", (0, 255)),
)
_WORDS = ("the", "Monday", "good", "film", "bad", "river", "42", "not very", "cat", "Dog")
_SEQUENCE_LENGTH = 3


@dataclass(frozen=True)
class _Draw:
    """What all inputs of one call to `Filler.fill` share."""

    shapes: Shapes
    sizes: Mapping[str, int]
    distribution: int
    attempt: int
    rng: np.random.Generator


class Filler:
    def __init__(self, facts: GraphFacts, examples: Values) -> None:
        self.facts, self.examples = facts, examples
        self.bool_inputs = [port.name for port in facts.inputs if port.type == "bool"]
        # How many proposals each input had in the last `fill`.
        self.proposal_counts: dict[str, int] = {}

    def fill(
        self,
        shapes: Shapes,
        sizes: Mapping[str, int],
        proposals: Mapping[str, int],
        distribution: int,
        attempt: int,
    ) -> Values:
        """Make feeds, using for each input the proposal with the given index, or else the first.

        `distribution` is an index into FLOAT_DISTRIBUTIONS. `attempt` seeds the values, and cycles
        flags and masks through their forms.
        """
        draw = _Draw(shapes, sizes, distribution, attempt, np.random.default_rng([20261, attempt]))
        feeds: Values = {}
        for name, input_type in self.facts.input_types.items():
            dtype = onnx.helper.tensor_dtype_to_np_dtype(protos.element(input_type).elem_type)
            index = proposals.get(name, 0)
            if input_type.HasField("optional_type"):
                input_type = input_type.optional_type.elem_type
            if input_type.HasField("map_type"):
                feeds[name] = {key: float(draw.rng.normal()) for key in self._vocabulary(name)}
            elif input_type.HasField("sequence_type"):
                feeds[name] = [
                    self._tensor(name, dtype, index, draw) for _ in range(_SEQUENCE_LENGTH)
                ]
            else:
                feeds[name] = self._tensor(name, dtype, index, draw)
        return feeds

    def with_repeats(self, feeds: Values) -> Values:
        """The feeds that are a scatter's indices, changed so that indices repeat."""
        shapes = {name: array.shape for name, array in feeds.items()}
        changed = {}
        for name, array in feeds.items():
            if array.dtype.kind != "i" or self._stretched_positions(name, shapes) is not None:
                continue
            if any(
                "Scatter" in use.node.op_type and use.index == 1 for use in self.facts.uses(name)
            ):
                changed[name] = array // 2
        return changed

    def with_spare_padding(self, feeds: Values) -> Values:
        """The feeds that give a packed RNN its lengths, changed so that no row fills the batch."""
        if not self.facts.has_packed_rnn:
            return {}
        changed = {}
        for name, array in feeds.items():
            if array.dtype.kind == "i" and array.ndim == 1:
                changed[name] = (array + 1) // 2
            elif array.dtype.kind == "i" and array.ndim == 2:  # Token ids, or a mask.
                is_kept = np.arange(array.shape[1]) <= array.shape[1] // 2
                changed[name] = np.where(is_kept, array, next(self._sought_ids(name), 0))
        return changed

    def with_ties(self, feeds: Values) -> Values:
        """The float feeds, rounded so coarsely that they hold zeros and equal values."""
        changed = {}
        for name, array in feeds.items():
            if not isinstance(array, np.ndarray) or array.dtype.kind != "f" or array.size <= 1:
                continue
            deviation = array.std()
            if 0 < deviation < 1e30:
                step = 2.0 ** round(np.log2(deviation))  # A power of two keeps sums exact.
                changed[name] = (array / step).round() * step + 0.0  # Adding 0.0 turns -0.0 to 0.0.
        return changed

    def _tensor(self, name: str, dtype: np.dtype[Any], index: int, draw: _Draw) -> Array:
        proposals = self._proposals(name, dtype, draw)
        positions = self._stretched_positions(name, draw.shapes)
        if positions is not None:
            proposals.insert(0, positions)
        self.proposal_counts[name] = len(proposals)
        return np.asarray(proposals[index % len(proposals)]).astype(dtype)

    def _stretched_positions(self, name: str, shapes: Shapes) -> Array | None:
        """For an input of lengths or offsets: its example, scaled with the axis that it indexes."""
        example = self.examples.get(name)
        if (
            example is None
            or example.dtype.kind != "i"
            or not example.ndim == len(shapes[name]) == 1
        ):
            return None
        steps = np.diff(example)
        is_sorted = example.size > 1 and ((steps > 0).all() or (steps < 0).all())
        if not is_sorted and not re.search(r"(?i)len(s|gths?)?$|offset|ptr", name):
            return None
        # The indexed axis is taken to be the shortest axis of another input that is long enough.
        long_axes = []
        for other, other_example in self.examples.items():
            if other != name and other in shapes:
                for old_size, new_size in zip(np.shape(other_example), shapes[other], strict=False):
                    if old_size >= example.max(initial=1):
                        long_axes.append((old_size, new_size))
        if not long_axes:
            return None
        old_size, new_size = min(long_axes, key=lambda sizes: sizes[0])
        points = np.linspace(0, example.size - 1, shapes[name][0])
        stretched = np.interp(points, np.arange(example.size), example) * new_size / old_size
        if example.min() == 0 and example.max() < old_size:  # An index must stay inside its axis.
            stretched = stretched.clip(max=new_size - 1)
        return np.asarray(stretched.round().clip(min=min(example.min(), 1)))

    def _vocabulary(self, name: str) -> list[Any]:
        """The strings, or else the integer keys, that the operators reading this input list."""
        words: list[Any] = []
        keys: list[Any] = []
        for use in self.facts.uses(name):
            for attribute in use.node.attribute:
                words += [word.decode() for word in attribute.strings]
                if attribute.name == "int64_vocabulary":
                    keys += attribute.ints
        return words or keys

    def _proposals(self, name: str, dtype: np.dtype[Any], draw: _Draw) -> list[Any]:
        shape, rng = draw.shapes[name], draw.rng
        if dtype.kind == "O":  # Strings.
            words = rng.choice([*self._vocabulary(name)[:50], *_WORDS], shape)
            return [words, rng.integers(0, 100, shape).astype(str)]
        example = self.examples.get(name)
        proposals: list[Any] = []
        if _looks_like_padding_mask(name, shape, example):
            proposals.append(_padding_mask(shape, draw.attempt, example))
        holds_floats = is_float(np.empty(0, dtype))
        uses = self.facts.consumers[name] if holds_floats else self.facts.uses(name)
        for use in uses:
            proposals += operands.proposals(operands.Site(self.facts, use, shape, draw.sizes, rng))
        if holds_floats:
            return [*proposals, _floats(shape, draw, example)]
        if dtype.kind == "b":
            return proposals + self._booleans(name, draw)
        return proposals + self._integers(name, dtype, draw)

    def _booleans(self, name: str, draw: _Draw) -> list[Any]:
        shape = draw.shapes[name]
        if np.prod(shape) > 1:
            varied = draw.rng.random(shape) < 0.5
        else:
            # Flags alternate between the two lowest bits of `attempt`, so that four attempts give
            # two flags every combination.
            bit = self.bool_inputs.index(name) % 2 if name in self.bool_inputs else 0
            varied = np.full(shape, (draw.attempt >> bit) % 2 == 0)
        return [varied, np.ones(shape), np.zeros(shape)]

    def _end_token(self, name: str) -> int | None:
        """An id that the graph looks for, and that every row of the example has.

        A model may demand that each text ends in exactly one.
        """
        example = self.examples.get(name)
        if example is None or example.ndim != 2:
            return None
        ids = self._sought_ids(name)
        return next((token for token in ids if (example == token).any(1).all()), None)

    def _sought_ids(self, name: str) -> Iterator[int]:
        """Those that the graph compares this input with, such as the id of padding."""
        for use in self.facts.uses(name):
            if use.node.op_type == "Equal":
                token = self.facts.integers.get(use.node.input[1 - use.index])
                if isinstance(token, int):
                    yield token

    def _integers(self, name: str, dtype: np.dtype[Any], draw: _Draw) -> list[Any]:
        shape, rng, example = draw.shapes[name], draw.rng, self.examples.get(name)
        proposals: list[Any] = []
        table_rows = operands.table_rows(self.facts, name, draw.sizes)
        if "position" in name.lower() and shape:
            positions = np.arange(shape[-1]) % (table_rows or shape[-1])
            proposals.append(np.broadcast_to(positions, shape))
        if re.search(r"(?i)len(s|gths?)?$", name) and len(shape) == 1 and not table_rows:
            longest = max(draw.sizes.values(), default=1)
            proposals.append(np.maximum(longest - np.arange(shape[0]), 1))
        if table_rows:
            ids = rng.integers(0, table_rows, shape)
            if (end_id := self._end_token(name)) is not None:
                ended = np.where(ids == end_id, (end_id + 1) % table_rows, ids)
                ended[:, -1:] = end_id
                proposals.append(ended)
            proposals.append(ids)
        if example is not None and example.size:
            proposals.append(rng.integers(example.min(), example.max(), shape, endpoint=True))
            proposals.append(np.resize(example, shape))
        if re.fullmatch(r"(?i)sr|sampl\w+_rate", name):
            proposals.append(np.full(shape, 16000))
        if dtype == np.uint8 and len(shape) >= 3:  # An image.
            proposals.append(rng.integers(0, 256, shape))
        proposals += [rng.integers(1, 8, shape), np.ones(shape)]
        # Zeros come last, and never near a division: an integer division by zero kills the process.
        if not any(use.node.op_type in ("Div", "Mod") for use in self.facts.uses(name)):
            proposals += [rng.integers(0, 2, shape), np.zeros(shape)]
        return proposals


def _looks_like_padding_mask(name: str, shape: tuple[int, ...], example: Array | None) -> bool:
    mask_rank = 3 if name == "pixel_mask" else 2
    if "mask" not in name.lower() or len(shape) != mask_rank:
        return False
    has_large_values = example is not None and np.abs(example.astype(float)).max() > 1
    return not has_large_values


def _padding_mask(shape: tuple[int, ...], attempt: int, example: Array | None) -> Array:
    """The first attempt, which is timed, has no padding. In later attempts, row lengths differ."""
    if len(shape) == 3:
        rows, height, width = shape
        vertical = _padding_mask((rows, height), attempt, None)
        horizontal = _padding_mask((rows, width), attempt, None)
        return vertical[:, :, None] & horizontal[::-1, None]
    rows, length = shape
    padding = (np.arange(rows) + 1) * length // (2 * rows + 1) if attempt else np.zeros(rows)
    mask = np.arange(length) < length - padding[:, None]
    # A mask for torch.nn.MultiheadAttention is true at the padding, not at the tokens.
    is_inverted = example is not None and example.size > 0 and not example[:, 0].any()
    return np.asarray(~mask if is_inverted else mask)


def _floats(shape: tuple[int, ...], draw: _Draw, example: Array | None) -> Array:
    """If there is a usable example, values like the example's replace the first distribution."""
    if (
        draw.distribution == 0
        and example is not None
        and example.size > 1
        and np.isfinite(example).all()
    ):
        example = example.astype(np.float64)
        if example.std() > 0 and example.min() >= 0:
            return np.asarray(draw.rng.uniform(example.min(), example.max(), shape))
        if example.std() > 0:
            return np.asarray(draw.rng.normal(example.mean(), example.std(), shape))
    method, parameters = FLOAT_DISTRIBUTIONS[draw.distribution]
    return np.asarray(getattr(draw.rng, method)(*parameters, shape))
