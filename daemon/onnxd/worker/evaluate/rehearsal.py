"""The rehearse request: choose the rows that a recheck runs again, from one pass of int8.

A rechecked row gets the reference's answer, and any other row keeps that of int8. So one pass
shows the gate every margin. The tuning samples alone set those margins, and they are judged from
the widest down until one fails. That gives a bad margin no better chance than judging it alone.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from onnxd.messages import Evaluate, Rehearse, Rehearsed
from onnxd.worker.evaluate import load_candidate, paired_outputs
from onnxd.worker.evaluate.guard import READINGS, Guard
from onnxd.worker.evaluate.margins import Margins, usual_shift
from onnxd.worker.evaluate.score import Score
from onnxd.worker.reference.probes import load_rules
from onnxd.worker.reference.tolerance import Rules
from onnxd.worker.samples.batches import Batch
from onnxd.worker.values import Array, Values

# The output of a watched graph that holds each row's margin, as [rows, 1].
MARGIN = "onnxd_margin"
# The margins, as multiples of how far int8 usually moves one. If those moves are normal, the first
# leaves 0.02% of the answers that plain int8 would change, and the last 17%.
_ROOMS = (3.5, 2.8, 2.3, 1.9, 1.6, 1.4, 1.25, 1.1)
# These follow only if the tuning samples show that plain int8 may pass. None is no margin at all.
_LAST_ROOMS = (0.8, 0.5, None)
# At a limit of the calibrated range, the margin is wider by this multiple.
_WIDENING = 10
# A margin that rechecks less than this share of the rows is not worth narrowing.
_MIN_SHARE_TO_NARROW = 0.01
# With no margin to choose, so many rows are enough to count those that run again.
_COUNTED_ROWS = 100

_Paired = tuple[Batch, Values, Values]


@dataclass
class _Trial:
    """One margin on one split of the samples."""

    margin: float | None
    score: Score
    rechecked_rows: int = 0

    @property
    def share(self) -> float:
        return self.rechecked_rows / max(self.score.samples, 1)

    def add(
        self,
        batch: Batch,
        expected: Values,
        rounded: Values,
        is_outside: Array,
        added_margin: Array,
    ) -> None:
        is_doubtful = is_outside
        if self.margin is not None:
            leads = rounded[MARGIN][:, 0] - added_margin
            is_doubtful = is_outside | (leads < np.float32(self.margin))
        self.score.add(batch, expected, _merged(is_doubtful, expected, rounded))
        if not batch.is_rare:
            self.rechecked_rows += round(is_doubtful.mean() * batch.rows)


def rehearse(request: Rehearse) -> Rehearsed:
    rules = load_rules()
    candidate = load_candidate(request.gates[0], rules.task)

    def paired(scoring: Evaluate) -> Iterable[_Paired]:
        has_streams = scoring.candidate.session.piece > 0
        return paired_outputs(scoring, candidate if has_streams else candidate.whole(), rules.task)

    guard, margins = _tune(rules, paired(request.tuning), request.may_pass_alone)
    usual, *others = (_judge(gate, paired(gate), rules, guard, margins) for gate in request.gates)
    chosen, has_failure = usual[0], False
    for trials in zip(usual, *others, strict=True):
        if has_failure := not all(trial.score.evaluation().passed for trial in trials):
            break
        chosen = trials[0]
        if chosen.share < _MIN_SHARE_TO_NARROW:
            break
    return Rehearsed(
        guard.limits,
        guard.worst,
        chosen.margin,
        guard.widening,
        chosen.share,
        chosen.score.samples,
        has_failure,
    )


def _tune(
    rules: Rules, tuning: Iterable[_Paired], may_pass_alone: bool
) -> tuple[Guard, Sequence[float | None]]:
    """The guard of the calibrated range, and the margins to judge, widest first."""
    batches, signals, shifts = [], [], []
    for batch, expected, rounded in tuning:
        margins = Margins(rules, expected)
        batches.append(batch)
        signals.append({n: rounded[n] for n in (*READINGS, MARGIN) if n in rounded})
        shifts.append(margins.shifts(batch.feeds, expected, rounded))
    if not margins:
        return Guard.around(signals, widening=0), [None]
    origin = margins.origin(batches, [np.nan_to_num(s[MARGIN][:, 0], nan=np.inf) for s in signals])
    shift = usual_shift(np.concatenate(shifts))
    rooms = (*_ROOMS, *_LAST_ROOMS) if may_pass_alone else _ROOMS
    guard = Guard.around(signals, _WIDENING * shift)
    return guard, [room and origin + room * shift for room in rooms]


def _judge(
    request: Evaluate,
    judging: Iterable[_Paired],
    rules: Rules,
    guard: Guard,
    margins: Sequence[float | None],
) -> list[_Trial]:
    bounds = request.gate.bounds
    trials = [_Trial(margin, Score(rules, bounds, True, request.judging)) for margin in margins]
    widest = trials[0].score
    for batch, expected, rounded in judging:
        is_outside, added_margin = guard.is_outside(rounded), guard.added_margin(rounded)
        for trial in trials:
            trial.add(batch, expected, rounded, is_outside, added_margin)
        if widest.is_hopeless() or (len(trials) == 1 and widest.samples >= _COUNTED_ROWS):
            break
    return trials


def _merged(is_doubtful: Array, expected: Values, rounded: Values) -> Values:
    """The outputs of the rechecked graph. A single doubt stands for the whole batch."""
    if is_doubtful.all():
        return expected
    if not is_doubtful.any():
        return rounded
    return {
        name: np.where(is_doubtful, rows.T, rounded[name].T).T for name, rows in expected.items()
    }
