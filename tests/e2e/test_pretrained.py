"""What needs no code: Hugging Face and timm folders, and weights of a known architecture."""

import itertools
import json
import shutil
import types

import numpy as np
import pytest
from PIL import Image

from onnxd.messages import Drop, StageError
from sites import assert_close, normal
from torch_models import WORDS, bert, build, definition, drop, torch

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


def write_hub_folders(site, inbox, models):
    import timm
    import transformers

    models["bert"] = bert(site.root / "cache")
    (inbox / "bert/samples").mkdir(parents=True)
    for file in (site.root / "cache").iterdir():
        (inbox / "bert" / file.name).symlink_to(file)
    sentences = [
        " ".join(words) for n in (2, 3) for words in itertools.product(WORDS[5:], repeat=n)
    ]
    rows = "".join(f"{sentence};Positive\r\n" for sentence in sentences)
    (inbox / "bert/samples/reviews.csv").write_text("\ufeffText;Label\r\n\r\n" + rows)
    (inbox / "bert/onnxd.toml").write_text('effort = "standard"\nkeep = "passed"')

    config = json.loads((site.root / "cache/config.json").read_text())
    damaged = {
        "shallow/config.json": json.dumps(config | {"num_hidden_layers": 1}).encode(),
        "relabelled/config.json": json.dumps(config | {"id2label": {0: "a", 1: "b"}}).encode(),
        "comma/config.json": json.dumps(config).replace("}", ",}").encode(),
        "halved/model.safetensors": (site.root / "cache/model.safetensors").read_bytes()[:20_000],
    }
    for name, content in damaged.items():
        shutil.copytree(site.root / "cache", (inbox / name).parent)
        (inbox / name).write_bytes(content)

    vit = transformers.ViTConfig(
        image_size=32, patch_size=8, id2label={0: "cat", 1: "dog"}, **SMALL
    )
    models["vit"] = transformers.ViTForImageClassification(vit)
    models["vit"].eval().save_pretrained(inbox / "vit")
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(inbox / "vit")
    write_photos(inbox / "vit/samples", ["cat", "dog"])
    models["timm"] = timm.create_model("test_resnet", num_classes=3).eval()
    timm.models.save_for_hf(models["timm"], inbox / "timm", safe_serialization=True)
    write_photos(inbox / "timm/samples", ["0", "2"])
    shutil.copytree(site.root / "cache", inbox / "unweighted")
    (inbox / "unweighted/model.safetensors").unlink()


def write_checkpoints(site, inbox, models):
    import torchvision

    models["named"] = model = torchvision.models.squeezenet1_1(num_classes=7).eval()
    for name in ("named", "factory"):
        torch.save({"model_state_dict": model.state_dict(), "epoch": 3}, inbox / f"{name}.pt")
    (inbox / "named.toml").write_text('architecture = "torchvision:squeezenet1_1"')
    (inbox / "factory.toml").write_text('architecture = "torchvision.models:squeezenet1_1"')

    class Trap:
        def __reduce__(self):
            return open, (str(site.root / "ran"), "w")

    torch.save({"model": build(definition()).state_dict(), "trap": Trap()}, inbox / "undefined.pt")
    (inbox / "cut-checkpoint.pt").write_bytes((inbox / "undefined.pt").read_bytes()[:2000])
    trap = f"open({str(site.root / 'ran')!r}, 'w')\n"
    drop(inbox / "defined.pt", definition())
    (inbox / "defined.py").write_text(trap + definition())
    torch.jit.trace(torch.nn.Linear(2, 2), torch.ones(2)).save(inbox / "scripted.pt")


@pytest.fixture(scope="module")
def done(shared_site):
    site, inbox = shared_site, shared_site.inbox
    site.configure(code="refuse", settle=2, grace=2, inbox='link_targets = ["cache"]')
    site.models = {}
    write_hub_folders(site, inbox, site.models)
    write_checkpoints(site, inbox, site.models)
    with site.daemon():
        site.models["sharded"] = bert(inbox / "sharded", max_shard_size="20KB")
        site.before = {path: path.lstat().st_ctime_ns for path in inbox.rglob("*")}
        site.wait_until_done(15)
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


def test_image_models(done):
    images = normal(3, 3, 32, 32)
    expected = done.models["vit"](torch.from_numpy(images)).logits.detach()
    assert_close(done.answer("vit", pixel_values=images)["logits"], expected)
    assert (done.version("vit") / "preprocessor_config.json").exists()
    images = normal(2, *done.manifest("timm")["inputs"][0]["shape"][1:])
    expected = done.models["timm"](torch.from_numpy(images)).detach()
    assert_close(done.answer("timm", x=images)["output"], expected)


def test_save_pretrained_into_a_watched_inbox_makes_one_job_and_is_not_changed(done):
    assert [state for model, state in done.jobs() if model == "sharded"] == ["succeeded"]
    assert done.before == {path: path.lstat().st_ctime_ns for path in done.inbox.rglob("*")}
    assert (done.version("sharded") / "tokenizer.json").exists()
    ids = torch.randint(0, 11, (5, 9))
    feeds = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids % 2}
    answer = done.answer("sharded", **{name: tensor.numpy() for name, tensor in feeds.items()})
    assert_close(answer["logits"], done.models["sharded"](**feeds).logits.detach())


def test_an_architecture_stands_in_for_a_definition(done):
    images = normal(2, 3, 224, 224)
    expected = done.models["named"](torch.from_numpy(images)).detach()
    assert_close(done.answer("named", x=images)["output"], expected)


def test_bare_weights_fail_with_the_architecture_that_fits(done, monkeypatch):
    from onnxd.worker.export.sources import architectures, checkpoint

    monkeypatch.delitem(architectures._LIBRARIES, "timm")  # Its thousand models take 20 seconds.
    request = types.SimpleNamespace(drop=Drop("bare", "bare.pt", "file"), weights=None)
    with pytest.raises(StageError) as raised:
        checkpoint.from_weights(request, "bare.pt", done.models["named"].state_dict(), None)
    assert 'architecture = "torchvision:squeezenet1_1"' in raised.value.failure.hint


@pytest.mark.parametrize(
    ("model", "words"),
    {
        "shallow": "unexpected: bert.encoder.layer.1",
        "relabelled": "of another shape: classifier.bias|labels in config.json",
        "comma": "config.json is not valid JSON",
        "halved": "model.safetensors is truncated|Copy or download it again",
        "unweighted": "model.safetensors",
        "factory": "security.code",
        "undefined": "undefined.py|build_model()",
        "cut-checkpoint": "truncated",
        "defined": 'security.code is "refuse"|"sandbox" or "trust"',
        "scripted": "security.code",
    }.items(),
)
def test_the_failure_names_the_cause_and_no_code_has_run(done, model, words):
    assert all(word in done.failure(model) for word in words.split("|")), done.failure(model)
    assert not (done.root / "ran").exists()


def test_predict_gives_what_the_pipelines_give(done):
    from transformers import pipeline

    photos = [str(path) for path in (done.inbox / "vit/samples/cat").iterdir()]
    for name, kind, items in (
        ("sharded", "text-classification", ["very good film", "not", "bad bad plot"]),
        ("vit", "image-classification", photos),
    ):
        ours, theirs = (
            [
                [answer["score"] for answer in sorted(row, key=lambda answer: answer["label"])]
                for row in found
            ]
            for found in (
                done.load(name).predict(items),
                pipeline(kind, str(done.inbox / name))(items, top_k=5),
            )
        )
        assert_close(np.array(ours), theirs, 1e-3)
