"""Measure each layer's error, by quantizing it alone and watching the model's outputs."""

import shutil
import time
from pathlib import Path

import onnx_ir as ir

from onnxd.messages import WORK, MeasureSensitivity, Sensitivity
from onnxd.worker import sessions
from onnxd.worker.evaluate.score import Score
from onnxd.worker.graph.editing import tidy
from onnxd.worker.recipes import rotated_sensitivity
from onnxd.worker.recipes.int8 import Layers, prepared
from onnxd.worker.reference.probes import load_rules
from onnxd.worker.samples.batches import Batch, read_batches
from onnxd.worker.values import Values


def measure(request: MeasureSensitivity) -> Sensitivity:
    if request.bundle.generates:
        return rotated_sensitivity.measure(request)
    folder = Path(WORK, "sensitivity")
    folder.mkdir(exist_ok=True)
    base, variant = folder / "base.onnx", folder / "variant.onnx"
    layers = Layers(prepared(ir.load(request.bundle.main), request.settings))
    layers.calibrate(request.bundle.main, request.libraries)
    shares = layers.shares()
    layers.equalize(request.settings)
    named = {value.name or "": seen for value, seen in layers.seen.items()}
    # Weights stay in this file, so that opening each variant of the graph costs next to nothing.
    ir.save(tidy(layers.model), base, external_data="weights")

    run = sessions.open_plain(base, request.libraries).run
    answers: list[tuple[Batch, Values]] = []
    allowance = request.seconds / sum(map(bool, shares))
    # Smallest first, so that a slow model is held to a single sample for each layer.
    for batch in sorted(read_batches("tune"), key=lambda batch: batch.rows):
        began = time.monotonic()
        answers.append((batch, run(batch.feeds)))
        spent = time.monotonic() - began
        if (allowance := allowance - spent) < spent:
            break

    errors, rules = [0.0] * len(shares), load_rules()
    for index in (index for index, gain in enumerate(shares) if gain):
        layers = Layers(ir.load(base))
        layers.use(named)
        layers.quantize({index}, request.settings)
        ir.save(tidy(layers.model), variant)
        run = sessions.open_plain(variant, request.libraries).run
        found = Score(rules, request.bounds).over(
            (batch, own, run(batch.feeds)) for batch, own in answers
        )
        errors[index] = found.harm
    shutil.rmtree(folder)
    return Sensitivity(tuple(errors), tuple(shares), layers.first_convolution)
