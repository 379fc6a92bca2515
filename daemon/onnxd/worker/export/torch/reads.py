"""Find the lines at which a module reads a tensor into Python. A trace freezes such a value."""

import dis
import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from onnxd.worker.export.torch.flat import Flat, flatten
from onnxd.worker.export.torch.operators import may_need_translation, operator_name

_READS = {
    *("__bool__", "__int__", "__float__", "__index__", "__array__", "__contains__", "__len__"),
    *("item", "tolist", "numpy", "equal", "allclose", "is_nonzero"),
}
_COMPARISONS = {"lt", "le", "gt", "ge", "__lt__", "__le__", "__gt__", "__ge__"}
_SIZED_BY_VALUES = {"nonzero", "argwhere", "where", "masked_select", "unique", "bincount", "nms"}
_TORCH = Path(torch.__file__).parent
# These files only pass a call on, so the caller that matters lies further up the stack.
_DISPATCH_FILES = {str(_TORCH / "overrides.py"), str(_TORCH / "_tensor.py"), __file__}
# Reads in these files are harmless, since the tracer translates packed sequences as a whole.
_RNN_FILES = {str(_TORCH / "nn" / folder / "rnn.py") for folder in ("modules", "utils")}
_MAX_LINES_TO_RAISE = 5


class Line(NamedTuple):
    file: str
    number: int


def _caller() -> Line:
    frame: Any = sys._getframe(1)
    while frame.f_code.co_filename in _DISPATCH_FILES:
        frame = frame.f_back
    return Line(frame.f_code.co_filename, frame.f_lineno)


def _storages(value: Any) -> list[Any]:
    tensors = (tensor for _, tensor in flatten(value))
    return [tensor.untyped_storage() for tensor in tensors if torch._C._has_storage(tensor)]


def _is_sized_by_values(operator: str, args: Any) -> bool:
    if operator == "__getitem__":
        return any(index.dtype == torch.bool for _, index in flatten(args[1]))
    # With three arguments, where() keeps the shape.
    return operator in _SIZED_BY_VALUES and len(args) != 3


class Watch(TorchFunctionMode):
    """Records the operators that a module calls, and the lines that read tensors into Python.

    It follows which tensors depend on `inputs`, and inverts the condition on the line `negated`.
    """

    def __init__(self, inputs: Iterable[torch.Tensor] = (), negated: Line | None = None) -> None:
        super().__init__()
        self.operators: set[str] = set()
        self.needs_translation = False
        # Under the tracer, sizes are tensors too, and so are among the reads and comparisons.
        self.reads: set[Line] = set()
        self.input_reads: set[Line] = set()
        self.comparisons: set[tuple[int, int]] = set()
        self.has_data_dependent_sizes = False
        self._negated = negated
        self._dependent_storages = weakref.WeakSet(_storages(list(inputs)))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operator_name(func)
        self.operators.add(name)
        self.needs_translation |= may_need_translation(name, args, kwargs or {})
        result = func(*args, **(kwargs or {}))
        depends_on_inputs = self._depends_on_inputs([args, kwargs])
        if depends_on_inputs:
            written = args[0] if name == "__setitem__" else result
            self._dependent_storages.update(_storages(written))
            if _is_sized_by_values(name, args):
                self.has_data_dependent_sizes = True
        if name in _COMPARISONS and len(args) == 2 and type(args[1]) is int:
            if args[0].ndim == 0 and args[0].dtype == torch.int64:
                self.comparisons.add((int(args[0]), args[1]))
        elif name in _READS:
            line = _caller()
            if line.file in _RNN_FILES:
                return result
            self.reads.add(line)
            if depends_on_inputs and name != "__len__":
                self.input_reads.add(line)
            if line == self._negated and isinstance(result, bool):
                return not result
        return result

    def _depends_on_inputs(self, arguments: Any) -> bool:
        if not self._dependent_storages:
            return False
        return any(storage in self._dependent_storages for storage in _storages(arguments))


def frozen_reads(
    flat: Flat, example: Sequence[torch.Tensor], traced: Watch, guards_on_data: bool
) -> set[Line]:
    """The lines at which the trace froze something that depends on the inputs' values.

    `guards_on_data` says whether torch.export failed on a branch on such values.
    """

    def run(watch: Watch) -> None:
        inputs = [tensor.clone() for tensor in example]
        with torch.no_grad(), watch:
            flat.call(*inputs)

    watched_inputs = [tensor.clone() for tensor in example]
    eager = Watch(watched_inputs)
    with torch.no_grad(), eager:
        flat.call(*watched_inputs)
    frozen = {line for line in traced.reads & eager.input_reads if not _only_validates(line, run)}
    if not frozen and guards_on_data and eager.has_data_dependent_sizes:
        # The remaining reads are of sizes, which may depend on values too, as after a mask.
        size_reads = traced.reads - eager.input_reads
        frozen = {line for line in size_reads if "site-packages" not in line.file}
    return frozen


def _only_validates(line: Line, run: Callable[[Watch], None]) -> bool:
    """Whether the other side of the condition on this line is a nearby `raise` or `assert`."""
    try:
        run(Watch(negated=line))
    except Exception as error:
        innermost: Any = error.__traceback__
        while innermost.tb_next:
            innermost = innermost.tb_next
        code = innermost.tb_frame.f_code
        is_raise = dis.opname[code.co_code[innermost.tb_lasti]] == "RAISE_VARARGS"
        is_near = abs(innermost.tb_lineno - line.number) <= _MAX_LINES_TO_RAISE
        return bool(is_raise and code.co_filename == line.file and is_near)
    return False
