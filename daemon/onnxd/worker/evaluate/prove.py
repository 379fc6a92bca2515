"""The last word on an artifact: loaded as its user will, verified, timed afresh and profiled."""

from __future__ import annotations

import json
import runpy
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path
from statistics import median
from typing import Any

import onnxruntime as ort

from onnxd.messages import VERSION, WORK, OperatorTime, Proof, Prove, StageError
from onnxd.worker.benchmark import timing
from onnxd.worker.errors import brief
from onnxd.worker.evaluate.reference import Reference
from onnxd.worker.evaluate.tolerance import MismatchError
from onnxd.worker.evaluate.trial import rounds, start_baseline
from onnxd.worker.values import Values

_PROFILED_RUNS = 5


def prove(request: Prove) -> Proof:
    published = runpy.run_path(f"{VERSION}/run.py")
    reference = Reference.load()

    def verified(format: str) -> tuple[Any, dict[str, float]]:
        model = published["load"](request.artifact, format=format)
        try:
            return model, reference.verify(model.run, request.tolerance, rounds(request.session))
        except MismatchError as error:
            message = f"{request.artifact}/model.{format} differs from the source: {error}"
            raise StageError("mismatch", message, "It was not published.") from error

    if Path(VERSION, request.artifact, "model.ort").exists():
        verified("ort")
    model, errors = verified("onnx")
    if not request.seconds:
        return Proof(errors, (), ())
    opt, *others = reference.timed()
    baseline, _ = start_baseline(request.baseline, opt.feeds)
    timings = timing.measure(baseline, [model.run], opt.feeds, request.seconds, min_runs=2)
    for probe in others:  # Only reported, so a slow model gets a wide interval, not a long wait.
        timings += timing.measure(
            baseline, [model.run], probe.feeds, request.seconds / 20, min_rounds=2
        )
    probes = [opt, *others] if request.session.on_gpu else []
    resident = {p.shape: ms for p in probes if (ms := _resident_ms(model, p.feeds))}
    path, settings = model.path, model.settings
    plain = request.baseline if baseline else None
    del model, baseline
    operators = _profile(published["Model"], path, settings, opt.feeds, path.parent)
    before = (
        _profile(
            published["Model"], Path(plain.graph), asdict(plain.session), opt.feeds, Path(WORK)
        )
        if plain
        else ()
    )
    return Proof(errors, tuple(timings), operators, resident, before)


def _resident_ms(model: Any, feeds: Values) -> float | None:
    """The time with inputs and outputs that stay on the GPU, where their types can."""
    try:
        inputs = {name: model.to_device(value) for name, value in feeds.items()}
        model.run(inputs, device_outputs=True)
    except Exception as error:
        print(f"It does not run on device arrays: {brief(error)}")
        return None
    (found,) = timing.measure(None, [lambda _: model.run(inputs, True)], feeds, 0.1, min_runs=2)
    return found.p50_ms


def _profile(
    model_class: Any, path: Path, settings: Any, feeds: Values, folder: Path
) -> tuple[OperatorTime, ...]:
    """Write profile.json into `folder`, and sum its time by operator, slowest first."""
    options = ort.SessionOptions()
    options.enable_profiling = True
    options.profile_file_prefix = str(folder / "profile")
    # A replayed CUDA graph runs no node of its own, so there would be nothing to see.
    plain = {k: v for k, v in settings["provider_options"].items() if k != "enable_cuda_graph"}
    settings = {**settings, "provider_options": plain, "pinned": False}
    model = model_class(path, settings, options=options)
    for _ in range(_PROFILED_RUNS):
        model.run(feeds)
    profile = Path(model.session.end_profiling()).replace(folder / "profile.json")
    # Names of nodes are written unescaped.
    events = json.loads(profile.read_bytes(), strict=False)

    durations: dict[tuple[str, str, str], list[int]] = defaultdict(list)
    for event in events:
        if event["name"].endswith("_kernel_time"):
            details = event["args"]
            durations[details["op_name"], details["provider"], event["name"]].append(event["dur"])
    spent: dict[tuple[str, str], list[float]] = defaultdict(list)
    for (operator, provider, _name), micros in durations.items():
        # The median leaves out the first run; a node in a loop runs more than once in each.
        spent[operator, provider].append(median(micros) * len(micros) / _PROFILED_RUNS / 1000)
    total = sum(map(sum, spent.values())) or 1
    return tuple(
        OperatorTime(*key, len(nodes), sum(nodes), sum(nodes) / total)
        for key, nodes in sorted(spent.items(), key=lambda item: -sum(item[1]))
    )
