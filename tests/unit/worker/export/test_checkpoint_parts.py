"""Sharded checkpoints, and the notes on weights that a checkpoint holds and a version does not."""

import argparse
import dataclasses
import os
import pickle
import sys
import types
from pathlib import Path

import pytest

from onnxd.messages import SNAPSHOT, Drop, Preprocess, ShapeRange, StageError
from sites import assert_close
from torch_models import bert, definition, drop, torch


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


def test_an_averaged_model_alone_gets_no_note_on_unused_weights():
    from onnxd.worker.export.sources.weights import load_strictly

    state = torch.optim.swa_utils.AveragedModel(torch.nn.Linear(2, 2)).state_dict()
    assert load_strictly(torch.nn.Linear(2, 2), {"": state}, "swa.pt") == ("", [])


def request_for(architecture, definition=None, **others):
    usual = {"code": "refuse", "task": "auto", "shapes": {}, "preprocess": Preprocess()}
    return types.SimpleNamespace(
        **dict.fromkeys(["weights", "opset", "trained"]),
        drop=Drop("net", "net.pth", "file", definition=definition),
        architecture=architecture,
        **usual | others,
    )


def test_a_checkpoint_of_timms_trainer_keeps_its_pooling_and_images(job_folder):
    import timm

    from onnxd.worker.export.sources.checkpoint import open_checkpoint

    model = timm.create_model("test_resnet", global_pool="max", act_layer="gelu").eval()
    run = argparse.Namespace(gp="max", img_size=96, mean=[0.25] * 3, std=None, interpolation="")
    run.model_kwargs = {"act_layer": "gelu"}
    checkpoint = {"arch": "test_resnet", "args": run, "state_dict": model.state_dict()}
    torch.save(checkpoint, path := Path(SNAPSHOT, "net.pth"))
    request = request_for("timm:test_resnet")
    source = open_checkpoint(request, path)
    (images,) = source.flat.inputs.values()
    assert images.shape[1:] == (3, 96, 96)
    assert list(source.hints.image_defaults["mean"]) == [0.25] * 3
    assert_close(source.run(source.hints.examples)["output"], model(images).detach())
    request.architecture = "timm:test_vit"
    with pytest.raises(StageError, match=r"trained as timm:test_resnet"):
        open_checkpoint(request, path)


@pytest.mark.parametrize(
    ("name", "settings"),
    [("test_efficientnet", {"bn_eps": 0.1}), ("vit_small_patch14_dinov2", {"num_classes": 3})],
)
def test_a_checkpoint_of_timms_trainer_keeps_its_epsilon_and_added_head(job_folder, name, settings):
    import timm

    from onnxd.worker.export.sources import open_source

    small = {"depth": 1, "img_size": 28} if name.startswith("vit") else {}
    model = timm.create_model(name, **small, **settings).eval()
    run = argparse.Namespace(model_kwargs=small, **settings)
    torch.save({"arch": name, "args": run, "state_dict": model.state_dict()}, f"{SNAPSHOT}/net.pth")
    source = open_source(request_for(f"timm:{name}"))
    assert_close(
        source.run(source.hints.examples)["output"], model(*source.flat.inputs.values()).detach()
    )


def test_the_tag_that_timms_trainer_recorded_is_kept():
    from onnxd.worker.export.sources.presets import timm_architecture

    checkpoint = {"arch": "resnet50.tv_in1k", "args": {}}
    assert timm_architecture("timm:resnet50", checkpoint, "") == "timm:resnet50.tv_in1k"
    assert timm_architecture("timm:resnet50.a1_in1k", checkpoint, "") == "timm:resnet50.a1_in1k"


def test_a_checkpoint_of_torchvisions_trainer_keeps_its_images(job_folder):
    from PIL import Image
    from torchvision import models, transforms

    from onnxd.worker.export.sources import open_source

    sizes = {"val_resize_size": 80, "val_crop_size": 64, "interpolation": "bicubic"}
    run = argparse.Namespace(model="squeezenet1_1", **sizes)
    torch.save({"model": models.squeezenet1_1().state_dict(), "args": run}, f"{SNAPSHOT}/net.pth")
    hints = open_source(request_for("torchvision:squeezenet1_1")).hints
    kept = [hints.image_defaults[key] for key in ("resize", "crop", "interpolation")]
    assert kept == [(80,), (64, 64), "bicubic"]
    image = Image.effect_noise((120, 90), 60).convert("RGB")
    cut = transforms.CenterCrop(64)(transforms.Resize(80, Image.BICUBIC)(image))
    normalize = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    assert torch.allclose(hints.image_transform(image), normalize(transforms.ToTensor()(cut)))
    with pytest.raises(StageError, match="trained as torchvision:squeezenet1_1"):
        open_source(request_for("torchvision:squeezenet1_0"))


def test_a_definition_beside_an_architecture_must_give_its_answers(job_folder):
    import timm

    from onnxd.worker.export.sources import open_source

    def opened(model, code="trust"):
        Path(SNAPSHOT, "net.py").write_text(f"import timm\ndef build_model(): return {model}")
        return open_source(request_for("timm:test_resnet", "net.py", code=code))

    torch.save(timm.create_model("test_resnet").state_dict(), f"{SNAPSHOT}/net.pth")
    for harmless in ("test_resnet", "test_vit"):  # The second is for other weights.
        assert opened(f"timm.create_model({harmless!r})").hints.image_defaults
    other = "timm.create_model('test_resnet', global_pool='max')"
    with pytest.raises(StageError, match="make different models"):
        opened(other)
    with pytest.raises(StageError, match="can run code"):
        opened(other, "refuse")


def test_a_whole_model_does_not_lose_its_architectures_colours_in_silence(job_folder):
    from onnxd.worker.export.sources import open_source

    def opened(**steps):
        shapes = {"input": ShapeRange(*[(1, 3, 8, 8)] * 3)}
        settings = {"preprocess": Preprocess(**steps), "shapes": shapes, "code": "trust"}
        return open_source(request_for("torchvision:resnet18", **settings))

    torch.save(torch.nn.Conv2d(3, 2, 1), f"{SNAPSHOT}/net.pth")
    with pytest.raises(StageError, match="gets no mean and std"):
        opened(resize=(8,))
    assert opened(resize=(8,), mean=(0.5,), std=(0.5,)).format == "pickled module"


def test_a_definition_does_not_lose_the_colours_of_timms_config_in_silence(job_folder):
    from onnxd.worker.export.sources import open_source
    from onnxd.worker.samples.context import gather_assets

    def opened(**steps):
        return open_source(
            request_for(None, "net.py", preprocess=Preprocess(**steps), code="trust")
        )

    source = definition("self.layers = nn.Conv2d(3, 2, 1)", example="(torch.rand(2, 3, 8, 8),)")
    drop(Path(SNAPSHOT, "net.pth"), source)
    Path(SNAPSHOT, "config.json").write_text('{"pretrained_cfg": {"mean": [0.5], "std": [0.5]}}')
    gather_assets(["config.json"])
    with pytest.raises(StageError, match="no mean and std from timm's config"):
        opened(resize=(8,))
    assert opened(resize=(8,), mean=(0,), std=(1,)).format == "state dict"


@pytest.mark.filterwarnings("ignore:Environment variable TORCH_FORCE")
def test_a_lightning_class_is_built_with_its_checkpoints_hyperparameters(job_folder, monkeypatch):
    from onnxd.worker.export.sources import open_source

    class Net(torch.nn.Sequential):
        def __init__(self, slope=0.0):
            super().__init__(torch.nn.Linear(4, 4), torch.nn.LeakyReLU(slope))

        @classmethod
        def load_from_checkpoint(cls, path, map_location, strict):
            return cls(**vars(torch.load(path, map_location)["hyper_parameters"]))

    monkeypatch.setitem(sys.modules, "mine", types.SimpleNamespace(Net=Net))
    model, x = Net(0.5), torch.randn(8, 4)
    saved = {"state_dict": model.state_dict(), "hyper_parameters": argparse.Namespace(slope=0.5)}
    torch.save(saved, f"{SNAPSHOT}/net.pth")
    shapes = {"input": ShapeRange(*[(8, 4)] * 3)}
    source = open_source(request_for("mine:Net", code="trust", shapes=shapes))
    assert_close(source.run({"input": x.numpy()})["output"], model(x).detach())


def test_averaged_weights_are_taken_from_a_wrapper_that_holds_both():
    from onnxd.worker.export.sources.weights import choose

    both = {"online_model.weight": torch.zeros(1), "ema_model.weight": torch.ones(1)}
    (state,) = choose({"ema": both | {"step": torch.ones(1)}}, "ema", "net.pth").values()
    assert list(state) == ["ema_model.weight"]


def test_weights_that_a_drop_lacks_are_not_replaced_by_others(job_folder):
    from onnxd.worker.export.sources import open_source
    from onnxd.worker.export.sources.pretrained import open_pretrained

    layer, request = torch.nn.Linear(2, 2), request_for(None)
    torch.save({"model": layer, "model_ema": layer}, f"{SNAPSHOT}/net.pth")
    request.weights = "ema"
    with pytest.raises(StageError, match="it has 'model', 'model_ema'"):
        open_source(request)
    bert(folder := Path(SNAPSHOT, "net"))
    with pytest.raises(StageError, match='nothing under weights = "ema"'):
        open_pretrained(request, folder)
