"""Read and write a version's manifest.json."""

import json
from dataclasses import asdict
from pathlib import Path

from onnxd.messages import Artifact, ChosenTask, Manifest, wire

FILE = "manifest.json"


def write_manifest(folder: Path, manifest: Manifest) -> None:
    text = json.dumps(asdict(manifest), indent=2, ensure_ascii=False, allow_nan=False)
    (folder / FILE).write_text(text + "\n", encoding="utf-8")


def write_draft(folder: Path, task: ChosenTask, artifacts: dict[str, Artifact]) -> None:
    """Write as much of the manifest as run.py needs to load these artifacts."""
    draft = {"task": task, "artifacts": artifacts}
    (folder / FILE).write_text(json.dumps(draft, default=asdict), encoding="utf-8")


def read_manifest(folder: Path) -> Manifest:
    """Raise ValueError if the file is not a manifest."""
    return wire.decode(Manifest, json.loads((folder / FILE).read_bytes()))
