"""How close a row's decision is, as nodes of its graph."""

import numpy as np
import onnx_ir as ir

from onnxd.worker.evaluate.margins import MIN_PROBABILITY, Margins, Scores
from onnxd.worker.graph.editing import Builder, integers, reduce

_HUGE = np.float32(1e9)


def add_margins(add: Builder, margins: Margins, by_row: bool) -> ir.Value:
    """A column with one margin for each row, or one for the whole batch."""
    values = {value.name: value for value in (*add.graph.inputs, *add.graph.outputs)}
    leads = []
    for scores in margins.scores:
        logits = _add_logits(add, scores, values[scores.name])
        if margins.kind == "contenders":
            lead = _add_negated_relevance(add, scores, logits)
        else:
            lead = _add_leads(add, scores, logits, values[scores.mask] if scores.mask else None)
        leads.append(add("Flatten", lead, axis=1 if by_row else 0))
    return reduce(add, "ReduceMin", add("Concat", *leads, axis=1), [1], keepdims=1)


def _add_logits(add: Builder, scores: Scores, output: ir.Value) -> ir.Value:
    floats = add("Cast", output, to=ir.DataType.FLOAT)
    if not scores.is_probability:
        return floats
    logits = add("Log", add("Max", floats, MIN_PROBABILITY))
    if not scores.has_threshold:
        return logits
    against = add("Log", add("Max", add("Sub", np.float32(1), floats), MIN_PROBABILITY))
    return add("Sub", logits, against)


def _add_negated_relevance(add: Builder, scores: Scores, logits: ir.Value) -> ir.Value:
    if not scores.has_threshold:
        logits = add("MatMul", logits, np.array([[-1], [1]], np.float32))
    return add("Neg", logits)


def _add_leads(add: Builder, scores: Scores, logits: ir.Value, mask: ir.Value | None) -> ir.Value:
    if scores.has_threshold:
        return add("Abs", logits)
    padding = None
    if mask:
        padding = add("Where", add("Cast", mask, to=ir.DataType.BOOL), np.float32(0), _HUGE)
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
