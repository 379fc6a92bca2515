"""The gate's reference gives each sample its own answer, and computes it only once."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from models import parse, run
from onnxd.messages import Bundle, Evaluate, Runnable, Session
from onnxd.worker.evaluate import load_candidate, paired_outputs
from onnxd.worker.samples.batches import Batch, write_batch
from sites import normal

pytestmark = pytest.mark.usefixtures("job_folder")

X = normal(12, 6)
BY_ROW = parse("(float[n, m] x) => (float[n, m] y, float[n, m] z) { y = Softmax(x)  z = Neg(x) }")
ACROSS_ROWS = parse(
    "(float[n, m] x) => (float[n, m] y, float[n, m] z) { y = Softmax<axis = 0>(x)  z = Neg(x) }"
)


def saved(model, folder):
    Path(folder).mkdir()
    onnx.save(model, f"{folder}/model.onnx")
    return Runnable(Bundle(folder), Session())


def judge_small_then_large(model, large, has_independent_rows, reference_runs_again=True):
    candidate, reference = saved(model, "candidate"), saved(model, "reference")
    for split, batches in {"judge": np.split(X, [1, 4, 8]), "wide": large}.items():
        for index, x in enumerate(batches):
            write_batch(split, index, Batch({"x": x}, None, len(x)))
        if split == "wide" and not reference_runs_again:
            reference = Runnable(reference.bundle, Session(libraries=("absent.so",)))
        request = Evaluate(
            candidate, reference, split=split, has_independent_rows=has_independent_rows
        )
        paired = list(paired_outputs(request, load_candidate(request, "tensors"), "tensors"))
        for x, (_, expected, _) in zip(batches, paired, strict=True):
            for found, wanted in zip(expected.values(), run(model, x=x), strict=True):
                np.testing.assert_allclose(found, wanted, rtol=1e-5, strict=True)


@pytest.mark.parametrize("seed", range(3))
def test_large_batches_take_their_rows_from_the_small_ones(seed):
    large = np.split(np.random.default_rng(seed).permutation(X), 2)
    judge_small_then_large(BY_ROW, large, has_independent_rows=True, reference_runs_again=False)


def test_a_row_with_more_padding_runs_again():
    padded = np.pad(X[6:], [(0, 0), (0, 2)])
    judge_small_then_large(BY_ROW, [X[:6], padded], has_independent_rows=True)


def test_rows_that_depend_on_their_batch_run_again():
    judge_small_then_large(ACROSS_ROWS, np.split(X, 2), has_independent_rows=False)
