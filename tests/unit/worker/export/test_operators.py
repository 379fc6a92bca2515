"""Each translation against PyTorch's own operator, on seeded inputs with zeros and repeats."""

import pytest

from torch_models import torch


def calls():
    functional, size = torch.nn.functional, int(torch.randint(5, 12, ()))
    x, y = torch.randint(-2, 3, (2, size, 3)).float().unbind()
    index, signal = torch.randint(size - 1, (size,)), torch.randn(2, 40 * size)
    window, matrix = torch.hann_window(32), torch.randn(2, 4, 4) + 3 * torch.eye(4).flip(0)
    spectrum = torch.stft(signal, 32, 8, window=window, return_complex=True)
    yield lambda: torch.atan2(x, y)
    yield lambda: x.index_add(0, index, y, alpha=2)
    yield lambda: torch.linalg.inv(matrix)
    yield lambda: torch.bucketize(x, torch.tensor([-1.0, 0, 2]), right=size % 2 == 0)
    yield lambda: torch.stft(signal, 32, 8, window=window, return_complex=True)
    yield lambda: torch.istft(spectrum, 32, 8, window=window)
    for pool in (functional.adaptive_avg_pool2d, functional.adaptive_max_pool2d):
        yield lambda pool=pool: pool(x[None], (4, 2))
    for how in ("mean", "amax", "sum"):
        places, bags = index[:, None].expand_as(x), torch.tensor([0, 2, 2])
        yield lambda a=(0, places, y, how): x.scatter_reduce(*a, include_self=size % 2 == 0)
        yield lambda b=bags, m=how: functional.embedding_bag(index, x, b, mode=m.removeprefix("a"))


@pytest.mark.parametrize("seed", range(8))
def test_translations_give_pytorchs_answers(seed):
    from onnxd.worker.export.torch.operators import Translating

    torch.manual_seed(seed)
    for call in calls():
        with Translating():
            actual = call()
        torch.testing.assert_close(actual, call(), atol=1e-4, rtol=1e-4)
