"""Tiny generated ONNX models."""

import json
from dataclasses import asdict

import numpy as np
import onnx
import onnxruntime as ort

from onnxd.outbox.run_py import write_code
from sites import normal


def parse(text, opset=18, ir=8, **weights):
    imports = f'"": {opset}, "com.microsoft": 1, "ai.onnx.ml": 1' if opset else '"ai.onnx.ml": 1'
    imports += ', "org.example": 1' * ("org.example" in text)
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
