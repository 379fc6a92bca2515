"""The source's answers on a few inputs: what every candidate is verified against."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path

from onnxd.messages import WORK
from onnxd.worker import values
from onnxd.worker.errors import brief
from onnxd.worker.reference.tolerance import MismatchError, Rules, output_errors
from onnxd.worker.values import Values

Run = Callable[[Values], Values]
_FILE = Path(WORK, "reference.npz")
_RULES = Path(WORK, "rules.npz")


@dataclass
class Probe:
    feeds: Values
    expected: Values
    real: bool = False
    scores: Values = field(default_factory=dict)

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

    def save(self) -> None:
        values.save(_FILE, [vars(probe) for probe in self.probes])
        values.save(_RULES, asdict(self.rules))

    @classmethod
    def load(cls) -> Reference:
        return cls([Probe(**probe) for probe in values.load(_FILE)], load_rules())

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
        return errors

    def check(self, probe: Probe, run: Run, tolerance: float) -> float:
        where = f"at shape {probe.shape}" + (" on real samples" if probe.real else "")
        try:
            actual = run(probe.feeds)
        except Exception as error:
            raise MismatchError(f"it does not run {where}: {brief(error, 250)}") from error
        try:
            errors = output_errors(self.rules, probe.feeds, probe.expected, actual, probe.scores)
        except MismatchError as error:
            raise MismatchError(f"{error} {where}") from None
        for name, found in errors.items():
            if not found <= tolerance:
                raise MismatchError(
                    f'output "{name}" is off by {found:.2g} {where}, {tolerance:g} allowed'
                )
        return max(errors.values(), default=0.0)
