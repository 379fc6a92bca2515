"""Sharded checkpoints, and the notes on weights that a checkpoint holds and a version does not."""

import dataclasses
import os
import pickle

import pytest

from onnxd.messages import StageError
from torch_models import torch


def read(folder):
    from onnxd.worker.export.sources.checkpoint import read_checkpoint

    return read_checkpoint(folder / ".metadata")


def save_sharded(state, folder):
    import torch.distributed.checkpoint as distributed

    distributed.save(state, checkpoint_id=folder, no_dist=True)
    return pickle.loads((folder / ".metadata").read_bytes())


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_tensor_is_joined_from_the_shards_of_two_ranks(tmp_path):
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex

    whole, rest = torch.randn(4, 3), {"optimizer": {"moment": torch.ones(2)}, "step": 7}
    index = save_sharded({"model": {"a.weight": whole[:2].clone()}, **rest}, tmp_path)
    second = save_sharded({"model": {"a.weight": whole[2:].clone()}}, tmp_path / "other")
    (tmp_path / "other/__0_0.distcp").rename(tmp_path / "__1_0.distcp")
    entry, (location,) = index.state_dict_metadata["model.a.weight"], second.storage_data.values()
    entry.size = whole.shape
    entry.chunks.append(ChunkStorageMetadata(torch.Size([2, 0]), torch.Size([2, 3])))
    location = dataclasses.replace(location, relative_path="__1_0.distcp")
    index.storage_data[MetadataIndex("model.a.weight", [2, 0])] = location
    (tmp_path / ".metadata").write_bytes(pickle.dumps(index))
    checkpoint = read(tmp_path)
    assert list(checkpoint) == ["model"] and torch.equal(checkpoint["model"]["a.weight"], whole)
    (tmp_path / "__1_0.distcp").unlink()
    with pytest.raises(StageError, match=r"__1_0\.distcp is missing"):
        read(tmp_path)


def test_the_index_of_the_shards_runs_no_code(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (tmp_path / ".metadata").write_bytes(pickle.dumps(MakesFolder()))
    with pytest.raises(StageError, match="distcp checkpoint"):
        read(tmp_path)
    assert not (tmp_path / "made").exists()


def test_every_other_set_of_weights_is_named():
    from onnxd.worker.export.sources.leftovers import unused_weights_notes

    state = {"a.weight": torch.ones(2, 2)}

    def notes(**others):
        checkpoint = {"model": state, "loss": torch.tensor(0.1), **others}
        return " ".join(unused_weights_notes(checkpoint, "model", ["model", "ema"]))

    assert notes(optimizer={"state": {0: state}}, losses=[torch.tensor(1.0)]) == ""
    assert 'weights = "ema" chooses them' in notes(ema=state)
    assert '"ema.shadow_params" were not used' in notes(ema={"shadow_params": [*state.values()]})
    assert '"callbacks.EMACallback" were not used' in notes(callbacks={"EMACallback": state})
    assert "left out: mean, head" in notes(head=state, mean=torch.ones(3))
