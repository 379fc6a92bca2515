"""One daemon for each state folder, and what it tells `status` even when the disk is full."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

_FILE = "daemon.json"
# Always this long, so that writing over it needs no new block.
_BYTES = 4096


class AlreadyRunningError(Exception):
    pass


class Presence:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def tell(self, paused: str | None) -> None:
        text = json.dumps({"pid": os.getpid(), "paused": paused and paused[:600]})
        with contextlib.suppress(OSError):
            os.pwrite(self._descriptor, text.encode().ljust(_BYTES), 0)


@contextlib.contextmanager
def only_daemon(state: Path) -> Iterator[Presence]:
    state.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        # Private, since anyone who can open it could hold it and keep the daemon out.
        lock = os.open(state / "daemon.lock", os.O_RDWR | os.O_CREAT, 0o600)
        stack.callback(os.close, lock)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            first = f", as process {found['pid']}" if (found := running_daemon(state)) else ""
            raise AlreadyRunningError(f"onnxd is already running on {state}{first}.") from None
        descriptor = os.open(state / _FILE, os.O_RDWR | os.O_CREAT, 0o644)
        stack.callback(os.close, descriptor)
        presence = Presence(descriptor)
        presence.tell(None)
        try:
            yield presence
        finally:
            with contextlib.suppress(OSError):
                os.pwrite(descriptor, b"null".ljust(_BYTES), 0)


def running_daemon(state: Path) -> dict[str, Any] | None:
    """Its `pid`, and why it is `paused`."""
    try:
        found: dict[str, Any] | None = json.loads((state / _FILE).read_bytes())
    except (OSError, ValueError):
        return None
    return found if found and psutil.pid_exists(found["pid"]) else None
