"""The inputs that are timed. Made-up ones may set off rechecks that real rows do not."""

import contextlib

import numpy as np
import pytest

from jobs import Job
from models import parse
from onnxd.worker.reference.probes import Reference
from onnxd.worker.samples.batches import read_batches
from sites import normal

MODEL = parse(
    "(float[batch, length, 8] x) => (float[batch, length, 4] y) { y = MatMul(x, w) }",
    w=normal(8, 4),
)
SAMPLES = normal(300, 6, 8, seed=3)


def timed_inputs(root, **options):
    """The batches that are timed, and the one that is profiled."""
    with contextlib.chdir(Job(root, MODEL, {"x": SAMPLES}, **options).folder):
        batches = [batch.feeds["x"] for batch in read_batches("timed")]
        return batches, Reference.load().timed()[0].feeds["x"]


def are_samples(batch):
    return {row.tobytes() for row in batch} <= {row.tobytes() for row in SAMPLES}


@pytest.mark.parametrize(("rows", "count"), [(1, 128), (4, 8), (64, 1), (200, 1)])
def test_samples_are_timed_in_batches_of_the_opt_shape(tmp_path, rows, count):
    batches, profiled = timed_inputs(tmp_path, shapes={"x": [rows, 6, 8]})
    assert len(batches) == count
    assert all(batch.shape == (rows, 6, 8) and are_samples(batch) for batch in [*batches, profiled])


def test_samples_of_another_size_are_repeated_to_the_opt_shape(tmp_path):
    batches, profiled = timed_inputs(tmp_path, shapes={"x": [4, 20, 8]})
    assert len(batches) == 2
    for batch in [*batches, profiled]:
        assert batch.shape == (4, 20, 8)
        assert are_samples(batch[:, :6]) and are_samples(batch[:, 12:18])


def test_the_padding_of_a_sample_is_not_repeated(tmp_path):
    model = parse(
        """(float[batch, length] x, float[batch, length] attention_mask) => (float[batch, length] y)
        { y = Mul(x, attention_mask) }"""
    )
    samples = {
        "x": normal(300, 6),
        "attention_mask": np.tile(np.float32([1, 1, 1, 1, 0, 0]), (300, 1)),
    }
    with contextlib.chdir(Job(tmp_path, model, samples, shapes={"x": [1, 20]}).folder):
        masks = np.concatenate([batch.feeds["attention_mask"] for batch in read_batches("timed")])
    assert masks.shape == (32, 20) and masks.all()


def test_samples_that_are_invalid_at_the_opt_shape_are_not_timed(tmp_path):
    model = parse(
        """(float[batch, length] x, int64[batch, 1] place) => (float[batch, 1] y) {
        y = GatherElements<axis=1>(x, place) }"""
    )
    samples = {"x": normal(300, 6), "place": np.arange(300)[:, None] % 6}
    with contextlib.chdir(Job(tmp_path, model, samples, shapes={"x": [1, 3]}).folder):
        assert not list(read_batches("timed"))
        assert Reference.load().timed()[0].feeds["x"].shape == (1, 3)


def test_without_shapes_samples_are_timed_one_at_a_time(tmp_path):
    batches, _ = timed_inputs(tmp_path)
    assert len(batches) == 128
    assert all(len(batch) == 1 and are_samples(batch) for batch in batches)
