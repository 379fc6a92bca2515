"""Save a candidate for its provider, verify it, and take a first look at its speed."""

from collections import Counter
from dataclasses import replace

from onnxd import runtime
from onnxd.catalog.providers import provider_of
from onnxd.messages import MAIN, Convert, Converted, Runnable, Session, Trial, Tried
from onnxd.runtime.cuda import CudaEngine
from onnxd.worker import sessions
from onnxd.worker.benchmark import benchmark
from onnxd.worker.errors import brief, explained
from onnxd.worker.evaluate.loading import Loaded
from onnxd.worker.graph.protos import MAX_SINGLE_FILE_BYTES
from onnxd.worker.providers.compile import save_optimized, save_ort, stamps
from onnxd.worker.reference.probes import Reference
from onnxd.worker.reference.tolerance import MismatchError

_HINT = "Other candidates are not affected. The log has the details."


def trial(request: Trial) -> Tried:
    reference, session = Reference.load(), request.model.session
    bundle, task = request.model.bundle.at(request.folder), reference.rules.task
    operators: Counter[str] | None = None
    with explained("compile", "The runtime cannot run this candidate", _HINT):
        gpu = sessions.gpu_of(session) if provider_of(session).on_gpu else None
        free_before = gpu.free_bytes() if gpu else 0
        if bundle != request.model.bundle:
            session, operators = save_optimized(request.model, bundle, request.unchanged)
        options = runtime.OpenOptions(record_placement=True)
        loaded = Loaded(Runnable(bundle, session), task, options=options)
        model, startup = loaded.model, loaded.first_run(reference.probes[0].feeds)
    fused = sum(count for name, count in (operators or {}).items() if name.endswith("Attention"))
    tried = Tried(session, None, None, bundle.size(), model.placement(), fused, startup)
    if gpu and operators is not None:
        tried = replace(tried, copies=operators["MemcpyToHost"] + operators["MemcpyFromHost"])
    if refusal := _misplaced(model, tried):
        return replace(tried, refusal=refusal)
    try:
        errors = reference.verify(loaded.run, request.tolerance, rounds(session))
    except MismatchError as error:
        return replace(tried, refusal=str(error))
    if isinstance(model.engine, CudaEngine) and model.engine.has_failed_capture():
        return replace(tried, refusal="its CUDA graph could not be captured")
    # The runtime's arena never shrinks, so what is taken now is the peak.
    tried = replace(tried, gpu_bytes=max(free_before - gpu.free_bytes(), 0) if gpu else None)
    if cache := model.engine.graph.cache:
        tried = replace(tried, compiles_again=stamps(cache) != stamps(bundle.cache))
    timed = benchmark(request.benchmark, [loaded.run], reference)
    return replace(tried, error=max(errors.values()), benchmarked=timed)


def _misplaced(model: runtime.Model, tried: Tried) -> str | None:
    session = tried.session
    if tried.placement and session.provider not in tried.placement:
        return f"no node ran on {session.provider}"
    replays = session.provider_options.get("enable_cuda_graph") == "1"
    # Such an input is read once, when it is bound; such an output from memory that is freed.
    if replays and isinstance(model.engine, CudaEngine) and (names := model.engine.ports_on_host()):
        return f'"{names[0]}" is handled on the CPU, which a replay would not do again'
    return None


def rounds(session: Session) -> int:
    """A bound shape runs normally, then is captured, then replayed: verify all three."""
    return 3 if session.pinned else 1


def convert(request: Convert) -> Converted:
    reference, bundle = Reference.load(), request.model.bundle
    if bundle.size() > MAX_SINGLE_FILE_BYTES:
        return Converted(obstacle="the .ort format cannot hold more than 2 GB")
    converted = replace(request.model, bundle=bundle.in_ort_format())
    try:
        save_ort(request.model)
        if MAIN in bundle.carried:  # The final proof verifies that graph against the source.
            return Converted()
        loaded = Loaded(converted, reference.rules.task, spinning=True)
        startup = loaded.first_run(reference.probes[0].feeds)
        original = Loaded(request.model, reference.rules.task)
        reference.require_alike(original.run, loaded.run, request.tolerance)
    except Exception as error:
        for path in converted.bundle.paths:
            path.unlink(missing_ok=True)
        return Converted(obstacle=brief(error, 200))
    return Converted(startup)
