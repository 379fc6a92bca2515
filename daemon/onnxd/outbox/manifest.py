"""manifest.json: what run.py needs to load a version, and the evidence behind it."""

from __future__ import annotations

import hashlib
import json
import re
import shutil
from collections.abc import Callable, Iterable
from dataclasses import asdict
from importlib import resources
from pathlib import Path
from typing import Any

from onnxd.messages import Session

FORMAT = 1
FILE = "manifest.json"
_ARTIFACT_FILES = r"model\.(onnx|onnx\.data|ort)|profile\.json|cache/(?!.*\.(py.?|so)$).*"


def write_manifest(folder: Path, manifest: dict[str, Any]) -> None:
    text = json.dumps({"format": FORMAT, **manifest}, indent=2, ensure_ascii=False, allow_nan=False)
    (folder / FILE).write_text(text + "\n", encoding="utf-8")


def read_manifest(folder: Path) -> dict[str, Any]:
    manifest: dict[str, Any] = json.loads((folder / FILE).read_bytes())
    return manifest


def keep_only(folder: Path, artifacts: Iterable[str]) -> None:
    """Users put a version on their import path, so a worker must not leave a module in it."""
    own = re.compile(f"({'|'.join(map(re.escape, artifacts))})/({_ARTIFACT_FILES})")
    for path in sorted(folder.rglob("*"), reverse=True):
        name = path.relative_to(folder).as_posix()
        if not path.is_dir():
            if not own.fullmatch(name):
                path.unlink()
        elif not any(path.iterdir()) and not own.fullmatch(f"{name}/"):
            path.rmdir()


def add_support_files(folder: Path, assets: list[Path]) -> None:
    """Add run.py, and the tokenizer or preprocessor files."""
    (folder / "run.py").write_bytes(resources.files("onnxd").joinpath("runtime.py").read_bytes())
    for asset in assets:
        shutil.copyfile(asset, folder / asset.name)


def artifact_entry(folder: Path, name: str, variant: str, session: Session) -> dict[str, Any]:
    files = {kind: f"{name}/model.{kind}" for kind in ("onnx", "ort")}
    libraries = [f"lib/{Path(library).name}" for library in session.libraries]
    return {
        "variant": variant,
        "files": {kind: path for kind, path in files.items() if (folder / path).exists()},
        "session": asdict(session) | {"libraries": libraries},
    }


def file_digests(folder: Path, heartbeat: Callable[[], None]) -> dict[str, str]:
    digests = {}
    for path in sorted(folder.rglob("*")):
        if path.is_file() and path != folder / FILE:
            digest = hashlib.sha256()
            with path.open("rb") as file:
                while chunk := file.read(1 << 22):
                    heartbeat()
                    digest.update(chunk)
            digests[path.relative_to(folder).as_posix()] = digest.hexdigest()
    return digests
