import onnx
import pytest

from jobs import Job
from models import perceptron
from onnxd.messages import VERSION, Prove, Session, StageError


def test_the_last_proof_refuses_a_file_that_is_not_the_model(tmp_path):
    job = Job(tmp_path, perceptron(), effort="quick")
    job.optimize()
    request = Prove("cpu", Session(), 1e-4)
    assert set(job.work(request).errors) == {"1x32", "3x32"}
    onnx.save(perceptron(seed=3), job.folder / VERSION / "cpu/model.onnx")
    with pytest.raises(StageError, match="differs from the source"):
        job.work(request)
