"""Measure the error of a generator's layers, by quantizing a few alike ones at a time."""

import math
import shutil
import time
from collections import defaultdict
from pathlib import Path

import onnx_ir as ir

from onnxd.messages import WORK, MeasureSensitivity, Sensitivity
from onnxd.worker import sessions, tasks
from onnxd.worker.evaluate.score import Score
from onnxd.worker.graph import editing, weights
from onnxd.worker.recipes.rotated import layers_of, quantize_layers
from onnxd.worker.reference.probes import Run, load_rules
from onnxd.worker.samples.batches import read_batches

# Each group costs a session, and a model has over a hundred layers.
_GROUPS = 16


def measure(request: MeasureSensitivity) -> Sensitivity:
    folder, rules = Path(WORK, "sensitivity"), load_rules()
    folder.mkdir(exist_ok=True)
    task, sizes, kinds = tasks.load(rules.task), list[int](), defaultdict(list)
    for name in request.bundle.graphs[:-1]:
        model = weights.widened(ir.load(Path(request.bundle.folder, name)))
        for place, layer in enumerate(layers_of(model)):
            kinds[name, tuple(own.shape for own in layer.weights())].append((len(sizes), place))
            sizes.append(sum(own.size for own in layer.weights()))
        # Weights stay in this file, so that opening each variant costs little.
        ir.save(model, folder / f"base-{name}", external_data=f"{name}.weights")
        shutil.copyfile(folder / f"base-{name}", folder / name)
    del model, layer

    def opened() -> Run:
        return task.drive(sessions.open_plain(folder / request.bundle.graphs[0]))

    run, answers, end = opened(), [], time.monotonic() + request.seconds / _GROUPS / 2
    for batch in sorted(read_batches("tune"), key=lambda own: -own.feeds["answer"].size):
        batch.feeds.pop("free", None)
        answers.append((batch, run(task.at_once(batch.feeds))))
        if time.monotonic() > end:
            break
    errors, size = [0.0] * len(sizes), math.ceil(len(sizes) / _GROUPS)
    for (name, _), members in kinds.items():
        for group in (members[start : start + size] for start in range(0, len(members), size)):
            layers = layers_of(variant := ir.load(folder / f"base-{name}"))
            quantize_layers((layers[place], request.recipe) for _, place in group)
            ir.save(editing.tidy(variant), folder / name)
            run = opened()
            outputs = ((batch, own, run(task.at_once(batch.feeds))) for batch, own in answers)
            harm = Score(rules, request.bounds).over(outputs).harm
            for index, _ in group:
                errors[index] = harm / len(group)
        shutil.copyfile(folder / f"base-{name}", folder / name)
    shutil.rmtree(folder)
    return Sensitivity(tuple(errors), tuple(own / sum(sizes) for own in sizes), len(sizes))
