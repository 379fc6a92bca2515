"""The timing's statistics, on a clock that only the models move."""

import contextlib
import itertools
import types

import numpy as np
import pytest

from jobs import Job
from models import perceptron
from onnxd.messages import Benchmark, Bundle, Runnable, Session, is_gain
from onnxd.worker import benchmark
from onnxd.worker.benchmark import timing
from sites import normal

FEEDS = {"x": np.zeros((4, 2))}


class Machine:
    """`pace` stretches every run, as a function of the time; `jitter` stretches each by chance."""

    def __init__(self, monkeypatch, seed=0, jitter=0.0, pace=lambda now: 1):
        self.now, self.rng, self.jitter, self.pace = 0.0, np.random.default_rng(seed), jitter, pace
        monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: self.now))
        monkeypatch.setattr(timing, "_let_threads_rest", int)

    def model(self, ms):
        def run(_):
            self.now += ms / 1000 * self.pace(self.now) * np.exp(self.rng.normal(0, self.jitter))

        return run


def test_a_quiet_machine_gives_the_true_figures_and_ends_early(monkeypatch):
    machine = Machine(monkeypatch)
    fast, slow = timing.measure(machine.model(4), [machine.model(2), machine.model(8)], FEEDS, 60)
    assert (fast.p50_ms, fast.baseline_p50_ms, fast.throughput) == pytest.approx((2, 4, 2000))
    assert (fast.speedup_low, fast.speedup_high, slow.speedup) == pytest.approx((2, 2, 0.5))
    assert (fast.shape, fast.batch) == ("4x2", 4) and machine.now < 1


@pytest.mark.parametrize(
    "pace", [lambda now: 1 + 3 * now, lambda now: 9 if now % 0.3 < 0.03 else 1]
)
def test_drift_and_bursts_fall_on_both_alike(monkeypatch, pace):
    machine = Machine(monkeypatch, pace=pace)
    (found,) = timing.measure(machine.model(3), [machine.model(2)], FEEDS, 60)
    assert found.speedup == pytest.approx(1.5, rel=0.02)


def test_the_interval_holds_the_true_ratio_and_equals_show_no_gain(monkeypatch):
    found = []
    for seed in range(200):
        machine = Machine(monkeypatch, seed, jitter=0.2)
        found += timing.measure(machine.model(10), [machine.model(10)], FEEDS, 0.5)
    assert 180 <= sum(timing.speedup_low <= 1 <= timing.speedup_high for timing in found) <= 198
    assert sum(is_gain(timing.speedup_low) for timing in found) <= 5


def test_a_noisy_timing_ends_at_its_time_or_its_rounds_and_a_first_look_sooner(monkeypatch):
    def spent(seconds, enough, ms=10):
        machine = Machine(monkeypatch, jitter=0.3)
        timing.measure(machine.model(10), [machine.model(ms)], FEEDS, seconds, enough)
        return machine.now

    assert 1 < spent(1, timing.is_precise) < 1.1
    assert 2.2 < spent(60, timing.is_precise) < 4.8  # 120 rounds of one or two runs each.
    assert spent(60, timing.is_decided, ms=20) < 0.5


def test_a_slow_model_still_gets_its_rounds_and_needs_no_baseline(monkeypatch):
    machine, runs = Machine(monkeypatch), itertools.count()
    slow = machine.model(1000)
    (found,) = timing.measure(None, [lambda x: (next(runs), slow(x))], FEEDS, 0.1, min_rounds=3)
    assert next(runs) == 1 + 3 and found.speedup is None and found.p50_ms == pytest.approx(1000)


def test_varied_samples_are_paired_and_a_slow_few_count_if_they_are_by_design(monkeypatch):
    machine = Machine(monkeypatch)
    lengths = np.random.default_rng(0).integers(4, 53, 100)
    samples = [{"x": np.full((1, length), index)} for index, length in enumerate(lengths)]

    def plain(feeds):
        machine.model(feeds["x"].size)(feeds)

    def rechecking(feeds):
        is_close = feeds["x"][0, 0] % 20 == 0
        machine.model(feeds["x"].size * (2.25 if is_close else 0.25))(feeds)

    (usual,), (whole,) = (
        timing.measure(plain, [rechecking], samples, 60, is_uneven=flag) for flag in (False, True)
    )
    expected = lengths.sum() / (lengths.sum() / 4 + 2 * lengths[::20].sum())
    assert whole.speedup_low < expected < whole.speedup_high and usual.speedup > 1.2 * expected
    assert whole.shape == f"1x{lengths.min()}–{lengths.max()}"


@pytest.mark.parametrize(("gain", "ends_early"), [(4, True), (1.3, False)])
def test_a_clear_gain_of_an_uneven_model_ends_after_one_pass_over_the_samples(
    monkeypatch, gain, ends_early
):
    machine, seen = Machine(monkeypatch), []
    samples = [{"x": np.full((1, 1), index)} for index in range(128)]

    def rechecking(feeds):
        seen.append(index := int(feeds["x"][0, 0]))
        machine.model(10 / gain + 10 * (index % 30 == 0))(feeds)

    timing.measure(machine.model(10), [rechecking], samples, 12, timing.is_clear, is_uneven=True)
    assert len({*seen}) == 128 and (len(seen) < 2 * 128) == ends_early


@pytest.mark.parametrize(("gain", "ends_early"), [(2.5, True), (1.3, False)])
def test_a_proof_on_a_noisy_machine_ends_once_its_gain_is_clear(
    monkeypatch, tmp_path, gain, ends_early
):
    job = Job(tmp_path, perceptron(), {"features": normal(200, 32)})
    machine = Machine(monkeypatch, jitter=0.5)
    baseline = types.SimpleNamespace(run=machine.model(10), first_run=lambda _: None)
    monkeypatch.setattr(benchmark, "Loaded", lambda *_, **__: baseline)
    request = Benchmark((), Runnable(Bundle("baseline"), Session()), 12, "final")
    with contextlib.chdir(job.folder):
        (found,) = benchmark.benchmark(request, [machine.model(10 / gain)]).timings
    assert found.speedup_low < gain < found.speedup_high
    assert (machine.now < 2) == ends_early
