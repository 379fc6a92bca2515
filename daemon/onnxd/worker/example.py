"""`python -m onnxd.worker.example DIR` writes a small classifier, with samples for it."""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np
import onnx

_GRAPH = """
<ir_version: 8, opset_import: ["": 18]>
example (float[batch, 64, 128] frames) => (float[batch, 8] logits) <int64[1] time = {1}> {
    hidden = MatMul(frames, first)
    active = Relu(hidden)
    mixed = MatMul(active, second)
    features = Relu(mixed)
    pooled = ReduceMean<keepdims = 0>(features, time)
    logits = MatMul(pooled, head)
}
"""


def write_example(folder: Path) -> None:
    """Eight noisy patterns, random features, and a head fitted to tell the patterns apart."""
    rng = np.random.default_rng(0)
    labels = np.arange(160) % 8
    frames = (rng.normal(size=(8, 1, 128))[labels] + rng.normal(size=(160, 64, 128))).astype("f")
    first, second = rng.normal(size=(128, 768)) / 11, rng.normal(size=(768, 768)) / 28
    pooled = np.maximum(np.maximum(frames @ first, 0) @ second, 0).mean(axis=1)
    head = np.linalg.lstsq(pooled, np.eye(8)[labels], rcond=0.02)[0]
    model = onnx.parser.parse_model(_GRAPH)
    for name, weight in {"first": first, "second": second, "head": head}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight.astype("f"), name))
    np.savez(folder / "example.npz", frames=frames, labels=labels)
    onnx.save(model, folder / "example.onnx")


if __name__ == "__main__":
    write_example(Path(sys.argv[1]))
