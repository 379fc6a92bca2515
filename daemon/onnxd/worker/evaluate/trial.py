"""Compile a candidate for its provider, verify it, and time it against the baseline."""

from __future__ import annotations

import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

from onnxd import runtime
from onnxd.messages import Convert, Converted, Race, Raced, Runnable, Session, Startup, Trial, Tried
from onnxd.worker import sessions
from onnxd.worker.benchmark import timing
from onnxd.worker.errors import brief, explained
from onnxd.worker.evaluate.reference import Reference
from onnxd.worker.evaluate.tolerance import MismatchError
from onnxd.worker.graph.protos import LARGE, size_on_disk
from onnxd.worker.providers.compile import save_optimized, save_ort, stamps
from onnxd.worker.values import Values

_HINT = "Other candidates are not affected. The log has the details."


def _start(path: Path, session: Session, feeds: Values) -> tuple[runtime.Model, Startup]:
    began = time.perf_counter()
    model = sessions.open_model(path, session, sessions.recording_placement())
    loaded = time.perf_counter()
    model.run(feeds)
    return model, Startup((loaded - began) * 1000, (time.perf_counter() - loaded) * 1000)


def start_baseline(
    baseline: Runnable | None, feeds: Values, without_spinning: bool = False
) -> tuple[timing.Call | None, Startup | None]:
    """The plain model through `session.run`; nothing if the runtime's optimizer breaks it."""
    if baseline is None:
        return None, None
    session = sessions.without_spinning(baseline.session) if without_spinning else baseline.session
    try:
        model, startup = _start(Path(baseline.graph), session, feeds)
    except Exception as error:
        print(f"The baseline does not run: {brief(error)}")
        return None, None
    return lambda feeds: model.session.run(None, feeds), startup


def trial(request: Trial) -> Tried:
    reference, folder, session = Reference.load(), Path(request.folder), request.session
    feeds, path = reference.probes[0].feeds, folder / "model.onnx"
    operators: Counter[str] | None = None
    with explained("compile", "The runtime cannot run this candidate", _HINT):
        gpu = sessions.gpu_of(session) if session.on_gpu else None
        free = gpu.free_bytes() if gpu else 0
        if Path(request.graph) != path:
            session, operators = save_optimized(Path(request.graph), folder, session)
        model, startup = _start(path, sessions.without_spinning(session), feeds)
    fused = sum(n for kind, n in (operators or {}).items() if kind.endswith("Attention"))
    tried = Tried(
        session, None, None, size_on_disk(path), sessions.placement(model), fused, startup
    )
    if gpu and operators is not None:
        tried = replace(tried, copies=operators["MemcpyToHost"] + operators["MemcpyFromHost"])
    if refusal := _misplaced(model, tried):
        return replace(tried, refusal=refusal)
    try:
        errors = reference.verify(model.run, request.tolerance, rounds(session))
    except MismatchError as error:
        return replace(tried, refusal=str(error))
    # The runtime's arena never shrinks, so what is taken now is the peak.
    tried = replace(tried, gpu_bytes=max(free - gpu.free_bytes(), 0) if gpu else None)
    if model.cache:
        tried = replace(tried, compiles_again=stamps(model.cache) != stamps(folder / "cache"))
    baseline, baseline_startup = start_baseline(request.baseline, feeds, without_spinning=True)
    tried = replace(tried, error=max(errors.values()), baseline_startup=baseline_startup)
    if request.seconds:
        timings = timing.measure(baseline, [model.run], feeds, request.seconds, timing.is_decided)
        tried = replace(tried, timing=timings[0])
    return tried


def _misplaced(model: runtime.Model, tried: Tried) -> str | None:
    session = tried.session
    if tried.placement and session.provider not in tried.placement:
        return f"no node ran on {session.provider}"
    if session.provider_options.get("enable_cuda_graph") == "1":
        # Such an input is read once, when it is bound; such an output from memory that is freed.
        places = [*model.session.get_input_memory_infos(), *model.session.get_output_memory_infos()]
        for name, place in zip([*model.inputs, *model.outputs], places, strict=True):
            if place.name.lower() == "cpu":
                return f'"{name}" is handled on the CPU, which a replay would not do again'
    return None


def rounds(session: Session) -> int:
    """A bound shape runs normally, then is captured, then replayed: verify all three."""
    return 3 if session.pinned else 1


def convert(request: Convert) -> Converted:
    folder, reference = Path(request.folder), Reference.load()
    if size_on_disk(folder / "model.onnx") > LARGE:
        return Converted(obstacle="the .ort format cannot hold more than 2 GB")
    try:
        save_ort(folder, request.session)
        model, startup = _start(folder / "model.ort", request.session, reference.probes[0].feeds)
        reference.check(reference.probes[0], model.run, request.tolerance)
    except Exception as error:
        (folder / "model.ort").unlink(missing_ok=True)
        return Converted(obstacle=brief(error, 200))
    return Converted(startup)


def race(request: Race) -> Raced:
    feeds = Reference.load().probes[0].feeds
    calls = [sessions.open_runnable(r).run for r in request.runners]
    baseline, _ = start_baseline(request.baseline, feeds, without_spinning=True)
    return Raced(tuple(timing.measure(baseline, calls, feeds, request.seconds)))
