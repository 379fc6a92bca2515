"""The last word on an artifact: loaded as its user will, verified, timed afresh and profiled."""

import runpy
from dataclasses import asdict
from pathlib import Path
from typing import Any

from onnxd.catalog.providers import provider_of
from onnxd.messages import VERSION, WORK, Proof, Prove, StageError
from onnxd.worker import tasks
from onnxd.worker.benchmark import benchmark, profile
from onnxd.worker.reference.probes import Reference
from onnxd.worker.reference.tolerance import MismatchError
from onnxd.worker.verify.trial import rounds


def prove(request: Prove) -> Proof:
    published = runpy.run_path(f"{VERSION}/run.py")
    reference = Reference.load()
    task, feeds = reference.rules.task, reference.probes[0].feeds
    drive = tasks.load(task).drive

    def verified(format: str) -> tuple[Any, dict[str, float]]:
        model = published["load"](request.artifact, format=format)
        try:
            return model, reference.verify(drive(model), request.tolerance, rounds(request.session))
        except MismatchError as error:
            message = f"{request.artifact}/model.{format} differs from the source: {error}"
            raise StageError("mismatch", message, "It was not published.") from error

    if Path(VERSION, request.artifact, "model.ort").exists():
        verified("ort")
    model, errors = verified("onnx")
    if not request.benchmark:
        return Proof(errors)
    timed = benchmark(request.benchmark, [drive(model)], reference)
    probes = reference.timed() if provider_of(request.session).on_gpu else []
    resident = {p.shape: ms for p in probes if (ms := profile.resident_ms(model, p.feeds))}
    path, settings, plain = model.path, model.settings, request.benchmark.baseline
    del model
    after = profile.by_operator(path, settings, task, feeds, path.parent)
    if not plain or timed.baseline_error:
        return Proof(errors, timed.timings, after, resident)
    before = profile.by_operator(plain.bundle.main, asdict(plain.session), task, feeds, Path(WORK))
    return Proof(errors, timed.timings, after, resident, before)
