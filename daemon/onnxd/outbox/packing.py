"""Copy one artifact of a version, with only the files that it loads."""

import json
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from onnxd.catalog.providers import provider_of
from onnxd.files import file_digest
from onnxd.messages import TOKENIZER, Manifest, Session
from onnxd.outbox import manifest
from onnxd.outbox.publish import ModelFolder
from onnxd.outbox.requirements import write_requirements
from onnxd.outbox.run_py import PACKAGE, RUN_PY


class PackError(Exception):
    pass


def _find(outbox: Path, name: str) -> tuple[Path, Manifest]:
    model, _, version = name.rstrip("/").partition("/")
    try:
        folder = ModelFolder(outbox, model)
    except ValueError as error:
        raise PackError(f"{error}.") from None
    # The link is read once, so that it cannot move between two files.
    number = int(version) if version.isdecimal() else folder.latest()
    is_well_formed = version.isdecimal() or version in ("", "latest")
    if not is_well_formed or number is None or not (found := folder.manifest(number)):
        raise PackError(f'there is no version "{name}" in {outbox}.')
    return folder.path / str(number), found


def _needed_files(version: Manifest, artifact: str) -> dict[str, str]:
    bundle, libraries = version.bundle(artifact), version.artifacts[artifact].session.libraries
    return {
        file: digest
        for file, digest in version.files.items()
        if bundle.holds(file)
        or file in (RUN_PY, TOKENIZER, *libraries)
        or file.startswith(f"{PACKAGE}/")
    }


def _write_manifest(source: Path, target: Path, artifact: str, files: dict[str, str]) -> None:
    """From the stored form, which is the one that the version's own code reads."""
    stored = json.loads((source / manifest.FILE).read_bytes())
    entry = stored["artifacts"][artifact]
    entry["files"].pop("ort", None)
    stored |= {"artifacts": {artifact: entry}, "preference": [artifact], "files": files}
    text = json.dumps(stored, indent=2, ensure_ascii=False)
    (target / manifest.FILE).write_text(text + "\n", encoding="utf-8")


def pack(outbox: Path, name: str, destination: Path, artifact: str | None) -> Manifest:
    """Return the copy's manifest. The copy appears whole, or not at all."""
    source, version = _find(outbox, name)
    artifact = artifact or version.preference[0]
    if artifact not in version.artifacts:
        raise PackError(f'{name} has no "{artifact}"; it has {", ".join(version.artifacts)}.')
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise PackError(f"{destination} is not empty. Give a new folder.")
    packed = replace(version, artifacts={artifact: version.artifacts[artifact]})
    files, destination = _needed_files(version, artifact), destination.resolve()
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".onnxd-", dir=destination.parent) as scratch:
        (staging := Path(scratch, "pack")).mkdir()
        for file, digest in files.items():
            (staging / file).parent.mkdir(parents=True, exist_ok=True)
            if file_digest(shutil.copyfile(source / file, staging / file)) != digest:
                raise PackError(f"{source / file} has changed since it was published.")
        write_requirements(staging, packed)
        files["requirements.txt"] = file_digest(staging / "requirements.txt")
        _write_manifest(source, staging, artifact, files)
        staging.replace(destination)
    return packed


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def hardware_needs(session: Session) -> str:
    """In words. Empty if the artifact runs on any processor."""
    if provider_of(session).on_gpu:
        return "a GPU"
    machine, features = session.requires.get("machine"), session.requires.get("cpu_features", {})
    needs = [f"of the kind {machine}"] if machine else []
    for name, is_needed in features.items():
        needs.append(f"{'with' if is_needed else 'without'} {name.upper()}")
    return f"a processor {', '.join(needs)}" if needs else ""
