"""A version's code: what is copied, and the check that it is what was proven."""

from pathlib import Path

import pytest

from jobs import Job
from models import perceptron, publish
from onnxd import runtime
from onnxd.files import file_digest
from onnxd.messages import VERSION, Session, StageError
from onnxd.outbox.proven import require_proven
from onnxd.outbox.run_py import write_code
from sites import run_python

IMPORTED = """
import os, runpy, sys
def record(event, arguments):
    if event == "exec" and "onnxd" in (name := arguments[0].co_filename):
        print(os.path.relpath(name, {folder!r}))
sys.addaudithook(record)
runpy.run_path({folder!r} + "/run.py")["load"]("cpu")
"""


def test_the_modules_are_copied_unchanged_over_whatever_a_worker_left(tmp_path):
    (tmp_path / "run.py").mkdir()
    (tmp_path / "onnxd_runtime/__pycache__").mkdir(parents=True)
    (tmp_path / "onnxd_runtime/tensors.py").write_text("planted")
    write_code(tmp_path)
    sources = {path.name: path.read_bytes() for path in Path(runtime.__path__[0]).glob("*.py")}
    assert (tmp_path / "run.py").read_bytes() == sources.pop("run.py")
    assert {path.name: path.read_bytes() for path in tmp_path.glob("onnxd_runtime/*")} == sources


@pytest.mark.parametrize(
    ("provider", "wanted"), [("CPU", set()), ("CUDA", {"cuda"}), ("Tensorrt", {"cuda", "tensorrt"})]
)
def test_a_version_imports_only_its_own_code_for_its_task_and_providers(tmp_path, provider, wanted):
    task = {"name": "classify", "serving": {"outputs": ["logits"]}}
    publish(tmp_path, task=task, cpu=Session(), other=Session(f"{provider}ExecutionProvider"))
    files = [Path(line) for line in run_python(IMPORTED.format(folder=str(tmp_path)))]
    assert {str(file.parent) for file in files} <= {".", "onnxd_runtime"}
    subjects = {file.stem.partition("_")[0] for file in files}
    assert subjects & {"classify", "embed", "cuda", "tensorrt"} == {"classify", *wanted}


@pytest.mark.parametrize(
    ("file", "named"),
    [
        ("cpu/model.onnx", "cpu/model.onnx"),
        ("cpu/model.onnx.data", "cpu/model.onnx.data"),
        ("portable/tokenizer.json", "portable/tokenizer.json"),
        ("run.py", "run.py"),
        ("onnxd_runtime/session.py", "onnxd_runtime"),
    ],
)
def test_a_file_that_changes_or_appears_after_the_proof_is_onnxds_fault(tmp_path, file, named):
    job = Job(tmp_path, perceptron(), effort="quick")
    job.optimize()
    folder = job.folder / VERSION
    files = (path for path in folder.rglob("*") if path.is_file())
    digests = {str(path.relative_to(folder)): file_digest(path) for path in files}
    require_proven(job.optimized.artifacts, digests)
    with pytest.raises(StageError, match=f"fault in onnxd, not in the drop: {named} changed"):
        require_proven(job.optimized.artifacts, digests | {file: "0" * 64})
