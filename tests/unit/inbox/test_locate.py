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
    for name in names.split():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text('{"model_type": "bert"}')
    _, (group,) = locate.find(Config(), tmp_path / path)
    assert (group.drop.model, sorted(group.files)) == (model, parts)
