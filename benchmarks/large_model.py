"""Publish a 2.5 GB model, and compare the peak memory with its size."""

import sys

import numpy as np
import onnx

import onnxd
from harness import scratch_site

WIDTH, LAYERS = 4096, 38
EFFORT = sys.argv[1] if len(sys.argv) > 1 else "standard"

with scratch_site(f'[model]\neffort = "{EFFORT}"') as site:
    nodes = "".join(f"p{i} = MatMul(v{i}, w{i})  v{i + 1} = Tanh(p{i})  " for i in range(LAYERS))
    ports = f"(float[n, {WIDTH}] v0) => (float[n, {WIDTH}] v{LAYERS})"
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 18]> g {ports} {{{nodes}}}'
    )
    rng = np.random.default_rng(0)
    x = expected = rng.standard_normal((2, WIDTH), "f")
    with (site.inbox / "large.data").open("wb") as data:
        for index in range(LAYERS):
            weight = (rng.random((WIDTH, WIDTH), "f") - 0.5) * np.float32((12 / WIDTH) ** 0.5)
            expected = np.tanh(expected @ weight)
            tensor = model.graph.initializer.add(name=f"w{index}", dims=weight.shape, data_type=1)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            place = {"location": "large.data", "offset": data.tell(), "length": weight.nbytes}
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
            weight.tofile(data)
        size = data.tell()
    (site.inbox / "large.onnx").write_bytes(model.SerializeToString())

    peak = site.run_once()
    if (job := site.job("large"))["state"] != "succeeded":
        sys.exit(site.failure("large"))
    (actual,) = onnxd.load(site.outbox / "large/latest", "cpu").run({"v0": x}).values()
    error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    (best,) = site.rows("SELECT * FROM best WHERE provider = 'cpu'")
    print(
        f"{size / 1e9:.2f} GB published in {job['seconds']:.0f} s: {best['variant']}, "
        f"{best['reason']}"
    )
    print(f"Peak memory {peak / 1e9:.2f} GB, {peak / size:.2f} times its size (target: 4)")
    print(f"Relative error against numpy: {error:.1e}")
