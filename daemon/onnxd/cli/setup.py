"""A newcomer's first files: the configuration, and an example drop."""

from __future__ import annotations

import json
import subprocess
import sys
from importlib import resources
from pathlib import Path


def write_config(path: Path, folder: Path) -> bool:
    """Write the commented defaults, with the folders under `folder`, unless `path` exists."""
    if path.exists():
        return False
    text = resources.files("onnxd.cli").joinpath("config.toml").read_text(encoding="utf-8")
    if path.absolute().parent != folder.absolute():
        for name in ("inbox", "outbox", "state"):
            place = json.dumps(str(folder.absolute() / name), ensure_ascii=False)
            text = text.replace(f'{name} = "{name}"', f"{name} = {place}")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return True


def drop_example(inbox: Path) -> None:
    inbox.mkdir(parents=True, exist_ok=True)
    if all(entry.name.startswith(".") for entry in inbox.iterdir()):
        subprocess.run([sys.executable, "-P", "-m", "onnxd.worker.example", inbox], check=True)
