"""A fault of onnxd's is called one, and a fault of the drop is not."""

import onnx
import pytest

from jobs import Job
from models import perceptron
from onnxd.messages import StageError, public
from onnxd.worker.errors import brief, is_own_fault, listed, reason_to_withhold
from onnxd.worker.export import outputs
from sites import normal


def error_of(call):
    with pytest.raises(Exception) as raised:
        call()
    return raised.value


def test_a_slip_in_onnxds_code_is_told_from_a_librarys_refusal():
    slip = error_of(lambda: listed(None))
    refusal = error_of(lambda: onnx.helper.make_attribute("name", object()))
    assert isinstance(slip, TypeError) and isinstance(refusal, TypeError)
    assert is_own_fault(slip) and not is_own_fault(refusal)
    assert reason_to_withhold(slip) == f"a fault in onnxd, not in the drop ({brief(slip)})"


def test_a_slip_during_the_export_is_not_blamed_on_the_model(tmp_path, monkeypatch):
    monkeypatch.setattr(outputs, "random_outputs", None)
    with pytest.raises(StageError) as raised:
        Job(tmp_path, perceptron(), {"features": normal(9, 32)})
    failure = raised.value.failure
    assert failure.kind == "unexpected" and "bug report" in failure.hint
    assert public(failure.message).startswith(
        "This is a fault in onnxd, not in the drop: TypeError"
    )
