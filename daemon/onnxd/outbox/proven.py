"""Check that a version is published with the very bytes that its artifacts were proven with."""

from collections.abc import Callable, Mapping
from pathlib import Path

from onnxd.files import file_digest, listing_digest
from onnxd.messages import SHARED, TOKENIZER, Artifact, StageError
from onnxd.outbox.run_py import PACKAGE, RUN_PY


def _is_used(file: str, name: str, artifact: Artifact) -> bool:
    """Whether the artifact of that name needs this file of the version to give its answers."""
    if file.startswith(f"{name}/"):
        # The proof itself writes the profile, and the form for other tools is made afterwards.
        return file != f"{name}/profile.json" and not file.startswith(f"{name}/{SHARED}/")
    shared_files = (RUN_PY, TOKENIZER, *artifact.session.libraries)
    return file in shared_files or file.startswith(f"{PACKAGE}/")


def _used_digests(digests: Mapping[str, str], name: str, artifact: Artifact) -> dict[str, str]:
    """The package's modules count as one entry, which keeps the manifest short."""
    used, modules = {}, {}
    for file, digest in digests.items():
        if file.startswith(f"{PACKAGE}/"):
            modules[file] = digest
        elif _is_used(file, name, artifact):
            used[file] = digest
    return used | {PACKAGE: listing_digest(modules)}


def digests_to_prove(
    folder: Path, name: str, artifact: Artifact, heartbeat: Callable[[], None]
) -> dict[str, str]:
    """For `Artifact.proven`: the files that its proof is about to load."""
    digests = {}
    for path in sorted(folder.rglob("*")):
        file = path.relative_to(folder).as_posix()
        if path.is_file() and _is_used(file, name, artifact):
            digests[file] = file_digest(path, heartbeat)
    return _used_digests(digests, name, artifact)


def require_proven(artifacts: Mapping[str, Artifact], digests: Mapping[str, str]) -> None:
    """`digests` are those of the files that are about to be published."""
    for name, artifact in artifacts.items():
        final = _used_digests(digests, name, artifact)
        differing = sorted({file for file, _ in final.items() ^ artifact.proven.items()})
        if differing:
            raise StageError(
                "unexpected",
                f"This is a fault in onnxd, not in the drop: {', '.join(differing)} changed "
                f'after the proof of "{name}", so nothing was published.',
                "If onnxd was upgraded during the job, or differs between the fleet's machines, "
                "retry the job with one release everywhere. Otherwise, please report it.",
            )
