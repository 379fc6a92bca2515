"""Learn what the source does with a gap, such as NaN or the id -1, so that artifacts follow it."""

import numpy as np

from onnxd.worker.graph.facts import GraphFacts
from onnxd.worker.reference.probes import Probe, Run
from onnxd.worker.values import Array, Values, nan_rows

_TRIALS_PER_INPUT = 3
# The usual marks for a missing id, and how many of an input's columns they are tried in.
_MISSING_IDS, _COLUMNS_AT_EACH_END = (-1, -100), 32


def _float_names(arrays: Values, rows: int) -> list[str]:
    """Of the arrays of floats that have this many rows."""
    names = []
    for name, array in arrays.items():
        has_rows = getattr(array, "shape", ())[:1] == (rows,)
        if has_rows and array.dtype.kind == "f" and array.size:
            names.append(name)
    return names


def _with_nan(feeds: Values, name: str, rows: Array, rng: np.random.Generator) -> Values:
    """The feeds, with one NaN at a random place in each of the input's marked rows."""
    flat = feeds[name].reshape(len(rows), -1).copy()
    flat[rows, rng.integers(flat.shape[1], size=rows.sum())] = np.nan
    return feeds | {name: flat.reshape(feeds[name].shape)}


def fills_gaps(facts: GraphFacts, name: str) -> bool:
    """It may do so in only a few columns, which a few trials would miss."""
    return any(use.node.op_type == "IsNaN" for use in facts.uses_before_layers(name))


def probe_missing(
    facts: GraphFacts, probe: Probe, run: Run
) -> tuple[list[Probe], dict[str, list[str]]]:
    """Probes with NaN in every other row; and by input, the outputs that its NaN always reaches."""
    rng, probes, reaches = np.random.default_rng(0), [], {}
    rows = next((len(array) for array in probe.feeds.values() if getattr(array, "ndim", 0)), 0)
    has_nan = np.arange(rows) % 2 == 0
    for name in _float_names(probe.feeds, rows):
        if not np.isfinite(probe.feeds[name]).all():
            continue
        trials = []
        for _ in range(_TRIALS_PER_INPUT):
            feeds = _with_nan(probe.feeds, name, has_nan, rng)
            try:
                outputs = run(feeds)
            except Exception:  # The source refuses such rows.
                break
            answered = {output: nan_rows(outputs[output]) for output in _float_names(outputs, rows)}
            trials.append(Probe(feeds, answered))
        if not trials:
            continue
        reached = [
            output
            for output in trials[0].expected
            if all(trial.expected[output][has_nan].all() for trial in trials)
        ]
        if reached and not fills_gaps(facts, name):
            reaches[name] = reached
        probes += [trial for trial in trials if any(map(np.any, trial.expected.values()))]
    return probes, reaches


def refusing_negative_ids(facts: GraphFacts, probe: Probe, run: Run) -> tuple[str, ...]:
    """The inputs in which the source refuses such an id in every column, as an Embedding does."""

    def refuses(name: str, column: int, missing_id: int) -> bool:
        ids = probe.feeds[name].copy()
        ids.flat[column] = missing_id
        try:
            run(probe.feeds | {name: ids})
        except Exception:
            return True
        return False

    def is_refusing(name: str) -> bool:
        readers = {(use.node.op_type, use.index) for use in facts.uses(name)}
        # With a choice, the model may spare the places that another input masks.
        if ("Gather", 1) not in readers or any(operator == "Where" for operator, _ in readers):
            return False
        row = range(np.atleast_1d(probe.feeds[name]).shape[-1] if probe.feeds[name].size else 0)
        columns = {*row[:_COLUMNS_AT_EACH_END], *row[-_COLUMNS_AT_EACH_END:]}
        refusals = (refuses(name, column, mark) for column in columns for mark in _MISSING_IDS)
        return bool(columns) and all(refusals)

    signed = (port.name for port in facts.inputs if port.type in ("int32", "int64"))
    return tuple(filter(is_refusing, signed))
