"""With a cache that holds the model, and no network."""

import json
from unittest import mock

import huggingface_hub.constants
import pytest
from huggingface_hub.errors import GatedRepoError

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


def cache_model(tmp_path, name, reference, commit, files):
    repository = tmp_path / f"cache/models--org--{name}"
    paths = {repository / "snapshots" / commit / file: text for file, text in files.items()}
    for path, text in (paths | {repository / "refs" / reference: commit}).items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def test_shards_are_those_that_the_index_names(tmp_path):
    shard = "model.safetensors-00001-of-00001.safetensors"
    files = {"model.safetensors.index.json": json.dumps({"weight_map": {"a": shard}}), shard: ""}
    cache_model(tmp_path, "big", "main", COMMIT, files | {"pytorch_model.bin.index.json": "{}"})
    folder, _ = download("hf://org/big", tmp_path)
    assert {path.name for path in folder.iterdir()} == set(files)


def test_an_adapters_base_is_taken_at_its_revision(tmp_path):
    config = json.dumps({"base_model_name_or_path": "org/net", "revision": "v2"})
    files = {"adapter_config.json": config, "adapter_model.safetensors": ""}
    cache_model(tmp_path, "tuned", "main", "b2" * 20, files)
    folder, origin = download("hf://org/tuned", tmp_path)
    assert origin == f"org/tuned@{'b2' * 20}+org/net@{COMMIT}"
    assert (folder / "base/pytorch_model.bin").exists()


def test_a_gated_model_says_to_ask_for_access(tmp_path, monkeypatch):
    def refuse(*_, **__):
        message = "403 Client Error.\n\nAccess to model org/net is restricted."
        raise GatedRepoError(message, response=mock.MagicMock(headers={}))

    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse)
    with pytest.raises(StageError, match="is restricted") as refusal:
        download("hf://org/net", tmp_path)
    assert "Ask for access" in refusal.value.failure.hint
