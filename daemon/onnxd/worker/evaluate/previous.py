"""A new artifact beside the previous version's: on the same inputs, in the same minute."""

from __future__ import annotations

import time

from onnxd.messages import SLOWER, Accuracy, Compared, Timing, Versus
from onnxd.worker import sessions
from onnxd.worker.benchmark import timing
from onnxd.worker.errors import brief
from onnxd.worker.evaluate.reference import Reference, Run
from onnxd.worker.evaluate.score import Score
from onnxd.worker.samples.batches import read_batches
from onnxd.worker.values import Values

_NO_GATE = Accuracy(0, 0, 1, 0)
# Without labels the samples show only how alike the two are, which a few tell well enough.
_UNLABELLED_SAMPLES = 100


def versus(request: Versus) -> Compared:
    reference = Reference.load()
    feeds, new = reference.probes[0].feeds, sessions.open_runnable(request.new).run
    try:
        previous = sessions.open_runnable(request.previous).run
        same_outputs = previous(feeds).keys() == new(feeds).keys()
    except Exception as error:
        return Compared(obstacle=f"it does not run on these inputs here: {brief(error, 200)}")

    def timed() -> Timing:
        return timing.measure(previous, [new], feeds, request.timing_seconds, min_runs=2)[0]

    found = timed()
    if (found.speedup_high or 1) < SLOWER:
        # Where a session's memory lies can slow it, so a loss has to show in fresh ones too.
        del new, previous
        previous, new = (
            sessions.open_runnable(request.previous).run,
            sessions.open_runnable(request.new).run,
        )
        found = timed()
    if not same_outputs:
        return Compared(found, obstacle="its outputs have other names")
    try:
        score = _score(reference, previous, new, request.scoring_seconds)
    except Exception as error:
        return Compared(found, obstacle=f"it does not run on the samples: {brief(error, 200)}")
    lost = won = 0
    if (right := score.rights()) is not None:
        lost, won = (int((right[:, a] & ~right[:, b]).sum()) for a, b in ((0, 1), (1, 0)))
    return Compared(found, score.quality(_NO_GATE) if score.samples else None, lost, won)


def _score(reference: Reference, previous: Run, new: Run, seconds: float) -> Score:
    score, end = Score(reference.rules), time.monotonic() + seconds
    for batch in read_batches("judge"):
        answers: list[Values] = [run(batch.feeds) for run in (previous, new)]
        score.add(batch, *answers)
        if time.monotonic() > end or (not score.right and score.samples >= _UNLABELLED_SAMPLES):
            break
    return score
