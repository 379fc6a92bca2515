"""Folders of timm models, as timm and transformers save them. They are opened, and not exported."""

import json
import types
from pathlib import Path

import pytest
from PIL import Image

from onnxd.messages import SNAPSHOT, Drop, Preprocess
from onnxd.worker.samples.context import gather_assets
from onnxd.worker.samples.labels import class_names
from sites import assert_close

pytestmark = pytest.mark.usefixtures("job_folder")
FOLDER = Path(SNAPSHOT, "net")


def opened():
    from onnxd.worker.export.sources.pretrained import open_pretrained

    gather_assets(["net/config.json"])
    request = types.SimpleNamespace(
        **dict.fromkeys(["weights", "opset"]),
        drop=Drop("net", "net", "pretrained"),
        task="auto",
        code="refuse",
        shapes={},
        preprocess=Preprocess(),
    )
    return open_pretrained(request, FOLDER)


def saved_and_loaded(model, **settings):
    import timm

    timm.models.save_for_hf(model, FOLDER, safe_serialization=True, **settings)
    return timm.create_model(f"local-dir:{FOLDER}", pretrained=True).eval()


def test_a_transformer_for_any_size_gets_the_size_that_its_folder_names():
    import timm

    sizes = {"input_size": (3, 96, 96), "fixed_input_size": False}
    built = timm.create_model("test_vit", dynamic_img_size=True, pretrained_cfg_overlay=sizes)
    model, source = saved_and_loaded(built), opened()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    pixels = transform(Image.effect_noise((120, 90), 60).convert("RGB"))[None]
    assert source.hints.image_defaults["crop"] == pixels.shape[2:] == (96, 96)
    assert_close(source.run({"x": pixels.numpy()})["output"], model(pixels).detach())


def test_a_folder_that_was_saved_again_keeps_its_labels():
    import timm

    names = ["cat", "dog"]
    model = timm.create_model("test_resnet", num_classes=2)
    saved_and_loaded(saved_and_loaded(model, model_config={"label_names": names}))
    assert class_names(opened().hints.label_names) == names
    config = json.loads((FOLDER / "config.json").read_text())
    config["pretrained_cfg"]["label_names"].append("of an earlier head")
    (FOLDER / "config.json").write_text(json.dumps(config))
    assert class_names(opened().hints.label_names) == []
    config["pretrained_cfg"]["label_names"] = {"1": "dog"}
    (FOLDER / "config.json").write_text(json.dumps(config))
    assert class_names(opened().hints.label_names) == ["0", "dog"]


def test_transformers_model_args_win_over_the_pooling_of_its_base():
    import timm
    import transformers

    saved_and_loaded(timm.create_model("test_vit"))
    config = transformers.AutoConfig.from_pretrained(FOLDER, num_labels=3)
    config.model_args = {"img_size": 160, "global_pool": "avg", "fc_norm": False}
    model = transformers.AutoModelForImageClassification.from_config(config).eval()
    model.save_pretrained(FOLDER)
    source = opened()
    expected = model(*source.flat.inputs.values()).logits.detach()
    assert_close(source.run(source.hints.examples)["output"], expected)
