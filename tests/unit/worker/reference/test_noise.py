import numpy as np
import pytest

from onnxd.worker.reference.noise import learn_floors
from onnxd.worker.reference.probes import Probe, Reference
from onnxd.worker.reference.tolerance import MismatchError, Rules
from sites import normal

TIME = np.arange(16384, dtype=np.float32)[None]


def tone(phase=0.0, pitch=0.3):
    return np.sin(pitch * TIME + phase) + normal(*TIME.shape, seed=int(phase * 10)) / 20


def learned(expected, harmless):
    reference = Reference([Probe({}, {"y": expected})], Rules())
    notes = learn_floors(reference.probes, reference.rules, 1e-4, "", lambda _: {"y": harmless})
    assert len(list(notes)) == 1
    return lambda actual: reference.verify(lambda _: {"y": actual}, 1e-4)


def test_a_floor_excuses_as_much_noise_and_no_fault():
    y = normal(4, 50)
    verify = learned(y, y + normal(4, 50, seed=1) / 1000)
    verify(y + normal(4, 50, seed=2) / 1000)
    with pytest.raises(MismatchError):
        verify(y * 1.01)


@pytest.mark.parametrize("fault", [tone() * 0, tone() * 2, tone() * (TIME < 8000)])
def test_a_waveform_may_drift_in_phase_and_not_otherwise(fault):
    verify = learned(tone(), tone(1))
    verify(tone(2))
    with pytest.raises(MismatchError):
        verify(fault)


def test_a_source_that_is_too_unstable_excuses_nothing():
    with pytest.raises(MismatchError, match="too unstable"):
        learned(normal(4, 50), normal(4, 50, seed=1))(normal(4, 50, seed=2))
