"""Tiny generated ONNX models."""

import json
from dataclasses import asdict

import numpy as np
import onnx
import onnxruntime as ort

from onnxd.outbox.run_py import write_code
from sites import normal


def parse(text, opset=18, ir=8, ml=1, **weights):
    imports = f'"ai.onnx.ml": {ml}'
    if opset:
        imports = f'"": {opset}, "com.microsoft": 1, {imports}'
    if "org.example" in text:
        imports += ', "org.example": 1'
    model = onnx.parser.parse_model(f"<ir_version: {ir}, opset_import: [{imports}]> g {text}")
    for name, weight in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(weight), name))
    return model


def perceptron(seed=0, width=32, hidden=64, kind="float", **header):
    dtype = np.float16 if kind == "float16" else np.float32
    return parse(
        f"""({kind}[batch, {width}] features) => ({kind}[batch, 4] logits) {{
            hidden = MatMul(features, w1)  active = Relu(hidden)  logits = MatMul(active, w2) }}""",
        w1=(normal(width, hidden, seed=seed) / width**0.5).astype(dtype),
        w2=(normal(hidden, 4, seed=seed + 1) / hidden**0.5).astype(dtype),
        **header,
    )


def on_patches(rest, output="float[] y", channels=1, seed=0, **weights):
    """Images `x` of 16 by 16 become 16 `patches` of 32 numbers, which the nodes in `rest` read."""
    return parse(
        f"""(float[n, {channels}, 16, 16] x) => ({output}) <int64[3] flat = {{0, 32, 16}}> {{
        c = Conv<strides = [4, 4]>(x, kernel)  r = Reshape(c, flat)
        patches = Transpose<perm = [0, 2, 1]>(r)  {rest} }}""",
        kernel=normal(32, channels, 4, 4, seed=seed),
        **weights,
    )


def save_with_data(model, path, location):
    (path.parent / location).parent.mkdir(parents=True, exist_ok=True)
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    onnx.save(copy, path, save_as_external_data=True, location=location, size_threshold=0)
    return path.parent / location


def run(model, **inputs):
    """The graph's outputs exactly as it is written."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return session.run(None, inputs)


def confident_samples(model, count, width=32):
    """Samples far from the model's decision boundaries, with its own answers as labels."""
    features = normal(count * 4, width, seed=7)
    (logits,) = run(model, features=features)
    keep = np.argsort(-np.diff(np.sort(logits)[:, -2:])[:, 0])[:count]
    return {"features": features[keep], "labels": logits[keep].argmax(1)}


def publish(folder, model=None, task=None, **sessions):
    """The least of a version that run.py loads."""
    folder.mkdir(exist_ok=True)
    onnx.save(model or perceptron(), folder / "model.onnx")
    artifacts = {
        n: {"files": {"onnx": "model.onnx"}, "session": asdict(s)} for n, s in sessions.items()
    }
    manifest = {"preference": list(sessions), "artifacts": artifacts, "task": task}
    (folder / "manifest.json").write_text(json.dumps(manifest))
    write_code(folder)
    return folder


def slowed(model, width):
    """A perceptron's answers, after a large product that adds nothing."""
    slow = onnx.ModelProto.FromString(model.SerializeToString())
    slow.graph.node[-1].output[0] = "early"
    make = onnx.helper.make_node
    slow.graph.node.extend(
        [
            make("MatMul", ["features", "wide"], ["waste"]),
            make("MatMul", ["waste", "zeros"], ["nothing"]),
            make("Add", ["early", "nothing"], ["logits"]),
        ]
    )
    for name, weight in {"wide": normal(32, width), "zeros": np.zeros((width, 4), "f")}.items():
        slow.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    return slow


WORDS = ["[UNK]", "good", "bad", "film", "plot", "very", "not"]


def word_counter(seed=0):
    """A classifier of text, which adds up two scores for each word."""
    return parse(
        """(int64[n, s] input_ids, int64[n, s] attention_mask) => (float[n, 2] logits) {
            scores = Gather(table, input_ids)  mask = Cast<to = 1>(attention_mask)
            logits = Einsum<equation = "nsw,ns->nw">(scores, mask) }""",
        table=normal(len(WORDS), 2, seed=seed),
    )


def word_tokenizer():
    """The text of a tokenizer.json."""
    import tokenizers

    vocabulary = {word: index for index, word in enumerate(WORDS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return tokenizer.to_str()
