import pytest

from onnxd.config import Config
from onnxd.inbox import locate


@pytest.mark.parametrize(
    ("path", "model", "parts"),
    [
        ("loose/net.pt", "net", ["net.pt", "net.py", "net.samples/a.txt"]),
        ("loose/other.onnx", "other", ["other.onnx"]),
        ("run/epoch-2.pt", "run", ["run/epoch-2.pt", "run/model.py", "run/samples.npz"]),
        (
            "run/checkpoints/epoch-3.pt",
            "run",
            ["run/checkpoints/epoch-3.pt", "run/model.py", "run/samples.npz"],
        ),
        ("hub/checkpoint-5", "hub", ["checkpoint-5/config.json", "checkpoint-5/model.safetensors"]),
        ("hub/model.onnx", "hub", ["model.onnx"]),
        ("hub/net.v2.onnx", "net.v2", ["net.v2.npz", "net.v2.onnx"]),
        ("xenova/onnx/model.onnx", "xenova", ["xenova/onnx/model.onnx", "xenova/tokenizer.json"]),
        ("hub", "hub", ["hub/config.json", "hub/model.safetensors"]),
        ("hub/model.safetensors", "hub", ["hub/config.json", "hub/model.safetensors"]),
    ],
)
def test_submit_takes_the_parts_that_the_inbox_would(tmp_path, path, model, parts):
    names = """loose/net.pt loose/net.py loose/net.samples/a.txt loose/other.onnx run/epoch-1.pt
        run/epoch-2.pt run/model.py run/samples.npz hub/config.json hub/model.safetensors
        run/checkpoints/epoch-3.pt hub/checkpoint-5/config.json hub/checkpoint-5/model.safetensors
        hub/model.onnx hub/net.v2.onnx hub/net.v2.npz xenova/onnx/model.onnx
        xenova/tokenizer.json"""
    write(tmp_path, names)
    _, (group,) = locate.find(Config(), tmp_path / path)
    assert (group.drop.model, sorted(group.files)) == (model, parts)


def write(root, names):
    for name in names.split():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text('{"model_type": "bert"}')


@pytest.mark.parametrize("base", ["bert", "../bert"])
def test_submit_finds_an_adapters_base_beside_it(tmp_path, base):
    write(tmp_path, "tuned/adapter_config.json tuned/adapter_model.safetensors")
    write(tmp_path, "bert/config.json bert/model.safetensors bert/1_Pooling/config.json")
    (tmp_path / "tuned/onnxd.toml").write_text(f'base = "{base}"')
    _, (group,) = locate.find(Config(), tmp_path / "tuned")
    assert {"bert/model.safetensors", "bert/1_Pooling/config.json"} < group.files


@pytest.mark.parametrize(("base", "options"), [("base", ""), ("model", 'base = "model"')])
def test_the_base_of_a_run_of_adapters_is_no_version(tmp_path, base, options):
    write(tmp_path / "run/checkpoint-5", "adapter_config.json adapter_model.safetensors")
    write(tmp_path / "run" / base, "config.json model.safetensors")
    (tmp_path / "run/onnxd.toml").write_text(options)
    _, (group,) = locate.find(Config(), tmp_path / "run")
    assert (group.drop.source, group.drop.base) == ("run/checkpoint-5", f"run/{base}")


def test_an_adapter_in_its_bases_folder_is_built(tmp_path):
    names = "adapter_config.json adapter_model.safetensors config.json model.safetensors"
    write(tmp_path / "run/base", names)
    _, (group,) = locate.find(Config(), tmp_path / "run")
    assert group.drop.source == "run/base"
