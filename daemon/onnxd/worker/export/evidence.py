"""What the probes and samples prove. A model that gives one answer to everything proves nothing."""

from collections.abc import Hashable

import numpy as np

from onnxd.catalog.metrics import METRICS
from onnxd.catalog.tasks import TASKS, UNKNOWN
from onnxd.messages import Evidence
from onnxd.worker import tasks
from onnxd.worker.reference.probes import Probe, Run
from onnxd.worker.reference.tolerance import Rules
from onnxd.worker.samples.batches import read_batches
from onnxd.worker.tasks.answers import Answer
from onnxd.worker.values import Array, leaves, same

# Fewer samples may all have one answer by chance.
_MIN_SAMPLES = 20
_DECISIONS = ("classes", "tags", "masks", "spans")
_ADVICE = "Check its weights, or drop real samples on which its answers differ."


def weigh(probes: list[Probe], rules: Rules, run: Run) -> tuple[Evidence, str | None]:
    """The evidence, and the reason if there is none."""
    names = [name for name in probes[0].expected if name not in rules.random]
    if not names:
        return "none", "Every output is random, so no comparison proves anything."
    arrays = {
        name: [leaf for probe in probes for leaf in leaves(probe.expected[name])] for name in names
    }
    every_array = [array for name in names for array in arrays[name]]
    has_samples = any(probe.real for probe in probes)
    if empty := [name for name in names if not any(array.size for array in arrays[name])]:
        reason = f'Output "{empty[0]}" was empty on every input'
    elif not any(array.dtype.kind in "OU" or array.astype(bool).any() for array in every_array):
        reason = "The outputs were zero on every input"
    elif _is_constant(probes, names, rules):
        reason = "The outputs were the same on every input"
    elif has_samples and (count := _samples_with_one_answer(rules, run)):
        reason = f"It gives the same answer on all {count} judging samples"
    else:
        return ("real" if has_samples else "synthetic"), None
    return "none", f"{reason}, which proves nothing. {_ADVICE}"


def _is_constant(probes: list[Probe], names: list[str], rules: Rules) -> bool:
    if all(same(probe.feeds, probes[0].feeds) for probe in probes):
        return False
    for name in names:
        answers = [probe.expected[name] for probe in probes]
        if name not in rules.unbatched and all(getattr(value, "ndim", 0) for value in answers):
            answers = [row for batch in answers for row in batch]
        if not all(same(answer, answers[0]) for answer in answers):
            return False
    return True


def _decision_kind(rules: Rules) -> str | None:
    """The kind of answer that a user takes from the model, if that is a choice."""
    readings = rules.kinds.get(next(iter(rules.decisive or rules.kinds), ""), [])
    if "ordered" in readings:  # Whoever has one score may set its threshold anywhere.
        return None
    if rules.task == UNKNOWN.name:
        return "classes" if readings[:1] == ["classes"] else None
    kind = METRICS[TASKS[rules.task].metrics[0]].kinds[0]
    return kind if kind in _DECISIONS else None


def _choices(answer: Answer) -> set[Hashable]:
    if answer.kind == "spans":
        return {frozenset(answer.source)}
    if answer.kind == "tags":
        return {answer.source.tobytes()}
    return set(np.unique(answer.source).tolist())


def _samples_with_one_answer(rules: Rules, run: Run) -> int:
    """The number of judging samples, if all get one answer that their labels do not explain."""
    if not (kind := _decision_kind(rules)):
        return 0
    choices, count, labels = set[Hashable](), 0, list[Array]()
    for batch in read_batches("judge"):
        outputs = run(batch.feeds)
        answers = tasks.load(rules.task).answers(rules, batch, outputs, outputs)
        decisions = [answer for answer in answers if answer.kind == kind]
        for answer in decisions:
            if answer.output == decisions[0].output:
                choices |= _choices(answer)
        if len(choices) != 1:
            return 0
        count += batch.rows
        if batch.labels is not None:
            labels.extend(batch.labels)
    if labels and all(np.array_equal(label, labels[0]) for label in labels):
        return 0
    return count if count >= _MIN_SAMPLES else 0
