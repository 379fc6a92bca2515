"""Watch a module run, for the lines at which Python reads what a trace would freeze."""

import dis
import sys
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from onnxd.worker.export.formats.flat import flatten
from onnxd.worker.export.formats.operators import operator_name

_READS = {"__bool__", "__int__", "__float__", "__index__", "__array__", "__contains__"}
_READS |= {"item", "tolist", "numpy", "equal", "allclose", "is_nonzero"}
_COMPARES = {form.format(own) for own in ("lt", "le", "gt", "ge") for form in ("{}", "__{}__")}
_SIZED_BY_VALUES = {"nonzero", "argwhere", "where", "masked_select", "unique", "bincount", "nms"}
_TORCH = Path(torch.__file__).parent
_PASSING = {str(_TORCH / name) for name in ("overrides.py", "_tensor.py")} | {__file__}
# The tracer has its own translation of packed sequences.
_TRANSLATED = {str(_TORCH / "nn" / folder / "rnn.py") for folder in ("modules", "utils")}


class Line(NamedTuple):
    file: str
    number: int


def _caller() -> Line:
    frame: Any = sys._getframe(1)
    while frame.f_code.co_filename in _PASSING:
        frame = frame.f_back
    return Line(frame.f_code.co_filename, frame.f_lineno)


def _storages(value: Any) -> list[Any]:
    tensors = (own for _, own in flatten(value) if torch._C._has_storage(own))
    return [own.untyped_storage() for own in tensors]


class Watch(TorchFunctionMode):
    """With `inputs`, it follows what depends on them. It negates the condition at `negated`."""

    def __init__(self, inputs: Iterable[torch.Tensor] = (), negated: Line | None = None) -> None:
        super().__init__()
        self.operators: set[str] = set()
        # Under the tracer, sizes are tensors too, and so are among the reads and comparisons.
        self.reads: set[Line] = set()
        self.input_reads: set[Line] = set()
        self.compared: set[tuple[int, int]] = set()
        self.has_data_sizes = False
        self._negated, self._dependent = negated, weakref.WeakSet(_storages(list(inputs)))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.operators.add(name := operator_name(func))
        found = func(*args, **(kwargs or {}))
        given = bool(self._dependent) and _storages([args, kwargs])
        depends = any(own in self._dependent for own in given or ())
        if depends:
            self._dependent.update(_storages(args[0] if name == "__setitem__" else found))
            masked = name == "__getitem__" and any(
                t.dtype == torch.bool for _, t in flatten(args[1])
            )
            self.has_data_sizes |= masked or (name in _SIZED_BY_VALUES and len(args) != 3)
        if name in _COMPARES and len(args) == 2 and type(args[1]) is int:
            if args[0].ndim == 0 and args[0].dtype == torch.int64:
                self.compared.add((int(args[0]), args[1]))
        elif (name in _READS or name == "__len__") and (line := _caller()).file not in _TRANSLATED:
            self.reads.add(line)
            if depends and name != "__len__":
                self.input_reads.add(line)
            if line == self._negated and (isinstance(found, bool)):
                return not found
        return found


def only_validates(line: Line, run: Callable[[Watch], Any]) -> bool:
    """Whether the other side of this condition is a `raise` or an `assert` close below it."""
    try:
        run(Watch(negated=line))
    except Exception as error:
        place: Any = error.__traceback__
        while place.tb_next:
            place = place.tb_next
        code = place.tb_frame.f_code
        raises = dis.opname[code.co_code[place.tb_lasti]] == "RAISE_VARARGS"
        is_close = code.co_filename == line.file and abs(place.tb_lineno - line.number) < 6
        return bool(raises and is_close)
    return False
