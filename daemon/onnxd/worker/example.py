"""`python -m onnxd.worker.example DIR` writes a small classifier, with samples for it."""

import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

# One transformer layer over 64 frames, classified by its first frame.
_GRAPH = """
<ir_version: 8, opset_import: ["": 18]>
example (float[batch, 64, 128] frames) => (float[batch, ?] logits) <int64 first = {0}> {
    queries = MatMul(frames, to_query)
    keys = Transpose<perm = [0, 2, 1]>(frames)
    scores = MatMul(queries, keys)
    attention = Softmax(scores)
    context = MatMul(attention, frames)
    mixed = Add(context, frames)
    wide = MatMul(mixed, up)
    active = Relu(wide)
    features = MatMul(active, down)
    summary = Gather<axis = 1>(features, first)
    logits = MatMul(summary, head)
}
"""


def _model(**weights: np.ndarray) -> onnx.ModelProto:
    model = onnx.parser.parse_model(_GRAPH)
    for name, weight in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight.astype("f"), name))
    model.graph.output[0].type.tensor_type.shape.dim[1].dim_value = weights["head"].shape[1]
    return model


def write_example(folder: Path) -> None:
    """Eight noisy patterns, a random layer, and a head fitted to tell the patterns apart."""
    rng = np.random.default_rng(0)
    labels = np.arange(160) % 8
    frames = (rng.normal(size=(8, 1, 128))[labels] + rng.normal(size=(160, 64, 128))).astype("f")
    sizes = {"to_query": (128, 128), "up": (128, 512), "down": (512, 128)}
    layer = {name: rng.normal(size=size) / size[0] for name, size in sizes.items()}
    headless = _model(**layer, head=np.eye(128)).SerializeToString()
    session = ort.InferenceSession(headless, providers=["CPUExecutionProvider"])
    (summaries,) = session.run(None, {"frames": frames})
    head = np.linalg.lstsq(summaries, np.eye(8)[labels], rcond=0.05)[0]
    np.savez(folder / "example.npz", frames=frames, labels=labels)
    onnx.save(_model(**layer, head=head), folder / "example.onnx")


if __name__ == "__main__":
    write_example(Path(sys.argv[1]))
