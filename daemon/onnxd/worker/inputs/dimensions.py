"""Choose sizes for the dynamic dimensions of a model's inputs."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence

from onnxd.messages import ShapeRange, StageError
from onnxd.worker.graph import protos
from onnxd.worker.graph.facts import GraphFacts

# A size for each symbol. A symbol is the name of a dynamic dimension.
Sizes = dict[str, int]
BATCH = "batch"
_COMMON_SIZES = (224, 256, 128, 64, 32, 16, 8, 4, 3, 2, 1, 512, 640, 77, 100, 10, 80)
# A dimension such as "past_length + sequence_length".
_EXPRESSION = re.compile(r"\w+( *[-+*] *\w+)+")
# What exporters call a dimension that they know nothing about. Whether two such names are equal
# says nothing about their sizes.
_PLACEHOLDER = re.compile(
    r"\?|-1|None|unk__\d+|p2o\.\w+\.\d+|DynamicDimension\.\d+|.*_dynamic_axes_\d+"
)


def _symbols_in(dim: int | str) -> list[str]:
    if isinstance(dim, int):
        return []
    return re.findall(r"[A-Za-z_]\w*", dim) if _EXPRESSION.fullmatch(dim) else [dim]


def _evaluate(expression: str, sizes: Sizes) -> int:
    total = 0
    for sign, term in re.findall(r"([+-]?)([^+-]+)", expression.replace(" ", "")):
        factors = (int(factor) if factor.isdigit() else sizes[factor] for factor in term.split("*"))
        product = math.prod(factors)
        total += -product if sign == "-" else product
    return total


class Dimensions:
    def __init__(self, facts: GraphFacts, ranges: Mapping[str, ShapeRange], hints: Sizes) -> None:
        """`ranges` is the options' [shapes] table. `hints` holds sizes that the source suggests."""
        self.facts, self._hints = facts, hints
        # Each input's shape, in sizes and symbols.
        self.dims: dict[str, list[int | str]] = {}
        # The symbols that were made up here, in place of an exporter's placeholder.
        self._unnamed: set[str] = set()
        # The symbols that are taken for the batch size.
        self.batches: set[str] = set()
        # The first size to try for each symbol.
        self.defaults: Sizes = {}
        # The sizes that [shapes] sets.
        self.pinned: dict[str, Sizes] = {"min": {}, "opt": {}, "max": {}}
        for port in facts.inputs:
            shape = port.shape
            if shape is None:
                rank = (
                    len(ranges[port.name].opt)
                    if port.name in ranges
                    else self._guess_rank(port.name)
                )
                shape = ("?",) * rank
            self.dims[port.name] = [
                self._register(port.name, axis, dim) for axis, dim in enumerate(shape)
            ]
        self.set_batches(self.batches)
        for name, shape_range in ranges.items():
            self._pin(name, shape_range)

    def set_batches(self, symbols: set[str]) -> None:
        """Take these symbols for the batch size, and choose the default sizes again."""
        self.batches, self.defaults = symbols, {}
        for port in self.facts.inputs:
            for axis, dim in enumerate(self.dims[port.name]):
                for symbol in _symbols_in(dim):
                    usual = self._usual_size(port.name, port.type, axis, symbol)
                    self.defaults.setdefault(symbol, self._hints.get(symbol, usual))

    def possible_batches(self) -> list[set[str]]:
        """Sets of symbols that may be the batch size, likeliest first.

        A recurrent state has its batch on the second axis, and so has a time-major input.
        """
        second_axes, state_axes = set(), set()
        for dims in self.dims.values():
            if len(dims) > 2 and isinstance(dims[1], str):
                second_axes.add(dims[1])
                if dims[1] in self._unnamed and self.batches.isdisjoint(dims):
                    state_axes.add(dims[1])
        options = [self.batches]
        if state_axes:
            options.append(self.batches | state_axes)
        if second_axes not in options and not any(map(self.is_named_batch, self.batches)):
            options.append(second_axes)
        return options

    def is_named_batch(self, symbol: str) -> bool:
        """Whether the model itself calls this symbol a batch."""
        return "batch" in symbol.lower() and symbol not in self._unnamed

    def batch_axes(self) -> dict[str, int] | None:
        """The batch axis of each input with one. None if there is none and first axes are fixed."""
        axes = {}
        for name, dims in self.dims.items():
            for axis, dim in enumerate(dims):
                if dim in self.batches:
                    axes[name] = axis
        first_axes_are_fixed = all(isinstance(dims[0], int) for dims in self.dims.values() if dims)
        return None if first_axes_are_fixed and not axes else axes

    def _guess_rank(self, name: str) -> int:
        is_image = any(use.node.op_type in ("Conv", "MaxPool") for use in self.facts.uses(name))
        return 4 if is_image else 2

    def _register(self, name: str, axis: int, dim: int | str) -> int | str:
        """Return the dimension's size or symbol, and note whether it looks like the batch size."""
        if isinstance(dim, int):
            return dim
        if _PLACEHOLDER.fullmatch(dim):
            dim = BATCH if axis == 0 else f"{name}[{axis}]"
            self._unnamed.add(dim)
        has_other_meaning = dim in self._hints or re.search("(?i)seq|len|time|channel", dim)
        if "batch" in dim.lower() or (axis == 0 and not has_other_meaning):
            self.batches.add(dim)
        return dim

    def _size_from_weights(self, name: str, axis: int) -> int | None:
        """An axis that is declared dynamic may still have to match a layer's weights."""
        for use in self.facts.consumers[name]:
            node = use.node
            if use.index != 0 or len(node.input) < 2:
                continue
            weight_shape = self.facts.weights.get(node.input[1], ())
            if len(weight_shape) < 2:
                continue
            if node.op_type == "Conv" and axis == 1:
                return weight_shape[1] * protos.attribute(node, "group", 1)
            if node.op_type in ("MatMul", "Gemm") and axis == len(self.dims[name]) - 1:
                return weight_shape[-1] if protos.attribute(node, "transB", 0) else weight_shape[-2]
        return None

    def _usual_size(self, name: str, type_name: str, axis: int, symbol: str) -> int:
        if (size := self._size_from_weights(name, axis)) is not None:
            return size
        rank = len(self.dims[name])
        if symbol in self.batches:
            return 1 if rank > 1 or "batch" in symbol.lower() else 8
        if re.search("(?i)channel", symbol):
            return 3
        if re.search("(?i)past|cache", symbol):
            return 16
        if re.search("(?i)input_values|audio|wave|speech", name) and rank == 2:
            return 16000
        if rank == 4 and "float" in type_name:  # An image.
            has_channels_last = self.dims[name][3] in (1, 3, 4)
            return 3 if axis == 1 and not has_channels_last else 224
        return 128 if rank <= 3 else 16

    def _pin(self, name: str, shape_range: ShapeRange) -> None:
        hint = "Correct [shapes] in the options file."
        if name not in self.dims:
            inputs = ", ".join(self.dims)
            raise StageError("options", f'[shapes] names "{name}"; the inputs are {inputs}.', hint)
        dims = self.dims[name]
        for key, sizes in self.pinned.items():
            shape: tuple[int, ...] = getattr(shape_range, key)
            pairs = list(zip(dims, shape, strict=False))
            changes_fixed_size = any(isinstance(dim, int) and dim != size for dim, size in pairs)
            if len(dims) != len(shape) or changes_fixed_size:
                message = f'[shapes] gives "{name}" {list(shape)}, but the model takes {dims}.'
                raise StageError("options", message, hint)
            for dim, size in pairs:
                if isinstance(dim, int):
                    continue
                earlier = sizes.setdefault(dim, size)
                if earlier != size:
                    message = (
                        f'[shapes] gives the shared dimension "{dim}" both {earlier} and {size}.'
                    )
                    raise StageError("options", message, hint)

    def shapes(self, sizes: Sizes) -> dict[str, tuple[int, ...]]:
        """Each input's shape under these sizes."""

        def size(dim: int | str) -> int:
            if isinstance(dim, int):
                return dim
            return sizes[dim] if dim in sizes else max(_evaluate(dim, sizes), 0)

        return {name: tuple(map(size, dims)) for name, dims in self.dims.items()}

    def sizes_of(self, shapes: Mapping[str, Sequence[int]]) -> Sizes:
        """The size that these input shapes give each symbol."""
        sizes = {}
        for name, shape in shapes.items():
            for dim, size in zip(self.dims[name], shape, strict=False):
                if isinstance(dim, str):
                    sizes[dim] = size
        return sizes

    def _non_batch_symbols(self) -> list[str]:
        return [symbol for symbol in self.defaults if symbol not in self.batches]

    def opt_guesses(self, sample_sizes: Sizes) -> Iterator[Sizes]:
        """Sizes to try for the `opt` shape, likeliest first. `sample_sizes` are a real sample's."""
        start = self.defaults | self.pinned["opt"]
        free = [symbol for symbol in self._non_batch_symbols() if symbol not in self.pinned["opt"]]
        yield start
        yield start | {symbol: sample_sizes[symbol] for symbol in free if symbol in sample_sizes}
        # One size may be the sum of two: an attention mask covers both past and new tokens.
        for symbol in free:
            others = [other for other in free[:6] if other != symbol]
            for first, second in itertools.combinations(others, 2):
                yield start | {symbol: start[first] + start[second]}

        weight_sizes = {size for shape in self.facts.weights.values() for size in shape}
        small_weight_sizes = sorted(size for size in weight_sizes if 1 < size <= 1024)
        trial_sizes = [*_COMMON_SIZES, *small_weight_sizes[:24]]
        not_channels = [symbol for symbol in free if start[symbol] > 3]
        for size in trial_sizes:
            yield start | dict.fromkeys(not_channels, size)
        for size in trial_sizes:
            yield start | dict.fromkeys(free, size)
            yield dict.fromkeys(start, size) | self.pinned["opt"]
        for size in trial_sizes:
            for symbol in free[:6]:
                yield start | {symbol: size}

    def other_shapes(self, opt: Sizes) -> Iterator[list[Sizes]]:
        """For each further shape to verify, the sizes to try until the source model runs."""
        non_batch = self._non_batch_symbols()
        resizable = [symbol for symbol in non_batch if opt[symbol] > 4]

        def with_batch(rows: int) -> Sizes:
            return opt | dict.fromkeys(self.batches, rows)

        def resized(base: Sizes, *changes: tuple[float, int]) -> list[Sizes]:
            """Each (factor, offset) on all symbols, and then the first two on single symbols."""
            together = [
                {symbol: max(int(opt[symbol] * factor) + offset, 2) for symbol in resizable}
                for factor, offset in changes
            ]
            singly = [{symbol: sizes[symbol]} for sizes in together[:2] for symbol in resizable[:4]]
            return [base | sizes for sizes in together + singly]

        def grown_unevenly(step: int) -> Sizes:
            numbered = enumerate(resizable, 1)
            return with_batch(2) | {
                symbol: opt[symbol] + step * number for number, symbol in numbered
            }

        yield [with_batch(1)]
        yield [*resized(with_batch(3), (0.25, 1), (0.5, 0), (1, -32)), with_batch(3)]
        if non_batch:
            # Uneven sizes come first, since a square image would hide a swap of height and width.
            even = resized(with_batch(2), (1, 2), (1, 32), (0.5, 0), (2, 0))
            yield [grown_unevenly(2), grown_unevenly(32), *even]
            yield [with_batch(1) | dict.fromkeys(non_batch, 1)]
        yield [opt | self.pinned["min"]]
        yield [opt | self.pinned["max"]]
