"""The evaluate request: a candidate against a reference, sample by sample."""

import itertools
import math
import time
from collections.abc import Iterator
from dataclasses import replace

from onnxd.messages import Evaluate, Evaluation, StageError
from onnxd.worker import tasks
from onnxd.worker.errors import explained
from onnxd.worker.evaluate.loading import Loaded
from onnxd.worker.evaluate.reference_outputs import ReferenceOutputs
from onnxd.worker.evaluate.score import Score
from onnxd.worker.graph.protos import size_with_data
from onnxd.worker.reference.probes import load_rules
from onnxd.worker.samples.batches import Batch, read_batches
from onnxd.worker.values import Values

_HINT = "Other models are not affected."


def evaluate(request: Evaluate) -> Evaluation:
    rules = load_rules()
    candidate = load_candidate(request, rules.task)
    end = time.monotonic() + (math.inf if request.seconds is None else request.seconds)

    def enough(score: Score) -> bool:
        if request.is_gate:
            return score.is_hopeless()
        if request.split == "judge" and score.has_labels:
            return False
        return time.monotonic() >= end and score.samples >= request.min_samples

    score = Score(rules, request.gate.bounds, request.is_gate, request.judging)
    found = score.over(paired_outputs(request, candidate, rules.task), enough)
    if adapter := candidate.adapter:
        size = size_with_data(request.candidate.bundle.main)
        return replace(found, size_bytes=size, fixed_batch=adapter.model.size)
    return replace(found, size_bytes=request.candidate.bundle.size())


def load_candidate(request: Evaluate, task: str) -> Loaded:
    with explained("does-not-run", "It does not load here", _HINT):
        return Loaded(request.candidate, task)


def paired_outputs(
    request: Evaluate, candidate: Loaded, task: str
) -> Iterator[tuple[Batch, Values, Values]]:
    """Each batch, with the reference's outputs and the candidate's."""
    reference, known = None, ReferenceOutputs(request)
    rare = read_batches("rare") if request.is_gate else ()
    for index, batch in enumerate(itertools.chain(read_batches(request.split), rare)):
        with explained("does-not-run", "It fails on the samples", _HINT, reads_samples=True):
            actual = candidate.run(batch.feeds)
        if (expected := known.find(index, batch)) is None:
            expected = actual
            if request.reference != request.candidate:
                with explained(
                    "incompatible", "the other model fails on the samples", "", reads_samples=True
                ):
                    reference = reference or Loaded(request.reference, task)
                    expected = reference.run(tasks.load(task).at_once(batch.feeds))
            known.keep(index, expected)
        if not candidate.adapter and not expected.keys() <= actual.keys():
            raise StageError("incompatible", "its outputs have other names", "")
        yield batch, {name: expected[name] for name in expected if name in actual}, actual
