"""Measure each layer's harm, by quantizing it alone and watching the model's outputs."""

from __future__ import annotations

import shutil
import time
from pathlib import Path

import onnx_ir as ir

from onnxd.messages import WORK, MeasureSensitivity, Sensitivity
from onnxd.worker import sessions
from onnxd.worker.evaluate.reference import load_rules
from onnxd.worker.evaluate.score import Score
from onnxd.worker.recipes import tidy
from onnxd.worker.recipes.int8 import Layers, prepared
from onnxd.worker.samples.batches import Batch, read_batches
from onnxd.worker.values import Values


def sensitivity(request: MeasureSensitivity) -> Sensitivity:
    folder = Path(WORK, "weigh")
    folder.mkdir(exist_ok=True)
    base, variant = folder / "base.onnx", folder / "variant.onnx"
    layers = Layers(prepared(ir.load(request.graph)))
    layers.calibrate(request.graph, request.libraries)
    gains = layers.shares()
    layers.equalize(request.settings)
    named = {value.name or "": seen for value, seen in layers.seen.items()}
    # Weights stay in this file, so that opening each variant of the graph costs next to nothing.
    ir.save(tidy(layers.model), base, external_data="weights")

    run = sessions.open_plain(base, request.libraries).run
    answers: list[tuple[Batch, Values]] = []
    allowance = request.seconds / sum(map(bool, gains))
    # Smallest first, so that a slow model is held to a single sample for each layer.
    for batch in sorted(read_batches("tune"), key=lambda batch: batch.rows):
        began = time.monotonic()
        answers.append((batch, run(batch.feeds)))
        spent = time.monotonic() - began
        if (allowance := allowance - spent) < spent:
            break

    errors, rules = [0.0] * len(gains), load_rules()
    for index in (index for index, gain in enumerate(gains) if gain):
        layers = Layers(ir.load(base))
        layers.use(named)
        layers.quantize({index}, request.settings)
        ir.save(tidy(layers.model), variant)
        run, score = sessions.open_plain(variant, request.libraries).run, Score(rules)
        for batch, expected in answers:
            score.add(batch, expected, run(batch.feeds))
        errors[index] = 1e6 if score.broken else score.error() ** 2
    shutil.rmtree(folder)
    return Sensitivity(tuple(errors), tuple(gains), len(layers.products))
