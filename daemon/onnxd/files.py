"""Durable writes and digests."""

import hashlib
import json
import os
import threading
from collections.abc import Callable, Mapping
from pathlib import Path

BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_tree(folder: Path) -> None:
    for path in [*folder.rglob("*"), folder]:
        sync(path)


def replace_text(path: Path, text: str) -> None:
    """A reader sees the old file or the new one, whoever else writes it meanwhile."""
    draft = path.with_name(f".draft-{threading.get_native_id()}")
    try:
        draft.write_text(text, encoding="utf-8")
        draft.chmod(0o644)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def file_digest(path: Path, heartbeat: Callable[[], object] = int) -> str:
    found = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 22):
            heartbeat()
            found.update(chunk)
    return found.hexdigest()


def listing_digest(digests: Mapping[str, str]) -> str:
    """A lone file's own SHA-256; for several, that of their `sha256sum` listing."""
    if len(digests) == 1:
        return next(iter(digests.values()))
    lines = "".join(f"{sha}  {path}\n" for path, sha in sorted(digests.items()))
    return hashlib.sha256(lines.encode()).hexdigest()
