"""Providers that compile a graph cannot save it, so the graph ships as it is, with their cache."""

from __future__ import annotations

import hashlib
import json
import shutil
from dataclasses import asdict, replace
from pathlib import Path

from onnxd import runtime
from onnxd.messages import OPENVINO, WORK, Compile, Session, wire
from onnxd.worker import sessions
from onnxd.worker.errors import explained
from onnxd.worker.evaluate.reference import Reference
from onnxd.worker.providers import probe, tensorrt


def compile_engine(request: Compile) -> Session:
    """Fill the candidate's folder, and return the settings that load it."""
    graph, folder, session = Path(request.graph), Path(request.folder), request.session
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    files = sorted(graph.parent.glob(f"{graph.name}*"))
    for file in files:
        shutil.copyfile(file, folder / file.name)
    if session.provider == OPENVINO and session.threads:
        threads = {"num_of_threads": str(session.threads)}
        session = replace(session, provider_options=threads | session.provider_options)
    if not session.cache_option:
        return session
    # Candidates that differ only in how arrays travel share a build, and each gets its own copy.
    plain = replace(session, pinned=False)
    built = Path(WORK, "engines", _key(files, replace(request, session=plain)))
    if not (built / "session.json").exists():
        shutil.rmtree(built, ignore_errors=True)
        (built / "cache").mkdir(parents=True)
        with explained("compile", "The provider cannot compile it", "The log has the details."):
            plain = _build(folder / graph.name, built, replace(request, session=plain))
        wire.write(built / "session.json", plain)
    shutil.copytree(built / "cache", folder / "cache")
    return replace(wire.read(built / "session.json", Session), pinned=session.pinned)


def _key(files: list[Path], request: Compile) -> str:
    """TensorRT's own key leaves out the weights, and has served another checkpoint's."""
    digests = []
    for path in files:
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    described = asdict(replace(request, graph="", folder=""))
    parts = [digests, described, sessions.versions(), probe.hardware(request.session)]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def _build(path: Path, built: Path, request: Compile) -> Session:
    cache = {request.session.cache_option: str((built / "cache").absolute())}

    def build(session: Session, more: dict[str, str]) -> None:
        opened = runtime.open_session(path, asdict(session), **cache, **more)
        opened.run(None, Reference.load().probes[0].feeds)  # Some compile at the first run.

    if request.session.provider == runtime.TENSORRT:
        return tensorrt.build_engine(path, request, built / "cache", build)
    build(request.session, {})
    return request.session
