"""What a winner's final benchmark times and profiles."""

import contextlib
from dataclasses import asdict

import pytest

from jobs import Job
from models import parse, perceptron
from onnxd import messages as m
from onnxd.worker.benchmark import profile
from onnxd.worker.evaluate.loading import Loaded
from sites import normal

PLAIN = m.Runnable(m.Bundle(m.PORTABLE), m.Session())


def test_other_shapes_can_be_limited_to_those_that_the_samples_have(tmp_path):
    model = parse("(float[batch, length] x) => (float[batch, length] y) { y = Tanh(x) }")
    job = Job(tmp_path, model, {"x": normal(100, 6)})
    shapes = {}
    for inputs in ("probes", "samples"):
        request = m.Benchmark((PLAIN,), PLAIN, 0.01, other_shapes=inputs)
        shapes[inputs] = {timing.shape for timing in job.work(request).timings}
    assert shapes["samples"] == {shape for shape in shapes["probes"] if shape.endswith("x6")}
    assert shapes["samples"] < shapes["probes"]


def test_short_samples_are_repeated_until_they_run_in_streams(tmp_path):
    model = parse("(float[batch, length] x) => (float[batch, length] y) { y = Tanh(x) }")
    job = Job(tmp_path, model, {"x": normal(100, 6)})
    in_pieces = m.Runnable(PLAIN.bundle, m.Session(threads=2, piece=30))
    (timing,) = job.work(m.Benchmark((in_pieces,), None, 0.01, rows_per_core=4)).timings
    assert timing.shape == "40x6" and timing.speedup


def test_a_model_runs_whole_beside_its_streams(tmp_path):
    model = parse("(float[batch, 6] x) => (float[batch, 6] y) { y = Softmax<axis = 0>(x) }")
    job, feeds = Job(tmp_path, model), {"x": normal(40, 6)}
    with contextlib.chdir(job.folder):
        loaded = Loaded(m.Runnable(PLAIN.bundle, m.Session(threads=2, piece=30)), "tensors")
        totals = [twin.run(feeds)["y"].sum() for twin in (loaded.whole(), loaded)]
    assert totals == pytest.approx([6, 12])


def test_a_batch_that_runs_in_pieces_has_a_profile(tmp_path):
    job, session = Job(tmp_path, perceptron()), asdict(m.Session(threads=2, piece=32))
    with contextlib.chdir(job.folder):
        feeds = {"features": normal(8, 32)}
        operators = profile.by_operator(PLAIN.bundle.main, session, "tensors", feeds, tmp_path)
    assert operators
