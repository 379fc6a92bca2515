"""The confidence bounds, against scipy and against how often they hold."""

import numpy as np
import pytest
from scipy import stats

from onnxd.worker.evaluate import bounds


@pytest.mark.parametrize(("changed", "samples"), [(0, 299), (1, 473), (2, 628), (3, 773)])
def test_the_fewest_samples_that_prove_one_percent(changed, samples):
    assert bounds.of_share(changed, samples)[1] <= 0.01 < bounds.of_share(changed, samples - 1)[1]


@pytest.mark.parametrize(("hits", "count"), [(1, 2), (3, 10), (0, 7), (7, 7), (9_990, 10_000)])
def test_a_share_has_the_exact_bounds(hits, count):
    expected = stats.binomtest(hits, count).proportion_ci(0.9)
    assert bounds.of_share(hits, count) == pytest.approx(tuple(expected), abs=1e-5)


@pytest.mark.parametrize("count", [2, 3, 4, 10, 100])
def test_a_mean_has_students_bounds(count):
    values = np.random.default_rng(count).normal(size=count)
    expected = stats.t.interval(0.9, count - 1, values.mean(), stats.sem(values))
    assert bounds.of_ratio(values, np.ones(count)) == pytest.approx(expected, rel=0.03)


def test_tokens_that_err_together_count_as_their_sample():
    """A tenth of the prompts have all the errors. Counting tokens would hold a third less often."""
    rng, tokens, held = np.random.default_rng(0), np.full(100, 64.0), 0
    for _ in range(300):
        errors = rng.binomial(64, np.where(rng.random(100) < 0.1, 0.5, 0))
        held += bounds.of_pooled_share(errors, tokens)[1] >= 0.05
    assert held >= 0.93 * 300


def test_the_jackknife_of_a_mean_is_the_usual_bound():
    values = np.random.default_rng(0).normal(size=10)
    found = bounds.by_jackknife(values.mean(), list(values), np.mean)
    assert found == pytest.approx(bounds.of_ratio(values, np.ones(10)))
