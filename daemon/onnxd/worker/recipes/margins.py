"""How close a row's decision is, as nodes of its graph, and how far int8 moves such a decision."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxd.catalog.tasks import TASKS
from onnxd.worker.graph.editing import Builder, integers
from onnxd.worker.recipes.clipping import reduce
from onnxd.worker.reference.tolerance import Rules
from onnxd.worker.samples.batches import Batch
from onnxd.worker.values import Array, Values

_TINY, _HUGE = np.float32(1e-12), np.float32(1e9)
# The passages at or above the best of this share of the queries are rechecked.
_CONTENDER_QUANTILE = 0.9


@dataclass(frozen=True)
class Scores:
    """An output that decisions are read from, as logits."""

    name: str
    shape: tuple[int, ...]
    is_probability: bool
    # Whether each score is compared with a threshold, rather than with the other scores.
    has_threshold: bool
    # The name of the input whose zeros mark the padded positions on this output's second axis.
    mask: str | None

    def logits(self, outputs: Values) -> Array:
        scores = np.asarray(outputs[self.name], np.float64)
        if not self.is_probability:
            return scores
        logits = np.log(np.maximum(scores, _TINY))
        return logits - np.log(np.maximum(1 - scores, _TINY)) if self.has_threshold else logits

    def add_logits(self, add: Builder, output: ir.Value) -> ir.Value:
        scores = add("Cast", output, to=ir.DataType.FLOAT)
        if not self.is_probability:
            return scores
        logits = add("Log", add("Max", scores, _TINY))
        if not self.has_threshold:
            return logits
        return add("Sub", logits, add("Log", add("Max", add("Sub", np.float32(1), scores), _TINY)))


class Margins:
    """A row's margin is the smallest lead of any of its decisions, in logits."""

    def __init__(self, rules: Rules, example: Values) -> None:
        """`example` is the outputs of one run."""
        self._kind = TASKS[rules.task].margin
        self._scores = []
        for name in rules.decisive if self._kind else ():
            shape = np.shape(example[name])
            is_lone = shape[1:] in ((), (1,)) and name not in rules.masks
            has_threshold = self._kind == "tags" or is_lone
            is_probability = name in rules.probabilities
            scores = Scores(name, shape, is_probability, has_threshold, rules.masks.get(name))
            self._scores.append(scores)

    def __bool__(self) -> bool:
        return bool(self._scores)

    def add_nodes(self, add: Builder, by_row: bool) -> ir.Value:
        """A column with one margin for each row, or one for the whole batch."""
        values = {value.name: value for value in (*add.graph.inputs, *add.graph.outputs)}
        leads = []
        for scores in self._scores:
            lead = self._add_leads(add, scores, values)
            leads.append(add("Flatten", lead, axis=1 if by_row else 0))
        return reduce(add, "ReduceMin", add("Concat", *leads, axis=1), [1], keepdims=1)

    def _add_leads(
        self, add: Builder, scores: Scores, values: dict[str | None, ir.Value]
    ) -> ir.Value:
        logits = scores.add_logits(add, values[scores.name])
        if self._kind == "contenders" and not scores.has_threshold:
            return add("Neg", add("MatMul", logits, np.array([[-1], [1]], np.float32)))
        if self._kind == "contenders":
            return add("Neg", logits)
        padding = None
        if scores.mask:
            is_kept = add("Cast", values[scores.mask], to=ir.DataType.BOOL)
            padding = add("Where", is_kept, np.float32(0), _HUGE)
        if scores.has_threshold:
            return add("Abs", logits)
        if padding and len(scores.shape) == 2:  # The positions compete, as for an answer's start.
            logits, padding = add("Sub", logits, padding), None
        # One more choice, which never leads, since a text of one token has no second position.
        pads = integers([0] * (2 * len(scores.shape) - 1) + [1])
        choices = add("Pad", logits, pads, -2 * _HUGE)
        best = ir.node("TopK", [choices, add.weight(integers([2]))], {"axis": -1}, num_outputs=2)
        add.graph.insert_before(add.anchor, best)
        first, second = (add("Gather", best.outputs[0], np.int64(i), axis=-1) for i in (0, 1))
        lead = add("Sub", first, second)
        return add("Add", lead, padding) if padding else lead

    def shifts(self, feeds: Values, exact: Values, rounded: Values) -> Array:
        """Each row's closest decision in each output: its lead, and how far int8 has moved it."""
        leads_and_shifts = []
        for scores in self._scores:
            pair = np.stack([scores.logits(exact), scores.logits(rounded)])
            for row in range(pair.shape[1]):
                logits = pair[:, row]
                if scores.mask:
                    logits = logits[:, np.asarray(feeds[scores.mask][row], bool)]
                if scores.has_threshold:
                    leads = logits.reshape(2, -1)
                elif logits.size and logits.shape[-1] > 1:
                    logits = logits.reshape(2, -1, logits.shape[-1])
                    best = np.argsort(logits[0], axis=-1)[None, :, -2:]
                    leads = np.diff(np.take_along_axis(logits, best, -1))[..., 0]
                else:
                    continue
                closest = np.abs(leads[0]).argmin()
                before, after = leads[:, closest]
                leads_and_shifts.append((abs(before), abs(after - before)))
        return np.reshape(leads_and_shifts, (-1, 2))

    def origin(self, batches: Sequence[Batch], margins: Sequence[Array]) -> float:
        """The margin at which a decision flips.

        That is 0, except in ranking. Whether a passage comes first depends on the others, which may
        be in other batches. So any passage that scores as high as a query's best usually does
        counts as a close call.
        """
        if self._kind != "contenders":
            return 0
        best_per_query = [
            batch_margins[batch.groups == group].min()
            if len(batch_margins) > 1
            else batch_margins[0]
            for batch, batch_margins in zip(batches, margins, strict=True)
            for group in np.unique(batch.groups if batch.groups is not None else 0)
        ]
        return float(np.quantile(best_per_query, _CONTENDER_QUANTILE))
