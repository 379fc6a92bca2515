import tarfile
from dataclasses import replace

import pytest

from onnxd.messages import ChosenTask, Session
from onnxd.outbox.manifest import read_manifest
from onnxd.outbox.requirements import write_requirements
from releases.record import HERE

CUDA, TENSORRT = "CUDAExecutionProvider", "TensorrtExecutionProvider"


@pytest.mark.parametrize(
    ("session", "takes", "expected"),
    [
        (Session(), "prompt", "onnxruntime>=1.30 tokenizers<1 jinja2>=3.1.6"),
        (Session(), "text", "onnxruntime>=1.30 tokenizers<1"),
        (Session(), "text template", "onnxruntime>=1.30 tokenizers<1 jinja2>=3.1.6"),
        (Session(requires={"min_onnxruntime": "1.31"}), "rows", "onnxruntime>=1.31"),
        (Session(CUDA), "rows", "onnxruntime-gpu[cuda,cudnn]>=1.30"),
        (
            Session(TENSORRT, requires={"onnxruntime": "1.30.1", "tensorrt": 101401}),
            "rows",
            "onnxruntime-gpu[cuda,cudnn]==1.30.1 tensorrt-cu13-libs==10.14.1.*",
        ),
    ],
)
def test_a_version_lists_all_that_it_loads(tmp_path, session, takes, expected):
    with tarfile.open(HERE / "0.2.0.tar.xz") as archive:
        archive.extract("./outbox/net/1/manifest.json", tmp_path, filter="data")
    manifest = read_manifest(tmp_path / "outbox/net/1")
    kind, *other_keys = takes.split()
    manifest = replace(
        manifest,
        task=ChosenTask("any", "", {"input": kind} | dict.fromkeys(other_keys)),
        provider_versions={"any": {"onnxruntime": "1.30.1"}},
        artifacts=manifest.artifacts | {"any": replace(manifest.artifacts["cpu"], session=session)},
    )
    write_requirements(tmp_path, manifest)
    assert (tmp_path / "requirements.txt").read_text().split() == ["numpy", *expected.split()]
