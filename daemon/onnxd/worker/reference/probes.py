"""The source's answers on a few inputs: what every candidate is verified against."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import numpy as np

from onnxd.messages import WORK, Tolerance, private
from onnxd.worker import values
from onnxd.worker.errors import brief
from onnxd.worker.reference.rows import paired
from onnxd.worker.reference.tolerance import MismatchError, Rules, output_errors
from onnxd.worker.values import Values

Run = Callable[[Values], Values]
_FILE = Path(WORK, "reference.npz")
_FORWARD = Path(WORK, "forward.npz")
_RULES = Path(WORK, "rules.npz")
# Between a quantized graph and a copy of it in another format.
COPY_TOLERANCE = Tolerance(1e-4)


@dataclass
class Probe:
    feeds: Values
    expected: Values
    real: bool = False
    scores: Values = field(default_factory=dict)
    # What is special about its inputs, such as "with repeated indices".
    about: str = ""

    @property
    def shape(self) -> str:
        return values.shape_label(self.feeds)


def load_rules() -> Rules:
    return Rules(**values.load(_RULES))


@dataclass
class Reference:
    """The first probe has the `opt` shape."""

    probes: list[Probe]
    rules: Rules
    # Inputs that hold NaN, with the rows of each output that the source answers with NaN.
    missing: list[Probe] = field(default_factory=list)
    # A call of the task's method: the runs that it makes, its arguments and its answer.
    served: list[Probe] = field(default_factory=list)
    call: Values = field(default_factory=dict)

    def save_as_forward(self) -> None:
        """Save as the reference of a carried model.onnx, which only the final proof needs."""
        values.save(_FORWARD, [_as_records(self.probes), asdict(self.rules)])

    @classmethod
    def load_forward(cls) -> Reference | None:
        if not _FORWARD.exists():
            return None
        probes, rules = values.load(_FORWARD)
        return cls(_as_probes(probes), Rules(**rules))

    def save(self) -> None:
        records = map(_as_records, (self.probes, self.missing, self.served))
        values.save(_FILE, [*records, self.call])
        values.save(_RULES, asdict(self.rules))

    @classmethod
    def load(cls) -> Reference:
        *records, call = values.load(_FILE)
        probes, missing, served = map(_as_probes, records)
        return cls(probes, load_rules(), missing, served, call)

    def timed(self) -> list[Probe]:
        """One probe for each shape that is reported, `opt` first."""
        chosen: dict[str, Probe] = {}
        for probe in self.probes:
            if not (chosen and (probe.real or probe.about)):
                chosen.setdefault(probe.shape, probe)
        return list(chosen.values())

    def verify(self, run: Run, tolerance: Tolerance | float, rounds: int = 1) -> dict[str, float]:
        """Return the worst error at each shape, or raise MismatchError."""
        errors: dict[str, float] = {}
        for probe in self.probes * rounds:
            error = self.check(probe, run, tolerance)
            errors[probe.shape] = max(error, errors.get(probe.shape, 0.0))
        if _as_tolerance(tolerance).quantized:
            self._require_nan_rows(run)
        return errors

    def _require_nan_rows(self, run: Run) -> None:
        for probe in self.missing:
            actual = run(probe.feeds)
            for name, rows in probe.expected.items():
                if not np.array_equal(values.nan_rows(actual[name]), rows):
                    raise MismatchError(
                        f'output "{name}" is not NaN in the rows where the source is'
                    )

    def require_alike(self, original: Run, copy: Run, tolerance: Tolerance) -> None:
        """A copy in another form was never judged, so it must answer as the original does."""
        if tolerance.quantized:  # That loose limit is for the distance from the source.
            tolerance = COPY_TOLERANCE
        for probe in self.probes:
            self.check(replace(probe, expected=original(probe.feeds)), copy, tolerance)

    def check(self, probe: Probe, run: Run, tolerance: Tolerance | float) -> float:
        """Return the worst error on one probe, or raise MismatchError."""
        tolerance = _as_tolerance(tolerance)
        where = f"at shape {probe.shape}"
        if probe.real:
            where += " on real samples"
        if probe.about:
            where += f" {probe.about}"
        try:
            actual = run(probe.feeds)
        except Exception as error:
            cause = private(brief(error, 250)) if probe.real else brief(error, 250)
            raise MismatchError(f"it does not run {where}: {cause}") from error
        rules = self.rules
        if tolerance.quantized and rules.unordered:
            rules = replace(rules, random=[*rules.random, *rules.rows, *rules.unordered])
        try:
            return _within_in_any_order(rules, probe, actual, tolerance.limit)
        except MismatchError as error:
            problem, *details = error.args
            raise MismatchError(", ".join([f"{problem} {where}", *details])) from None


def _as_tolerance(tolerance: Tolerance | float) -> Tolerance:
    """A bare number is the limit for a model that no recipe has quantized."""
    return tolerance if isinstance(tolerance, Tolerance) else Tolerance(tolerance)


def _as_records(probes: list[Probe]) -> list[Values]:
    return [vars(probe) for probe in probes]


def _as_probes(records: list[Values]) -> list[Probe]:
    return [Probe(**record) for record in records]


def _within_in_any_order(rules: Rules, probe: Probe, actual: Values, tolerance: float) -> float:
    """Outputs that list rows, such as detections, may be paired up in another order."""
    try:
        return _within(rules, probe, actual, tolerance)
    except MismatchError:
        if not rules.rows or not actual.keys() >= {*rules.rows} or rules.random:
            raise
        expected, actual = paired(rules, probe.expected, actual, tolerance)
        return _within(rules, replace(probe, expected=expected), actual, tolerance)


def _within(rules: Rules, probe: Probe, actual: Values, tolerance: float) -> float:
    errors = output_errors(rules, probe.feeds, probe.expected, actual, probe.scores)
    for name, error in errors.items():
        allowed = max(tolerance, rules.floors.get(name, 0))
        if not error <= allowed:  # NaN fails too.
            wanted, got = probe.expected[name], actual[name]
            if isinstance(wanted, np.ndarray) and not values.is_float(wanted) and not probe.scores:
                changed = np.count_nonzero(wanted != got)
                raise MismatchError(f'output "{name}" differs in {changed} of {wanted.size} values')
            detail = f"{allowed:.2g} allowed. {rules.unstable.get(name, '')}".rstrip(". ")
            raise MismatchError(f'output "{name}" is off by {error:.3g}', detail)
    return max(errors.values(), default=0.0)
