"""Apply a recipe to a tiny model, in the working folder of a worker."""

from pathlib import Path

import numpy as np
import onnx

from models import parse
from onnxd.messages import Build, Bundle
from onnxd.worker.recipes import build
from onnxd.worker.reference.probes import Reference
from onnxd.worker.reference.tolerance import Rules
from onnxd.worker.samples.batches import Batch, write_batch
from sites import normal

INT8_SETTINGS = {"smoothing": 0.5, "calibration": "mse"}


def rewritten(model, recipe, **settings):
    Path(recipe).mkdir(exist_ok=True)
    onnx.save(model, f"{recipe}/model.onnx")
    built = build(Build(Bundle(recipe), "out", recipe, settings))
    return (None if built.skipped else onnx.load("out/model.onnx")), built.facts


def tune_on(x, **rules):
    Reference([], Rules(**rules)).save()
    for index, rows in enumerate(np.array_split(x, 8)):
        write_batch("tune", index, Batch({"x": rows}, None, len(rows)))


def attention_block(seed):
    return parse(
        """(float[b, s, 32] x) => (float[b, 32] y)
        <float[b, s, 32] a, float[b, s, 32] n, int64 zero = {0}> {
        l = LayerNormalization(x, gain, shift)
        a = com.microsoft.Attention<num_heads = 4>(l, packed, biases)
        o = MatMul(a, w)
        n = com.microsoft.SkipLayerNormalization<epsilon = 0.001>(o, x, gain, shift, gain)
        f = MatMul(n, w)  y = Gather<axis = 1>(f, zero) }""",
        packed=normal(32, 96, seed=seed) / 8,
        biases=normal(96, seed=seed + 1),
        w=normal(32, 32, seed=seed + 2) / 6,
        gain=np.exp(normal(32, seed=seed + 3) / 2),
        shift=normal(32, seed=seed + 4) / 4,
    )
