"""How far a source differs from itself when only its rounding changes."""

from collections.abc import Iterator, Sequence

import numpy as np

from onnxd.worker.reference.probes import Probe, Run
from onnxd.worker.reference.rows import paired
from onnxd.worker.reference.tolerance import MismatchError, Rules, relative_error, spectral_error
from onnxd.worker.values import Array, is_float

# A noisy output's tolerance is this multiple of its noise floor.
_TOLERANCE_PER_FLOOR = 3
# Past these floors, a real fault could hide in the noise, so nothing is excused.
_MAX_NOISE_FLOOR = 0.03
_MAX_SPECTRAL_FLOOR = 0.25
_MAX_SPECTRAL_TOLERANCE = 0.5
# An output whose last axis is at least this long may be a waveform.
_MIN_WAVEFORM_LENGTH = 1024


def _output_pairs(
    probes: Sequence[Probe], rules: Rules, tolerance: float, run: Run
) -> dict[str, list[tuple[Array, Array]]]:
    """By float output: for each probe, the expected value and the value from `run`."""
    pairs: dict[str, list[tuple[Array, Array]]] = {}
    for probe in probes:
        expected, found = probe.expected, run(probe.feeds)
        if rules.rows and found.keys() >= {*rules.rows}:
            try:
                expected, found = paired(rules, expected, found, tolerance)
            except MismatchError:
                continue
        for name, actual in found.items():
            wanted = expected.get(name)
            if isinstance(wanted, np.ndarray) and is_float(wanted) and wanted.shape == actual.shape:
                pairs.setdefault(name, []).append((wanted, actual))
    return pairs


def learn_floors(
    probes: Sequence[Probe], rules: Rules, tolerance: float, when: str, run: Run
) -> Iterator[str]:
    """Widen the tolerance of each output that moves past it in `run`, and say so."""
    pairs = _output_pairs(probes, rules, tolerance, run)
    for name in sorted(pairs.keys() - {*rules.random}):
        scale = rules.scales.get(name, 0)
        try:
            floor = max(relative_error(wanted, actual, scale) for wanted, actual in pairs[name])
        except MismatchError:
            continue
        allowed = _TOLERANCE_PER_FLOOR * floor
        if allowed <= tolerance:
            continue
        cause = f'The source\'s own "{name}" moves by {floor:.2g} {when}'
        if floor <= _MAX_NOISE_FLOOR:
            rules.floors[name] = allowed
            rules.unstable[name] = cause
            yield f"{cause}. That is its noise floor, so its tolerance is {allowed:.2g}."
            continue
        if any(
            wanted.ndim and wanted.shape[-1] >= _MIN_WAVEFORM_LENGTH for wanted, _ in pairs[name]
        ):
            spectral_floor = max(spectral_error(wanted, actual) for wanted, actual in pairs[name])
            if spectral_floor <= _MAX_SPECTRAL_FLOOR:
                allowed = min(_TOLERANCE_PER_FLOOR * spectral_floor, _MAX_SPECTRAL_TOLERANCE)
                rules.spectral.append(name)
                rules.floors[name] = allowed
                yield (
                    f"{cause}, so only its coarse spectrogram is compared. There its noise floor "
                    f"is {spectral_floor:.2g}, and its tolerance {allowed:.2g}."
                )
                continue
        rules.unstable[name] = f"{cause}, which is too unstable to verify against"
        yield f"{rules.unstable[name]}."
