"""With a cache that holds the model, and no network."""

import huggingface_hub.constants
import pytest

from onnxd.cli.hub import download
from onnxd.messages import StageError

COMMIT = "a1" * 20


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    repository = tmp_path / "cache/models--org--net"
    names = ("config.json", "1_Pooling/config.json", "pytorch_model.bin", "onnx/model.onnx", "a.py")
    for path in (repository / "refs/v2", *(repository / "snapshots" / COMMIT / n for n in names)):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(COMMIT)


def test_a_revision_gives_its_commit_and_one_set_of_weights(tmp_path):
    folder, origin = download("hf://org/net@v2", tmp_path)
    files = sorted(str(path.relative_to(folder)) for path in folder.rglob("*.*"))
    assert (folder.name, origin) == ("net", f"org/net@{COMMIT}")
    assert files == ["1_Pooling/config.json", "config.json", "pytorch_model.bin"]


@pytest.mark.parametrize(("address", "words"), [("org/other", "downloaded"), ("../x", "names no")])
def test_a_wrong_address_names_the_cause(tmp_path, address, words):
    with pytest.raises(StageError, match=words):
        download(f"hf://{address}", tmp_path)
