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
from onnxd.worker.evaluate.margins import Margins, usual_shift
from onnxd.worker.evaluate.score import Score
from onnxd.worker.reference.probes import load_rules
from onnxd.worker.reference.tolerance import Rules
from onnxd.worker.samples.batches import Batch
from onnxd.worker.values import Array, Values

# The outputs that a watched graph may add, each as [rows, signals]: each input's maximum and
# negated minimum, each watched activation's share of clipped channels and negated span, the worst
# channel's share of clipped positions, and the margin.
EXTREMES, CLIPPED, FAINTNESS = "onnxd_extremes", "onnxd_clipped", "onnxd_faintness"
SATURATION, MARGIN = "onnxd_saturation", "onnxd_margin"
# An input may pass the samples' extreme by this share of their range.
_INPUT_HEADROOM = 0.1
# A row may clip this many times as widely as the worst sample, and a little more.
_CLIPPING_FACTOR, _CLIPPING_ALLOWANCE = 1.5, 0.05
# A row must span this share of what the faintest sample spans. A dark or blurred photo spans so few
# steps of a scale that int8 moves its answer several times as far as usual.
_MIN_SPAN_SHARE = 0.85
# The margins, as multiples of how far int8 usually moves one. If those moves are normal, the first
# leaves 0.02% of the answers that plain int8 would change, and the last 17%.
_ROOMS = (3.5, 2.8, 2.3, 1.9, 1.6, 1.4, 1.25, 1.1)
# These follow only if the tuning samples show that plain int8 may pass. None is no margin at all.
_LAST_ROOMS = (0.8, 0.5, None)
# A margin that rechecks less than this share of the rows is not worth narrowing.
_MIN_SHARE_TO_NARROW = 0.01
# With no margin to choose, so many rows are enough to count those that run again.
_COUNTED_ROWS = 100

_Paired = tuple[Batch, Values, Values]
_Limits = dict[str, tuple[float, ...]]


@dataclass
class _Trial:
    """One margin on one split of the samples."""

    margin: float | None
    score: Score
    rechecked_rows: int = 0

    @property
    def share(self) -> float:
        return self.rechecked_rows / max(self.score.samples, 1)

    def add(self, batch: Batch, expected: Values, rounded: Values, is_outside: Array) -> None:
        is_doubtful = is_outside
        if self.margin is not None:
            is_doubtful = is_outside | (rounded[MARGIN][:, 0] < np.float32(self.margin))
        self.score.add(batch, expected, _merged(is_doubtful, expected, rounded))
        if not batch.is_rare:
            self.rechecked_rows += round(is_doubtful.mean() * batch.rows)


def rehearse(request: Rehearse) -> Rehearsed:
    rules = load_rules()
    limits, margins = _tune(rules, _paired(request.tuning, rules), request.may_pass_alone)
    usual, *others = (_judge(gate, rules, limits, margins) for gate in request.gates)
    chosen, has_failure = usual[0], False
    for trials in zip(usual, *others, strict=True):
        if has_failure := not all(trial.score.evaluation().passed for trial in trials):
            break
        chosen = trials[0]
        if chosen.share < _MIN_SHARE_TO_NARROW:
            break
    return Rehearsed(limits, chosen.margin, chosen.share, chosen.score.samples, has_failure)


def _paired(request: Evaluate, rules: Rules) -> Iterable[_Paired]:
    return paired_outputs(request, load_candidate(request, rules.task), rules.task)


def _tune(
    rules: Rules, tuning: Iterable[_Paired], may_pass_alone: bool
) -> tuple[_Limits, Sequence[float | None]]:
    """The limits of the calibrated range, and the margins to judge, widest first."""
    batches, signals, shifts = [], [], []
    limit_of = {
        EXTREMES: _extreme_limits,
        CLIPPED: _clipping_limits,
        SATURATION: _clipping_limits,
        FAINTNESS: _faintness_limits,
    }
    for batch, expected, rounded in tuning:
        margins = Margins(rules, expected)
        batches.append(batch)
        signals.append({n: rounded[n] for n in (*limit_of, MARGIN) if n in rounded})
        shifts.append(margins.shifts(batch.feeds, expected, rounded))
    limits = {}
    for name, limit in limit_of.items():
        if name in signals[0]:
            worst = np.fmax.reduce(np.concatenate([seen[name] for seen in signals]), dtype=float)
            limits[name] = tuple(np.nan_to_num(limit(worst).astype(np.float32)).tolist())
    if not margins:
        return limits, [None]
    origin = margins.origin(batches, [np.nan_to_num(s[MARGIN][:, 0], nan=np.inf) for s in signals])
    shift = usual_shift(np.concatenate(shifts))
    rooms = (*_ROOMS, *_LAST_ROOMS) if may_pass_alone else _ROOMS
    return limits, [room and origin + room * shift for room in rooms]


def _extreme_limits(worst: Array) -> Array:
    ranges = worst.reshape(-1, 2).sum(1).repeat(2)
    return np.asarray(worst + _INPUT_HEADROOM * ranges)


def _clipping_limits(worst: Array) -> Array:
    """At most halfway between the worst sample's share and 1."""
    return np.asarray(np.minimum(worst * _CLIPPING_FACTOR + _CLIPPING_ALLOWANCE, (1 + worst) / 2))


def _faintness_limits(worst: Array) -> Array:
    return worst * _MIN_SPAN_SHARE


def _judge(
    request: Evaluate, rules: Rules, limits: _Limits, margins: Sequence[float | None]
) -> list[_Trial]:
    bounds = request.gate.bounds
    trials = [_Trial(margin, Score(rules, bounds, True, request.judging)) for margin in margins]
    widest = trials[0].score
    for batch, expected, rounded in _paired(request, rules):
        is_outside = np.zeros(1, bool)
        for name, limit in limits.items():
            is_outside = is_outside | (rounded[name] > np.array(limit, np.float32)).any(1)
        for trial in trials:
            trial.add(batch, expected, rounded, is_outside)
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
