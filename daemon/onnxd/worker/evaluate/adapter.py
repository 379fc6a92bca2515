"""Run any model on the batches that `compare` has prepared, whatever batch and names it takes."""

from typing import Any

import numpy as np

from onnxd import runtime
from onnxd.runtime.rows import RowReader
from onnxd.runtime.table import Table
from onnxd.worker import values
from onnxd.worker.graph.facts import read_table
from onnxd.worker.reference.probes import Reference
from onnxd.worker.tasks.classify import class_indices
from onnxd.worker.values import Array, Values, by_column

# Fewer logits may all lie between 0 and 1 by chance.
_MIN_SCORES_FOR_RANGE = 16


class Rebatched:
    """A model that takes any number of rows, although its graph may fix them."""

    def __init__(self, model: runtime.Model) -> None:
        self.model, self.ports = model, model.input_ports
        leading = self.ports[0].shape[:1] if self.ports else []
        # The batch size, if the graph fixes it.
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
        outputs = self._in_pieces(feeds, rows, 1)
        self.size = 1
        return outputs

    def _in_pieces(self, feeds: Values, rows: int, size: int) -> Values:
        batched = {
            name: value
            for name, value in feeds.items()
            if getattr(value, "shape", ())[:1] == (rows,)
        }
        pieces = []
        for start in range(0, rows, size):
            # A short last piece is filled with its last row, whose answers are cut off again.
            picked = np.minimum(np.arange(start, start + size), rows - 1)
            pieces.append(
                self.model.run(feeds | {name: value[picked] for name, value in batched.items()})
            )
        return {name: _joined([piece[name] for piece in pieces])[:rows] for name in pieces[0]}


def _joined(pieces: list[Any]) -> Any:
    if isinstance(pieces[0], list):
        return [row for piece in pieces for row in piece]
    return np.concatenate([np.atleast_1d(piece) for piece in pieces])


def _match_names(names: list[str], fed: list[str]) -> dict[str, str]:
    """Map the model's names to those in `fed`. A lone name matches whatever the other is called."""
    if len(names) == len(fed) == 1:
        return {names[0]: fed[0]}
    return {name: name for name in names if name in fed}


def _differ_in_range(first: Any, second: Any) -> bool:
    """Whether one holds probabilities and the other logits, which have another threshold."""
    within = [((scores >= 0) & (scores <= 1)).all() for scores in (first, second)]
    return bool(first.size >= _MIN_SCORES_FOR_RANGE and within[0] != within[1])


def _raise_to_top(scores: Array, picked: Array) -> None:
    """So that each row's highest score is that of its picked class, if it has a known one."""
    scores = scores.reshape(len(scores), -1)
    rows = np.flatnonzero((picked >= 0) & (picked != scores.argmax(1)))
    scores[rows, picked[rows]] = np.nextafter(scores[rows].max(1), np.inf)


class Adapter:
    """Runs a model with the input and output names, and the input types, of another's probe."""

    def __init__(self, model: runtime.Model, reference: Reference) -> None:
        self.model, fed = Rebatched(model), reference.probes[0]
        self._fed = fed
        self._inputs = _match_names(model.inputs, list(fed.feeds))
        # Two models of tables may hold the same columns in different places.
        self._columns: tuple[Table, RowReader] | None = None
        if reference.rules.table:
            table, fed_table = read_table(model.metadata), Table.from_dict(reference.rules.table)
            if table and table != fed_table and table.has_names and fed_table.has_names:
                self._columns = fed_table, RowReader(table, model.input_ports)
                self._inputs = {}
        self._outputs = _match_names(model.outputs, list(fed.expected))
        rules = self._rules = reference.rules
        # A classifier may pick its own label, as by a threshold, and the other model may not.
        first = model.output_ports[0]
        has_label = first.type in ("tensor(int64)", "tensor(string)") and len(first.shape) == 1
        has_scores = rules.task == "classify" and {*rules.decisive} <= {*self._outputs.values()}
        self._label_output = first.name if has_label and has_scores else ""
        self._outputs.pop(self._label_output, None)
        self._thresholded = [
            name
            for name in rules.decisive
            if rules.task == "tag" or (rules.task == "classify" and rules.channels.get(name) == 1)
        ]
        self._types = {port.name: port.dtype for port in self.model.ports}

    def fits(self) -> bool:
        fed = self._fed
        lacks_inputs = len(self._inputs) < len(self.model.ports) and not self._columns
        if lacks_inputs or not self._outputs:
            return False
        try:
            for name, fed_name in self._inputs.items():
                if not self._takes(name, fed.feeds[fed_name]):
                    return False
            outputs = self.run(fed.feeds)
        except Exception:
            return False
        return all(
            np.shape(value) == np.shape(fed.expected[name])
            and not (name in self._thresholded and _differ_in_range(value, fed.expected[name]))
            for name, value in outputs.items()
        )

    def run(self, feeds: Values) -> Values:
        inputs = {name: self._cast(name, feeds[fed]) for name, fed in self._inputs.items()}
        if self._columns:
            fed_table, reader = self._columns
            inputs = reader.read(by_column(fed_table, feeds))
        outputs = self.model.run(inputs)
        renamed = {fed: outputs[name] for name, fed in self._outputs.items()}
        if self._label_output:
            picked = class_indices(self._rules, outputs[self._label_output])
            _raise_to_top(renamed[self._rules.decisive[0]], picked)
        return renamed

    def _takes(self, name: str, value: Any) -> bool:
        """Whether the cast keeps the meaning. Integer pixels do not mean what float pixels do."""
        if not hasattr(value, "astype"):
            return True
        cast = self._cast(name, value)
        if values.is_float(value) or values.is_float(cast):
            return values.is_float(value) and values.is_float(cast)
        return np.array_equal(cast, value)

    def _cast(self, name: str, value: Any) -> Any:
        return value.astype(self._types[name], copy=False) if hasattr(value, "astype") else value
