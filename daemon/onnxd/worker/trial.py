"""Compile a candidate for its provider, verify it, and time it against the baseline."""

from __future__ import annotations

import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from onnxd import runtime
from onnxd.messages import PORTABLE, Race, Raced, Session, Startup, Trial, Tried
from onnxd.worker import sessions, timing
from onnxd.worker.compare import MismatchError
from onnxd.worker.compile import save_optimized, save_ort
from onnxd.worker.errors import brief, explained
from onnxd.worker.protos import LARGE, size_on_disk
from onnxd.worker.reference import Reference
from onnxd.worker.values import Values

_HINT = "Other candidates are not affected. The log has the details."


def _start(path: Path, session: Session, feeds: Values) -> tuple[runtime.Model, Startup]:
    began = time.perf_counter()
    model = sessions.open_model(path, session, sessions.recording_placement())
    loaded = time.perf_counter()
    model.run(feeds)
    return model, Startup((loaded - began) * 1000, (time.perf_counter() - loaded) * 1000)


def start_baseline(session: Session, feeds: Values) -> tuple[timing.Call | None, Startup | None]:
    """The plain model through `session.run`; nothing if the runtime's optimizer breaks it."""
    try:
        model, startup = _start(Path(PORTABLE), session, feeds)
    except Exception as error:
        print(f"The baseline does not run: {brief(error)}")
        return None, None
    return partial(model.session.run, None), startup


def trial(request: Trial) -> Tried:
    reference, folder = Reference.load(), Path(request.folder)
    feeds, path = reference.probes[0].feeds, folder / "model.onnx"
    with explained("compile", "The runtime cannot run this candidate", _HINT):
        session, fused = save_optimized(Path(request.graph), folder, request.session)
        model, startup = _start(path, sessions.resting(session), feeds)
    tried = Tried(
        session, None, None, size_on_disk(path), sessions.placement(model), fused, startup
    )
    if tried.placement and session.provider not in tried.placement:
        return replace(tried, refusal=f"no node ran on {session.provider}")
    try:
        errors = reference.verify(model.run, request.tolerance, rounds(session))
    except MismatchError as error:
        return replace(tried, refusal=str(error))
    baseline, baseline_startup = start_baseline(sessions.resting(request.baseline), feeds)
    tried = replace(tried, error=max(errors.values()), baseline_startup=baseline_startup)
    if request.seconds:
        timings = timing.measure(baseline, [model.run], feeds, request.seconds, timing.is_decided)
        tried = replace(tried, timing=timings[0])
    del model, baseline
    return _with_ort(tried, folder, reference, request.tolerance)


def rounds(session: Session) -> int:
    """A bound shape runs normally, then is captured, then replayed: verify all three."""
    return 3 if session.pinned else 1


def _with_ort(tried: Tried, folder: Path, reference: Reference, tolerance: float) -> Tried:
    if tried.size_bytes > LARGE:
        return replace(tried, no_ort="the .ort format cannot hold more than 2 GB")
    try:
        save_ort(folder, tried.session)
        model, startup = _start(folder / "model.ort", tried.session, reference.probes[0].feeds)
        reference.check(reference.probes[0], model.run, tolerance)
    except Exception as error:
        (folder / "model.ort").unlink(missing_ok=True)
        return replace(tried, no_ort=brief(error, 200))
    return replace(tried, ort_startup=startup)


def race(request: Race) -> Raced:
    feeds = Reference.load().probes[0].feeds
    pairs = zip(request.graphs, request.sessions, strict=True)
    calls = [sessions.open_model(graph, sessions.resting(session)).run for graph, session in pairs]
    baseline, _ = start_baseline(sessions.resting(request.baseline), feeds)
    return Raced(tuple(timing.measure(baseline, calls, feeds, request.seconds)))
