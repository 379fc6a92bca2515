import random

import pytest

from onnxd.messages import Sensitivity
from onnxd.search.layer_choice import float_layers


def test_a_layer_that_was_never_quantized_is_not_chosen():
    assert float_layers(Sensitivity((9, 9, 1, 0), (0.1, 0.8, 0.1, 0), 4), 0.7, at_least=1) == [0, 1]


def test_float32_convolutions_come_in_runs_and_products_one_by_one():
    errors = (40, 1, 1, 20, 1, 1, 1, 1, 1, 1, *[0.5] * 30)
    assert float_layers(Sensitivity(errors, (0.025,) * 40, 40), 0.6, at_least=1) == [0, 3]
    assert float_layers(Sensitivity(errors, (0.025,) * 40, 0), 0.6, at_least=1) == [0, 1, 2, 3]


@pytest.mark.parametrize("seed", range(20))
def test_the_choice_leaves_no_more_error_than_was_asked_for(seed):
    rng = random.Random(seed)
    errors, shares = ([rng.expovariate(1) ** 3 for _ in range(12)] for _ in range(2))
    share, count = rng.uniform(0.2, 0.9), rng.randrange(4)
    kept = float_layers(Sensitivity(errors, shares, rng.randrange(13)), share, count)
    left = sum(error for index, error in enumerate(errors) if index not in kept)
    assert left <= sum(errors) * share**2 and count <= len(kept) == len(set(kept))
