"""Providers that compile a graph cannot save it, so the graph ships as it is, with their cache."""

import pkgutil
import shutil
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

from onnxd.catalog.providers import provider_of
from onnxd.catalog.tasks import TASKS
from onnxd.files import digest, file_digest
from onnxd.messages import WORK, Compile, Runnable, Session, wire
from onnxd.worker import sessions
from onnxd.worker.errors import explained
from onnxd.worker.providers import probe
from onnxd.worker.reference.probes import Reference, load_rules

# Opens the graph with a session and further provider options, so that the provider compiles it.
FillCache = Callable[[Session, dict[str, str]], None]


def compile_engine(request: Compile) -> Session:
    """Fill the candidate's folder, and return the settings that load it."""
    session, bundle = request.model.session, request.model.bundle.at(request.folder)
    provider, files = provider_of(session), request.model.bundle.files()
    shutil.rmtree(bundle.folder, ignore_errors=True)
    Path(bundle.folder).mkdir(parents=True)
    for file in files:
        shutil.copyfile(file, Path(bundle.folder, file.name))
    if provider.threads_option and session.threads:
        threads = {provider.threads_option: str(session.threads)}
        session = replace(session, provider_options=threads | session.provider_options)
    if not session.cache_option:
        return session
    # Candidates that differ only in how arrays travel share a build, and each gets its own copy.
    unpinned = replace(session, pinned=False)
    # TensorRT's own key leaves out the weights, and has served another checkpoint's.
    digests = [file_digest(file) for file in files]
    key = digest([digests, asdict(unpinned), request.shapes, probe.describe(unpinned)])
    cache = Path(WORK, "engines", key[:16], "cache")

    def fill_cache(session: Session, extra_options: dict[str, str]) -> None:
        # The provider writes into the cache itself, and not into a copy as a loaded model's does.
        options = session.provider_options | extra_options
        options[session.cache_option] = str(cache.absolute())
        in_place = replace(session, provider_options=options, cache_option="")
        model = sessions.open_model(bundle.main, in_place)
        # Some providers compile only at the first run. Only a batch's feeds fit the graph.
        if TASKS[load_rules().task].workload == "batches":
            model.engine.bare_call()(Reference.load().probes[0].feeds)

    record = cache.with_name("session.json")
    if not record.exists():
        shutil.rmtree(cache.parent, ignore_errors=True)
        cache.mkdir(parents=True)
        build = pkgutil.resolve_name(f"{__package__}.{provider.build}")
        with explained("compile", "The provider cannot compile it", "The log has the details."):
            built = build(replace(request, model=Runnable(bundle, unpinned)), cache, fill_cache)
            wire.write(record, built)
    shutil.copytree(cache, bundle.cache)
    return replace(wire.read(record, Session), pinned=session.pinned)


def build_once(request: Compile, cache: Path, fill_cache: FillCache) -> Session:
    fill_cache(request.model.session, {})
    return request.model.session
