"""Run any model on the batches that `compare` has prepared, whatever batch and names it takes."""

from typing import Any

import numpy as np

from onnxd import runtime
from onnxd.worker import values
from onnxd.worker.reference.probes import Probe
from onnxd.worker.values import Values

_TYPES = {"tensor(float)": "float32", "tensor(double)": "float64", "tensor(string)": "object"}


class Rebatched:
    """A model that takes any number of rows, although its graph may fix them."""

    def __init__(self, model: runtime.Model) -> None:
        self.model, self.ports = model, model.session.get_inputs()
        leading = self.ports[0].shape[:1] if self.ports else []
        self.size: int | None = leading[0] if leading and isinstance(leading[0], int) else None

    def run(self, feeds: Values) -> Values:
        shape = getattr(feeds[self.ports[0].name], "shape", ()) if self.ports else ()
        rows = shape[0] if shape else 0
        if self.size and rows and rows != self.size:
            return self._in_pieces(feeds, rows, self.size)
        try:
            return self.model.run(feeds)
        except Exception:
            if self.size or rows < 2:
                raise
        # An export from one example often declares a batch axis that it does not have.
        outputs, self.size = self._in_pieces(feeds, rows, 1), 1
        return outputs

    def _in_pieces(self, feeds: Values, rows: int, size: int) -> Values:
        rowed = {n: v for n, v in feeds.items() if getattr(v, "shape", ())[:1] == (rows,)}
        pieces = []
        for start in range(0, rows, size):
            # A short last piece is filled with its last row, whose answers are cut off again.
            picked = np.minimum(np.arange(start, start + size), rows - 1)
            pieces.append(self.model.run(feeds | {n: v[picked] for n, v in rowed.items()}))
        return {name: _joined([piece[name] for piece in pieces])[:rows] for name in pieces[0]}


def _joined(pieces: list[Any]) -> Any:
    if isinstance(pieces[0], list):
        return [row for piece in pieces for row in piece]
    return np.concatenate([np.atleast_1d(piece) for piece in pieces])


def _renamed(own: list[str], fed: list[str]) -> dict[str, str]:
    """Each of the model's names with the one that it was fed by; a lone name needs no match."""
    if len(own) == len(fed) == 1:
        return {own[0]: fed[0]}
    return {name: name for name in own if name in fed}


class Adapter:
    """A model under the names and types of the one that was fed."""

    def __init__(self, model: runtime.Model, fed: Probe) -> None:
        self.model, self._fed = Rebatched(model), fed
        self._inputs = _renamed(model.inputs, list(fed.feeds))
        self._outputs = _renamed(model.outputs, list(fed.expected))
        self._types = {p.name: _TYPES.get(p.type, p.type[7:-1]) for p in self.model.ports}

    def fits(self) -> bool:
        fed = self._fed
        if len(self._inputs) < len(self.model.ports) or not self._outputs:
            return False
        try:
            if not all(self._takes(name, fed.feeds[own]) for name, own in self._inputs.items()):
                return False
            outputs = self.run(fed.feeds)
        except Exception:
            return False
        return all(np.shape(value) == np.shape(fed.expected[n]) for n, value in outputs.items())

    def run(self, feeds: Values) -> Values:
        own = {name: self._cast(name, feeds[fed]) for name, fed in self._inputs.items()}
        outputs = self.model.run(own)
        return {fed: outputs[name] for name, fed in self._outputs.items()}

    def _takes(self, name: str, value: Any) -> bool:
        """Floats of another width mean the same; pixels as integers do not."""
        if not hasattr(value, "astype"):
            return True
        cast = self._cast(name, value)
        floats = values.is_float(value), values.is_float(cast)
        return all(floats) or (not any(floats) and np.array_equal(cast, value))

    def _cast(self, name: str, value: Any) -> Any:
        return value.astype(self._types[name], copy=False) if hasattr(value, "astype") else value
