import pytest

from onnxd.versions.regression import is_loss


@pytest.mark.parametrize(
    ("lost", "won", "real"),
    [(0, 0, False), (6, 0, False), (7, 0, True), (30, 20, False), (900, 700, True)],
)
def test_only_a_lopsided_count_is_a_loss(lost, won, real):
    assert is_loss(lost, won) == real
