"""How far a source differs from itself when only its rounding changes."""

from collections.abc import Iterator, Sequence

import numpy as np

from onnxd.worker.reference.probes import Probe, Run
from onnxd.worker.reference.rows import paired
from onnxd.worker.reference.tolerance import MismatchError, Rules, relative_error, spectral_error
from onnxd.worker.values import is_float

# Past these floors, a real fault could hide in the noise, so nothing is excused.
_MARGIN, _MAX_FLOOR, _MAX_SPECTRAL_FLOOR, _MAX_SPECTRAL = 3, 0.03, 0.25, 0.5
_MIN_SIGNAL = 1024


def learn_floors(
    probes: Sequence[Probe], rules: Rules, tolerance: float, when: str, run: Run
) -> Iterator[str]:
    """Widen the tolerance of each output that moves past it in `run`, and say so."""
    pairs: dict[str, list[tuple[np.ndarray, np.ndarray]]] = {}
    for probe in probes:
        expected, found = probe.expected, run(probe.feeds)
        if rules.rows and found.keys() >= {*rules.rows}:
            try:
                expected, found = paired(rules, expected, found, tolerance)
            except MismatchError:
                continue
        for name, other in found.items():
            own = expected.get(name)
            if isinstance(own, np.ndarray) and is_float(own) and own.shape == other.shape:
                pairs.setdefault(name, []).append((own, other))
    for name in sorted(pairs.keys() - {*rules.random}):
        try:
            floor = max(relative_error(*own, rules.scales.get(name, 0)) for own in pairs[name])
        except MismatchError:
            continue
        if floor * _MARGIN <= tolerance:
            continue
        said = f'The source\'s own "{name}" moves by {floor:.2g} {when}'
        is_signal = any(own.shape[-1:] >= (_MIN_SIGNAL,) for own, _ in pairs[name])
        if floor <= _MAX_FLOOR:
            rules.floors[name], rules.unstable[name] = _MARGIN * floor, said
            yield f"{said}. That is its noise floor, so its tolerance is {_MARGIN * floor:.2g}."
        elif (
            is_signal
            and (floor := max(spectral_error(*own) for own in pairs[name])) <= _MAX_SPECTRAL_FLOOR
        ):
            rules.spectral.append(name)
            rules.floors[name] = allowed = min(_MARGIN * floor, _MAX_SPECTRAL)
            yield (
                f"{said}, so only its coarse spectrogram is compared. There its noise floor is "
                f"{floor:.2g}, and its tolerance {allowed:.2g}."
            )
        else:
            rules.unstable[name] = f"{said}, which is too unstable to verify against"
            yield f"{rules.unstable[name]}."
