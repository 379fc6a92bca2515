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


def masked_attention(seed, seen="LessOrEqual(zero, queries)", fill=-3e38):
    """A block whose bias hides the padded keys, and any that `seen` does not allow."""
    return parse(
        f"""(float[b, s, 32] x, int64[b, s] attention_mask) => (float[b, s, 32] y)
        <float[b, 1, s, s] bias, int64 zero = {{0}}, int64 one = {{1}}, int64 width = {{50}},
         int64[1] last = {{-1}}, int64[2] middle = {{1, 2}}, float shown = {{0}}> {{
        shape = Shape(x)  s = Gather(shape, one)  keys = Range(zero, s, one)
        queries = Unsqueeze(keys, last)  gaps = Sub(queries, keys)  allowed = {seen}
        real = Cast<to = 9>(attention_mask)  wide = Unsqueeze(real, middle)
        both = And(wide, allowed)  bias = Where(both, shown, fill)
        l = LayerNormalization(x, gain)
        a = com.microsoft.Attention<num_heads = 4>(l, packed, biases, "", "", bias)
        p = MatMul(a, w)  y = com.microsoft.BiasGelu(p, gain) }}""",
        packed=normal(32, 96, seed=seed) / 8,
        biases=normal(96, seed=seed + 1),
        w=normal(32, 32, seed=seed + 2) / 6,
        gain=np.exp(normal(32, seed=seed + 3) / 2),
        fill=np.array(fill, "f"),
    )


def masked_feeds(rows, length, seed):
    """Any token but the last may be padding, so it lies on the left and in the middle too."""
    mask = np.random.default_rng(seed).integers(2, size=(rows, length))
    mask[:, -1] = 1
    return {"x": normal(rows, length, 32, seed=seed), "attention_mask": mask}
