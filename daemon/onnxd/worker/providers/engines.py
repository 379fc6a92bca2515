"""Providers that compile a graph cannot save it, so the graph ships as it is, with their cache."""

import pkgutil
import shutil
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

from onnxd import runtime
from onnxd.catalog.providers import provider_of
from onnxd.catalog.tasks import TASKS
from onnxd.files import digest, file_digest
from onnxd.messages import WORK, Compile, Runnable, Session, wire
from onnxd.worker.errors import explained
from onnxd.worker.providers import probe
from onnxd.worker.reference.probes import Reference, load_rules

# It opens the graph with these settings and further options, which fills the cache.
Open = Callable[[Session, dict[str, str]], None]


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
    plain = replace(session, pinned=False)
    # TensorRT's own key leaves out the weights, and has served another checkpoint's.
    key = digest([[*map(file_digest, files)], asdict(plain), request.shapes, probe.describe(plain)])
    cache = Path(WORK, "engines", key[:16], "cache")

    def open_it(session: Session, more: dict[str, str]) -> None:
        more = more | {session.cache_option: str(cache.absolute())}
        opened = runtime.open_session(bundle.main, asdict(session), **more)
        if TASKS[load_rules().task].workload == "batches":  # Some compile at the first run.
            opened.run(None, Reference.load().probes[0].feeds)

    if not (built := cache.with_name("session.json")).exists():
        shutil.rmtree(cache.parent, ignore_errors=True)
        cache.mkdir(parents=True)
        build = pkgutil.resolve_name(f"{__package__}.{provider.build}")
        with explained("compile", "The provider cannot compile it", "The log has the details."):
            wire.write(
                built, build(replace(request, model=Runnable(bundle, plain)), cache, open_it)
            )
    shutil.copytree(cache, bundle.cache)
    return replace(wire.read(built, Session), pinned=session.pinned)


def build_once(request: Compile, cache: Path, open_it: Open) -> Session:
    open_it(request.model.session, {})
    return request.model.session
