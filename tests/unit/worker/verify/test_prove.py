import onnx
import pytest
from onnx.numpy_helper import to_array

from jobs import Job
from models import perceptron
from onnxd.messages import QUANTIZED_TOLERANCE, VERSION, Prove, Session, StageError, Tolerance

EXACT = Tolerance(1e-4)


def test_the_last_proof_refuses_a_file_that_is_not_the_model(tmp_path):
    job = Job(tmp_path, perceptron(), effort="quick")
    job.optimize()
    request = Prove("cpu", Session(), EXACT, EXACT)
    assert set(job.work(request).errors) == {"1x32", "3x32"}
    onnx.save(perceptron(seed=3), job.folder / VERSION / "cpu/model.onnx")
    with pytest.raises(StageError, match="differs from the source"):
        job.work(request)


def test_an_ort_file_must_match_its_onnx_however_loose_the_tolerance(tmp_path):
    job = Job(tmp_path, perceptron(), effort="quick")
    job.optimize()
    near = perceptron()
    near.graph.initializer[1].raw_data = (to_array(near.graph.initializer[1]) * 1.05).tobytes()
    onnx.save(near, job.folder / VERSION / "cpu/model.onnx")
    with pytest.raises(StageError, match=r"model.ort differs from model.onnx"):
        job.work(Prove("cpu", Session(), QUANTIZED_TOLERANCE, EXACT))


def test_the_last_proof_goes_through_the_method(tmp_path):
    job = Job(tmp_path, perceptron(), effort="quick", task="classify")
    job.optimize()
    script = job.folder / VERSION / "onnxd_runtime/classify.py"
    script.write_text(script.read_text().replace("order = -scores", "order = +scores"))
    with pytest.raises(StageError, match="reads another answer"):
        job.work(Prove("cpu", Session(), EXACT, EXACT))
