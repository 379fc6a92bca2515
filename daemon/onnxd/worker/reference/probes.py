"""The source's answers on a few inputs: what every candidate is verified against."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import numpy as np

from onnxd.messages import QUANTIZED_TOLERANCE, WORK, private
from onnxd.worker import values
from onnxd.worker.errors import brief
from onnxd.worker.reference.rows import paired
from onnxd.worker.reference.tolerance import MismatchError, Rules, output_errors
from onnxd.worker.values import Values

Run = Callable[[Values], Values]
_FILE = Path(WORK, "reference.npz")
_FORWARD = Path(WORK, "forward.npz")
_COPY_TOLERANCE = 1e-4
_RULES = Path(WORK, "rules.npz")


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
        """Set aside those of a generator's model.onnx, which only the final proof needs."""
        values.save(_FORWARD, [[vars(probe) for probe in self.probes], asdict(self.rules)])

    @classmethod
    def load_forward(cls) -> Reference | None:
        probes, rules = values.load(_FORWARD) if _FORWARD.exists() else ([], {})
        return cls([Probe(**probe) for probe in probes], Rules(**rules)) if probes else None

    def save(self) -> None:
        lists = ([vars(probe) for probe in own] for own in (self.probes, self.missing, self.served))
        values.save(_FILE, [*lists, self.call])
        values.save(_RULES, asdict(self.rules))

    @classmethod
    def load(cls) -> Reference:
        *lists, call = values.load(_FILE)
        probes, missing, served = ([Probe(**probe) for probe in own] for own in lists)
        return cls(probes, load_rules(), missing, served, call)

    def timed(self) -> list[Probe]:
        """One probe for each shape that is reported, `opt` first."""
        chosen: dict[str, Probe] = {}
        for probe in self.probes:
            if not (probe.real and chosen):
                chosen.setdefault(probe.shape, probe)
        return list(chosen.values())

    def verify(self, run: Run, tolerance: float, rounds: int = 1) -> dict[str, float]:
        """Return the worst error at each shape, or raise MismatchError."""
        errors: dict[str, float] = {}
        for probe in self.probes * rounds:
            error = self.check(probe, run, tolerance)
            errors[probe.shape] = max(error, errors.get(probe.shape, 0.0))
        for probe in self.missing if tolerance == QUANTIZED_TOLERANCE else ():
            actual = run(probe.feeds)
            for name, rows in probe.expected.items():
                if not np.array_equal(values.nan_rows(actual[name]), rows):
                    raise MismatchError(
                        f'output "{name}" is not NaN in the rows where the source is'
                    )
        return errors

    def require_alike(self, original: Run, copy: Run, tolerance: float) -> None:
        """A copy in another form was never judged, so it must answer as the original does."""
        # The loose bound on a quantized model is for its distance from the source.
        tolerance = _COPY_TOLERANCE if tolerance == QUANTIZED_TOLERANCE else tolerance
        for probe in self.probes:
            self.check(replace(probe, expected=original(probe.feeds)), copy, tolerance)

    def check(self, probe: Probe, run: Run, tolerance: float) -> float:
        where = f"at shape {probe.shape}" + (" on real samples" if probe.real else "")
        where = f"{where} {probe.about}".rstrip()
        try:
            actual = run(probe.feeds)
        except Exception as error:
            cause = private(brief(error, 250)) if probe.real else brief(error, 250)
            raise MismatchError(f"it does not run {where}: {cause}") from error
        rules = self.rules
        if tolerance == QUANTIZED_TOLERANCE and rules.unordered:
            rules = replace(rules, random=[*rules.random, *rules.rows, *rules.unordered])
        try:
            try:
                return _within(rules, probe, actual, tolerance)
            except MismatchError:
                if not rules.rows or not actual.keys() >= {*rules.rows} or rules.random:
                    raise
                expected, actual = paired(rules, probe.expected, actual, tolerance)
                return _within(rules, replace(probe, expected=expected), actual, tolerance)
        except MismatchError as error:
            problem, *more = error.args
            raise MismatchError(", ".join([f"{problem} {where}", *more])) from None


def _within(rules: Rules, probe: Probe, actual: Values, tolerance: float) -> float:
    errors = output_errors(rules, probe.feeds, probe.expected, actual, probe.scores)
    for name, found in errors.items():
        if not found <= (allowed := max(tolerance, rules.floors.get(name, 0))):
            why = f"{allowed:.2g} allowed. {rules.unstable.get(name, '')}".rstrip(". ")
            raise MismatchError(f'output "{name}" is off by {found:.2g}', why)
    return max(errors.values(), default=0.0)
