import numpy as np
import pytest

from models import perceptron, save_with_data
from onnxd.inbox import unused
from onnxd.inbox.group import find_drops
from onnxd.inbox.listing import list_inbox
from sites import normal

CONFIG = '{"model_type": "bert"}'
DEFINITION = "def build_model(): ..."
INDEX = (
    '{"weight_map": {"a": "model-00001-of-00002.safetensors", "b": '
    '"model-00002-of-00002.safetensors"}}'
)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ("a.pt a.py a.toml a.npz b.txt", {"a.pt": ("a", 4)}),
        ("1_Dense_64/model.onnx", {"1_Dense_64/model.onnx": ("1_Dense_64", 1)}),
        ("a.v1.2.ONNX a.v1.2.samples/x/1.jpg", {"a.v1.2.ONNX": ("a.v1.2", 2)}),
        (
            "m/model.onnx m/small.onnx m/onnxd.toml",
            {"m/model.onnx": ("m", 2), "m/small.onnx": ("m-small", 2)},
        ),
        (
            "m/model.py m/last.ckpt m/epoch-10.ckpt m/epoch-2.ckpt m/events.log",
            {f"m/{name}.ckpt": ("m", 2) for name in ("epoch-2", "epoch-10", "last")},
        ),
        (
            "m/config.json m/model.safetensors m/optimizer.pt m/training_args.bin "
            "m/onnx/model.onnx",
            {"m": ("m", 2)},
        ),
        (
            "m/tokenizer.json m/checkpoint-20/config.json m/checkpoint-20/model.safetensors "
            "m/checkpoint-20/optimizer.pt m/checkpoint-3/config.json "
            "m/checkpoint-3/model.safetensors",
            {"m/checkpoint-3": ("m", 3), "m/checkpoint-20": ("m", 3)},
        ),
        ("m/config.json m/tokenizer.json m/onnx/model.onnx", {"m/onnx/model.onnx": ("m", 3)}),
        (
            "m/encoder_epoch5.onnx m/decoder_epoch5.onnx m/checkpoints/epoch=1-loss=0.3.ckpt",
            {
                "m/checkpoints/epoch=1-loss=0.3.ckpt": ("m", 1),
                "m/decoder_epoch5.onnx": ("m-decoder", 1),
                "m/encoder_epoch5.onnx": ("m-encoder", 1),
            },
        ),
        (
            "m/encoder/model.onnx m/decoder/model.onnx",
            {"m/decoder/model.onnx": ("m-decoder", 1), "m/encoder/model.onnx": ("m-encoder", 1)},
        ),
        (
            "m/cats/weights/best.onnx m/dogs/best.onnx m/dogs/last.onnx m/old/best.onnx",
            {
                "m/old/best.onnx": ("m-best", 1),
                "m/cats/weights/best.onnx": ("m-cats-best", 1),
                "m/dogs/best.onnx": ("m-dogs-best", 1),
                "m/dogs/last.onnx": ("m-last", 1),
            },
        ),
        (
            "m/best/model.onnx m/exp1/model.onnx m/exp2/model.onnx",
            {f"m/{folder}/model.onnx": ("m", 1) for folder in ("exp1", "exp2", "best")},
        ),
        (
            "m/enc/1/model.onnx m/enc/2/model.onnx m/dec/1/model.onnx",
            {f"m/{path}/model.onnx": (f"m-{path[:3]}", 1) for path in ("dec/1", "enc/1", "enc/2")},
        ),
        (
            "m/a1bc/model.onnx m/d2ef/model.onnx m/best_loss/model.onnx m/small/model.onnx",
            {f"m/{path}/model.onnx": ("m", 1) for path in ("a1bc", "d2ef", "best_loss", "small")},
        ),
        ("m/train.py m/data/rows.csv m/start.pt", {"m/train.py": ("m", 3)}),
        (
            "m/a.onnx m/a.samples/1.txt m/b.onnx m/b.npz m/model.py",
            {"m/a.onnx": ("m-a", 2), "m/b.onnx": ("m-b", 2)},
        ),
        (
            "m/model.py m/step-2/.metadata m/step-2/__0_0.distcp m/step-2/__1_0.distcp "
            "m/step-2/optimizer_0/.metadata m/step-2/optimizer_0/__0_0.distcp m/.metadata",
            {"m/step-2/.metadata": ("m", 4)},
        ),
        (
            "a.pkl b.onnx b.pkl data.pkl c/flax_model.msgpack d/scaler.onnx d/forest.pkl",
            {
                "a.pkl": ("a", 1),
                "b.onnx": ("b", 1),
                "c/flax_model.msgpack": ("c-flax_model", 1),
                "d/scaler.onnx": ("d-scaler", 1),
            },
        ),
        ("train.py helper.py", {"train.py": ("train", 1)}),
    ],
)
def test_grouping(tmp_path, files, expected):
    for name in files.split():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        known = {"config.json": CONFIG, "train.py": "def train_and_export(a, b): ..."}
        (tmp_path / name).write_text(known.get(name.rpartition("/")[2], ""))
    groups = find_drops(list_inbox(tmp_path, (), (), 100))
    assert [(g.drop.source, (g.drop.model, len(g.files))) for g in groups] == list(expected.items())


@pytest.mark.parametrize(
    ("own", "borrowed"),
    [
        ("tokenizer.json tokenizer_config.json", "processor_config.json"),
        ("vocab.txt tokenizer_config.json preprocessor_config.json", ""),
        (
            "tokenizer.json chat_template.jinja",
            "tokenizer_config.json special_tokens_map.json processor_config.json",
        ),
    ],
)
def test_a_tokenizer_or_preprocessor_is_not_mixed_with_an_outer_one(tmp_path, own, borrowed):
    outer = "tokenizer.json tokenizer_config.json special_tokens_map.json chat_template.jinja"
    inner = (f"onnx/{name}" for name in ["model.onnx", *own.split()])
    names = [*outer.split(), "processor_config.json", *inner]
    (group,) = drops_of(tmp_path, {f"m/{name}": "" for name in names}).values()
    expected = {f"m/onnx/{name}" for name in own.split()} | {f"m/{n}" for n in borrowed.split()}
    assert set(group.drop.assets) == expected


def drops_of(inbox, texts):
    for name, text in texts.items():
        (inbox / name).parent.mkdir(parents=True, exist_ok=True)
        (inbox / name).write_text(text)
    return {group.drop.source: group for group in find_drops(list_inbox(inbox, (), (), 100))}


def only_drop_under(folder, inbox, names):
    groups = drops_of(inbox, {name: "{}" if "Dense" in name else CONFIG for name in names.split()})
    (drop,) = (group.drop for source, group in groups.items() if source.startswith(folder))
    return drop


def test_an_adapter_takes_each_asset_from_the_nearest_folder(tmp_path):
    weights = """m/base/model.safetensors m/lr1/checkpoint-9/adapter_config.json
        m/lr1/checkpoint-9/adapter_model.safetensors"""
    hidden = """m/base/config.json m/base/tokenizer.json m/base/2_Dense/config.json
        m/base/2_Dense/model.safetensors m/preprocessor_config.json"""
    taken = """m/base/generation_config.json m/tokenizer/tokenizer.json m/lr1/config.json
        m/tokenizer/additional_chat_templates/tool_use.jinja m/lr1/preprocessor_config.json
        m/lr1/checkpoint-9/2_Dense/config.json m/lr1/checkpoint-9/2_Dense_256/config.json"""
    drop = only_drop_under("m/lr1/checkpoint-9", tmp_path, f"{weights} {hidden} {taken}")
    assert set(drop.assets) == set(taken.split())


@pytest.mark.parametrize(("folder", "is_taken"), [("encoder", False), ("model", True)])
def test_a_folder_named_model_alone_takes_the_tokenizer_beside_it(tmp_path, folder, is_taken):
    names = f"m/{folder}/config.json m/{folder}/model.safetensors m/tokenizer/tokenizer.json"
    assert (
        "m/tokenizer/tokenizer.json" in only_drop_under("m", tmp_path, names).assets
    ) == is_taken


def test_a_checkpoint_takes_the_code_that_its_runs_tokenizer_names(tmp_path):
    texts = {
        "m/checkpoint-1/config.json": CONFIG,
        "m/checkpoint-1/model.safetensors": "",
        "m/checkpoint-1/custom_generate/generate.py": "",
        "m/tokenizer_config.json": '{"auto_map": {"AutoTokenizer": ["own.Slang", null]}}',
        "m/own.py": 'FILES = {"slang": "slang.pkl"}',
        "m/slang.pkl": "",
    }
    group = drops_of(tmp_path, texts | {"m/plot.py": ""})["m/checkpoint-1"]
    assert group.files == texts.keys()


def test_an_onnx_file_takes_the_code_of_its_tokenizer(tmp_path):
    config = '{"auto_map": {"AutoTokenizer": ["own.Slang", null]}}'
    texts = {"m/model.onnx": "", "m/tokenizer_config.json": config, "m/own.py": ""}
    assert drops_of(tmp_path, texts)["m/model.onnx"].files == texts.keys()


@pytest.mark.parametrize(
    ("script", "kind"),
    [
        ("class Net: ...", "pretrained"),
        ("class Net:\n    def build_model(self): ...", "pretrained"),
        (DEFINITION, "file"),
        ("from library import Net, build_model", "file"),
        ("from library import (\n    build_model,\n)", "file"),
        ("if True:\n    build_model: type = Net", "file"),
    ],
)
def test_a_model_py_may_be_only_what_auto_map_names(tmp_path, script, kind):
    config = '{"model_type": "bert", "auto_map": {"AutoModel": "model.Net"}}'
    texts = {"m/config.json": config, "m/model.safetensors": "", "m/model.py": script}
    (group,) = drops_of(tmp_path, texts).values()
    assert (group.drop.kind, group.files) == (kind, texts.keys())


@pytest.mark.parametrize(
    ("script", "definition"), [("from parts import *", "m/model.py"), ("# See parts.py.", None)]
)
def test_a_definition_beside_own_code_may_import_build_model(tmp_path, script, definition):
    texts = {
        "m/config.json": '{"model_type": "bert", "auto_map": {"AutoModel": "net.Net"}}',
        "m/model.safetensors": "",
        "m/net.py": "# the model",
        "m/model.py": script,
        "m/parts.py": DEFINITION,
    }
    (group,) = drops_of(tmp_path, texts).values()
    assert group.drop.definition == definition


def test_a_model_named_base_is_no_adapters_base_by_default(tmp_path):
    names = "base/config.json base/model.safetensors m/adapter_config.json m/adapter_model.bin"
    assert only_drop_under("m", tmp_path, names).base is None


@pytest.mark.parametrize(
    ("outer", "inner", "definition"),
    [
        (DEFINITION, "def build_model(): tanh", "m/r2/model.py"),
        (DEFINITION, DEFINITION, "m/model.py"),
        (DEFINITION, "class Net: ...", "m/model.py"),
        ("from r2.model import build_model as inner", DEFINITION, "m/model.py"),
    ],
)
def test_a_run_may_have_a_definition_of_its_own(tmp_path, outer, inner, definition):
    texts = {"m/model.py": outer, "m/r2/model.py": inner, "m/r2/checkpoints/best.pt": ""}
    (group,) = drops_of(tmp_path, texts).values()
    assert group.drop.definition == definition
    assert group.drop.model == ("m" if definition == "m/model.py" else "m-best")


@pytest.mark.parametrize("changed", ["layers.py", "sizes.yaml"])
def test_a_copy_of_the_definition_goes_with_the_files_beside_it(tmp_path, changed):
    code = {"model.py": f"{DEFINITION} layers, 'sizes.yaml'", "layers.py": "1", "sizes.yaml": "1"}
    texts = {f"{folder}/{name}": code[name] for folder in ("m", "m/r2") for name in code}
    (group,) = drops_of(tmp_path, texts | {f"m/r2/{changed}": "2", "m/r2/best.pt": ""}).values()
    assert (group.drop.model, group.drop.definition) == ("m", "m/r2/model.py")
    assert f"m/r2/{changed}" in group.files


def test_a_run_has_its_own_options_and_the_drops_samples(tmp_path):
    names = "onnxd.toml samples.npz r1/a.onnx r2/onnxd.toml r2/samples/1.png r2/checkpoints/a.onnx"
    groups = drops_of(tmp_path, {f"m/{name}": "" for name in names.split()}).values()
    assert {group.drop.source: (group.drop.options, group.drop.samples) for group in groups} == {
        "m/r1/a.onnx": ("m/onnxd.toml", "m/samples.npz"),
        "m/r2/checkpoints/a.onnx": ("m/r2/onnxd.toml", "m/samples.npz"),
    }


def test_a_definition_keeps_its_settings_under_any_name_of_the_drop(tmp_path):
    texts = dict.fromkeys(["best.pt", "dialog.yaml", "train_log.txt", "results/all.json"], "")
    texts["model.py"] = "'dialog.yaml', 'train_log.txt', 'results/all.json'"
    (group,) = drops_of(tmp_path, {f"results/{n}": text for n, text in texts.items()}).values()
    assert group.files == {"results/best.pt", "results/model.py", "results/dialog.yaml"}


def test_a_folder_above_lends_nothing_of_another_model_or_a_trainer(tmp_path):
    student = {"m/a/b/config.json": CONFIG, "m/a/b/model.safetensors": ""}
    teacher = {"m/a/config.json": CONFIG, "m/a/model.safetensors": "", "m/a/tokenizer.json": ""}
    run = {"m/config.json": '{"id2label": {}}', "m/r/config.json": '{"lr": 1}', "m/r/1/a.onnx": ""}
    groups = drops_of(tmp_path, student | teacher | run)
    assert groups["m/a/b"].drop.assets == ("m/a/b/config.json",)
    assert groups["m/r/1/a.onnx"].drop.assets == ("m/config.json",)


@pytest.mark.parametrize(
    ("trained_on", "options", "base"),
    [
        ("org/bert", "", "m/r2/base"),
        ("/home/runs/m/stage1", "", "m/stage1"),
        ("/home/runs/other/stage1", "", "m/r2/base"),
        ("/home/runs/m/stage1", 'base = "../base"', "m/base"),
    ],
)
def test_an_adapter_finds_the_base_that_it_was_trained_on(tmp_path, trained_on, options, base):
    texts = {
        "m/r2/onnxd.toml": options,
        "m/r2/lora/adapter_config.json": f'{{"base_model_name_or_path": "{trained_on}"}}',
        "m/r2/lora/adapter_model.safetensors": "",
    }
    for folder in ("m/base", "m/r2/base", "m/stage1"):
        texts |= {f"{folder}/config.json": CONFIG, f"{folder}/model.safetensors": ""}
    groups = drops_of(tmp_path, texts)
    assert groups["m/r2/lora"].drop.base == base
    assert "m/stage1" in groups and (base == "m/stage1" or base not in groups)


def test_a_definition_in_a_checkpoints_folder_builds_its_weights(tmp_path):
    texts = {"config.json": CONFIG, "model.safetensors": "", "model.py": DEFINITION}
    (group,) = drops_of(tmp_path, {f"m/checkpoint-9/{n}": t for n, t in texts.items()}).values()
    assert group.drop.definition == "m/checkpoint-9/model.py"


def test_an_adapters_base_is_not_published_for_a_definition_beside_it(tmp_path):
    texts = {"m/adapter_config.json": "{}", "m/adapter_model.safetensors": ""}
    texts |= {"m/base/config.json": CONFIG, "m/base/model.safetensors": ""}
    groups = drops_of(tmp_path, texts | {"m/model.py": DEFINITION})
    assert list(groups) == ["m/adapter_model.safetensors"]


def test_a_file_that_another_refers_to_belongs_to_it(tmp_path):
    save_with_data(perceptron(), tmp_path / "net.onnx", "weights/tensors.bin")
    np.savez(tmp_path / "net.npz", features=normal(1, 32))
    (tmp_path / "m").mkdir()
    (tmp_path / "m/config.json").write_text(CONFIG)
    (tmp_path / "m/model-00001-of-00002.safetensors").touch()

    def missing():
        return {g.drop.source: g.missing for g in find_drops(list_inbox(tmp_path, (), (), 100))}

    assert missing() == {"m": ("m/model.safetensors.index.json",), "net.onnx": ()}
    (tmp_path / "m/model.safetensors.index.json").write_text(INDEX)
    assert missing()["m"] == ("m/model-00002-of-00002.safetensors",)


def test_a_model_file_inside_another_drop_is_named_in_its_notes(tmp_path):
    inside = ["m/second_model.pkl", "m/onnx/model.onnx", "m/2_Dense/pytorch_model.bin"]
    for name in [*inside, "m/model.safetensors", "m/optimizer.pt", "m/2_Dense/config.json"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "m/config.json").write_text(CONFIG)
    (group,) = find_drops(list_inbox(tmp_path, (), (), 100))
    notes = [unused.note(group.drop, path) for path in group.drop.unused]
    assert {note.partition(" was left out")[0] for note in notes} == set(inside)
