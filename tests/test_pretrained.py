"""Hugging Face and timm folders, with text and image samples."""

import itertools
import json
import shutil

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image

from sites import assert_close, normal
from torch_models import WORDS, bert

SMALL = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def write_photos(folder, classes):
    rng = np.random.default_rng(0)
    for name, number in itertools.product(classes, range(4)):
        (folder / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (40, 50, 3), np.uint8)).save(
            folder / name / f"{number}.JPG"
        )


@pytest.fixture(scope="module")
def done(shared_site):
    site, inbox = shared_site, shared_site.inbox
    site.configure(code="refuse", inbox='link_targets = ["cache"]')
    site.models = models = {"bert": bert(site.root / "cache")}
    (inbox / "bert/samples").mkdir(parents=True)
    for file in (site.root / "cache").iterdir():
        (inbox / "bert" / file.name).symlink_to(file)
    sentences = [
        " ".join(words) for n in (2, 3) for words in itertools.product(WORDS[5:], repeat=n)
    ]
    rows = "".join(f"{sentence};Positive\r\n" for sentence in sentences)
    (inbox / "bert/samples/reviews.csv").write_text("\ufeffText;Label\r\n\r\n" + rows)
    (inbox / "bert/onnxd.toml").write_text('effort = "standard"\nkeep = "passed"')

    shutil.copytree(site.root / "cache", inbox / "shallow")
    config = json.loads((inbox / "shallow/config.json").read_text())
    (inbox / "shallow/config.json").write_text(json.dumps(config | {"num_hidden_layers": 1}))

    llama = transformers.LlamaConfig(vocab_size=50, tie_word_embeddings=True, **SMALL)
    models["llama"] = transformers.LlamaForCausalLM(llama)
    t5 = transformers.T5Config(
        vocab_size=50, d_model=16, d_ff=32, d_kv=8, num_layers=1, num_heads=2
    )
    models["t5"] = transformers.T5ForConditionalGeneration(t5)
    vit = transformers.ViTConfig(
        image_size=32, patch_size=8, id2label={0: "cat", 1: "dog"}, **SMALL
    )
    models["vit"] = transformers.ViTForImageClassification(vit)
    for name in ("llama", "t5", "vit"):
        models[name].eval().save_pretrained(inbox / name)
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(inbox / "vit")
    write_photos(inbox / "vit/samples", ["cat", "dog"])
    models["timm"] = timm.create_model("test_resnet", num_classes=3).eval()
    timm.models.save_for_hf(models["timm"], inbox / "timm", safe_serialization=True)
    write_photos(inbox / "timm/samples", ["0", "2"])
    site.run_once()
    return site


def test_a_classifier_keeps_its_head_and_every_kept_variant_gives_its_answers(done):
    ids = torch.randint(5, 11, (3, 8))
    mask = torch.tensor([[1] * 8, [1] * 5 + [0] * 3, [0] * 2 + [1] * 6])
    feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids * 0}
    expected = done.models["bert"](**feeds).logits.detach()
    artifacts = done.manifest("bert")["artifacts"]
    assert "fused+unpacked+sliced" in [artifact["variant"] for artifact in artifacts.values()]
    for name, artifact in artifacts.items():
        answer = done.load("bert", name).run({key: value.numpy() for key, value in feeds.items()})
        lossy = "int8" in artifact["variant"] or "cuda" in name
        assert_close(answer["logits"], expected, 0.15 if lossy else 1e-4)


def test_every_attention_block_is_fused(done):
    row = done.results("bert")["fused"]
    assert (row["attention_fused"], row["attention_blocks"]) == (2, 2)
    assert not done.rows("SELECT * FROM failures WHERE model = 'bert'")


@pytest.mark.parametrize("name", ["bert", "vit", "timm"])
def test_samples_and_their_labels_are_used(done, name):
    (best,) = done.rows("SELECT * FROM best WHERE model = ? AND provider = 'cpu'", name)
    assert best["evidence"] == "real" and best["accuracy"] is not None and best["agreement"] >= 0.99


def test_generative_models_give_their_logits_and_say_that_they_have_no_cache(done):
    ids = torch.randint(0, 50, (3, 7))
    encoder = {"input_ids": ids, "attention_mask": ids * 0 + 1}
    for name, feeds in {
        "llama": encoder,
        "t5": encoder | {"decoder_input_ids": ids[:, :4]},
    }.items():
        answer = done.answer(name, **{key: value.numpy() for key, value in feeds.items()})
        assert_close(answer["logits"], done.models[name](**feeds).logits.detach())
        assert done.manifest(name)["kv_cache"] is False


def test_image_models(done):
    images = normal(3, 3, 32, 32)
    expected = done.models["vit"](torch.from_numpy(images)).logits.detach()
    assert_close(done.answer("vit", pixel_values=images)["logits"], expected)
    assert (done.version("vit") / "preprocessor_config.json").exists()
    images = normal(2, *done.manifest("timm")["inputs"][0]["shape"][1:])
    expected = done.models["timm"](torch.from_numpy(images)).detach()
    assert_close(done.answer("timm", x=images)["output"], expected)


def test_weights_that_the_configuration_leaves_out_fail(done):
    assert "unexpected: bert.encoder.layer.1" in done.failure("shallow")
