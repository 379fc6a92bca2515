"""Choose sizes for the dynamic dimensions of a model's inputs."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence

from onnxd.messages import ShapeRange, StageError
from onnxd.worker.graph import protos
from onnxd.worker.graph.facts import GraphFacts

Sizes = dict[str, int]
BATCH = "batch"
_LADDER = (224, 256, 128, 64, 32, 16, 8, 4, 3, 2, 1, 512, 640, 77, 100, 10, 80)
_EXPRESSION = re.compile(r"\w+( *[-+*] *\w+)+")


def _evaluate(expression: str, sizes: Sizes) -> int:
    total = 0
    for sign, term in re.findall(r"([+-]?)([^+-]+)", expression.replace(" ", "")):
        product = math.prod(int(f) if f.isdigit() else sizes[f] for f in term.split("*"))
        total += -product if sign == "-" else product
    return total


class Dimensions:
    def __init__(self, facts: GraphFacts, ranges: Mapping[str, ShapeRange], hints: Sizes) -> None:
        self.facts, self._hints = facts, hints
        self._unnamed: set[str] = set()
        self.dims: dict[str, list[int | str]] = {}
        self.defaults: Sizes = {}
        self.pinned: dict[str, Sizes] = {"min": {}, "opt": {}, "max": {}}
        self.batches: set[str] = set()
        for port in facts.inputs:
            shape = port.shape
            if shape is None:
                shape = ("?",) * (
                    len(ranges[port.name].opt) if port.name in ranges else self._rank(port.name)
                )
            self.dims[port.name] = [self._symbol(port.name, shape, i) for i in range(len(shape))]
        self.set_batches(self.batches)
        for name, wanted in ranges.items():
            self._pin(name, wanted)

    def set_batches(self, symbols: set[str]) -> None:
        self.batches, self.defaults, hints = symbols, {}, self._hints
        for port in self.facts.inputs:
            for axis, dim in enumerate(self.dims[port.name]):
                if isinstance(dim, str):
                    for symbol in (
                        re.findall(r"[A-Za-z_]\w*", dim) if _EXPRESSION.fullmatch(dim) else [dim]
                    ):
                        usual = self._usual(port.name, port.type, axis, symbol)
                        self.defaults.setdefault(symbol, hints.get(symbol, usual))

    def possible_batches(self) -> list[set[str]]:
        """The first guess; that with the second axis of a state; and second axes alone."""
        guess = self.batches
        seconds = {n: d[1] for n, d in self.dims.items() if len(d) > 2 and isinstance(d[1], str)}
        states = {own for name, own in seconds.items() if not guess & {*self.dims[name]}}
        options = [guess, guess | (states & self._unnamed)]
        if not any(map(self.is_named_batch, guess)):
            options.append({*seconds.values()})
        return [own for place, own in enumerate(options) if own not in options[:place]]

    def is_named_batch(self, symbol: str) -> bool:
        return "batch" in symbol.lower() and symbol not in self._unnamed

    def batch_axes(self) -> dict[str, int] | None:
        places = ((n, axis, d) for n, dims in self.dims.items() for axis, d in enumerate(dims))
        found = {name: axis for name, axis, dim in places if dim in self.batches}
        is_fixed = all(isinstance(dim, int) for dims in self.dims.values() for dim in dims[:1])
        return None if is_fixed and not found else found

    def _rank(self, name: str) -> int:
        image = any(use.node.op_type in ("Conv", "MaxPool") for use in self.facts.uses(name))
        return 4 if image else 2

    def _symbol(self, name: str, shape: Sequence[int | str], axis: int) -> int | str:
        dim = shape[axis]
        if isinstance(dim, int):
            return dim
        # Exporters that know nothing of a dimension name each one apart, or all alike.
        if re.fullmatch(
            r"\?|-1|None|unk__\d+|p2o\.\w+\.\d+|DynamicDimension\.\d+|.*_dynamic_axes_\d+", dim
        ):
            dim = BATCH if axis == 0 else f"{name}[{axis}]"
            self._unnamed.add(dim)
        is_other = dim in self._hints or re.search("(?i)seq|len|time|channel", dim)
        if "batch" in dim.lower() or (axis == 0 and not is_other):
            self.batches.add(dim)
        return dim

    def _usual(self, name: str, kind: str, axis: int, symbol: str) -> int:
        rank = len(self.dims[name])
        for use in self.facts.consumers[name]:  # The weights may fix what is declared dynamic.
            node = use.node
            weight = self.facts.weights.get(node.input[1]) if len(node.input) > 1 else None
            if weight and len(weight) > 1 and use.index == 0:
                if node.op_type == "Conv" and axis == 1:
                    return weight[1] * protos.attribute(node, "group", 1)
                if node.op_type in ("MatMul", "Gemm") and axis == rank - 1:
                    return weight[-1 if protos.attribute(node, "transB", 0) else -2]
        if symbol in self.batches:
            return 1 if rank > 1 or "batch" in symbol.lower() else 8
        if re.search("(?i)channel", symbol):
            return 3
        if re.search("(?i)past|cache", symbol):
            return 16
        if re.search("(?i)input_values|audio|wave|speech", name) and rank == 2:
            return 16000
        if rank == 4 and "float" in kind:
            return 3 if axis == 1 and self.dims[name][3] not in (1, 3, 4) else 224
        return 128 if rank <= 3 else 16

    def _pin(self, name: str, wanted: ShapeRange) -> None:
        hint = "Correct [shapes] in the options file."
        if name not in self.dims:
            inputs = ", ".join(self.dims)
            raise StageError("options", f'[shapes] names "{name}"; the inputs are {inputs}.', hint)
        dims = self.dims[name]
        for key, sizes in self.pinned.items():
            shape: tuple[int, ...] = getattr(wanted, key)
            pairs = list(zip(dims, shape, strict=False))
            if len(dims) != len(shape) or any(isinstance(d, int) and d != s for d, s in pairs):
                message = f'[shapes] gives "{name}" {list(shape)}, but the model takes {dims}.'
                raise StageError("options", message, hint)
            for dim, size in pairs:
                if isinstance(dim, str) and sizes.setdefault(dim, size) != size:
                    message = (
                        f'[shapes] gives the shared dimension "{dim}" both {sizes[dim]} and {size}.'
                    )
                    raise StageError("options", message, hint)

    def shapes(self, sizes: Sizes) -> dict[str, tuple[int, ...]]:
        def size(dim: int | str) -> int:
            if isinstance(dim, int):
                return dim
            return sizes[dim] if dim in sizes else max(_evaluate(dim, sizes), 0)

        return {name: tuple(map(size, dims)) for name, dims in self.dims.items()}

    def sizes_of(self, shapes: Mapping[str, Sequence[int]]) -> Sizes:
        return {
            dim: size
            for name, shape in shapes.items()
            for dim, size in zip(self.dims[name], shape, strict=False)
            if isinstance(dim, str)
        }

    def free(self) -> list[str]:
        return [symbol for symbol in self.defaults if symbol not in self.batches]

    def guesses(self, seen: Sizes) -> Iterator[Sizes]:
        """Sizes to try for `opt`, likeliest first. `seen` holds those of a real sample."""
        start = self.defaults | self.pinned["opt"]
        free = [symbol for symbol in self.free() if symbol not in self.pinned["opt"]]
        yield start
        yield start | {symbol: seen[symbol] for symbol in free if symbol in seen}
        for symbol in free:  # A mask over a cache is as long as the past and the new together.
            for pair in itertools.combinations([s for s in free[:6] if s != symbol], 2):
                yield start | {symbol: start[pair[0]] + start[pair[1]]}
        from_weights = {size for shape in self.facts.weights.values() for size in shape}
        ladder = [*_LADDER, *sorted(size for size in from_weights if 1 < size <= 1024)[:24]]
        for size in ladder:
            yield start | dict.fromkeys((s for s in free if start[s] > 3), size)
        for size in ladder:
            yield start | dict.fromkeys(free, size)
            yield dict.fromkeys(start, size) | self.pinned["opt"]
        for size in ladder:
            yield from (start | {symbol: size} for symbol in free[:6])

    def others(self, opt: Sizes) -> Iterator[list[Sizes]]:
        """For each further shape to verify, the sizes to try until the source takes one."""

        def batch(rows: int) -> Sizes:
            return opt | dict.fromkeys(self.batches, rows)

        def scaled(base: Sizes, *changes: tuple[float, int]) -> list[Sizes]:
            free = [symbol for symbol in self.free() if opt[symbol] > 4]
            sized = [{s: max(int(opt[s] * f) + d, 2) for s in free} for f, d in changes]
            singly = [{symbol: sizes[symbol]} for sizes in sized[:2] for symbol in free[:4]]
            return [base | sizes for sizes in sized + singly]

        yield [batch(1)]
        yield [*scaled(batch(3), (0.25, 1), (0.5, 0), (1, -32)), batch(3)]
        if self.free():
            # Each by its own amount at first: a square hides a height taken for the width.
            longer = [symbol for symbol in self.free() if opt[symbol] > 4]
            uneven = [{s: opt[s] + step * n for n, s in enumerate(longer, 1)} for step in (2, 32)]
            even = scaled(batch(2), (1, 2), (1, 32), (0.5, 0), (2, 0))
            yield [*(batch(2) | sizes for sizes in uneven), *even]
            yield [batch(1) | dict.fromkeys(self.free(), 1)]
        for key in ("min", "max"):
            yield [opt | self.pinned[key]]
