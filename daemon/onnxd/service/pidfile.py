"""One daemon for each state folder, and what it tells `status` even when the disk is full."""

import contextlib
import fcntl
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from onnxd.files import BOOT_ID

_FILE = "daemon.json"
# Always this long, so that writing over it needs no new block.
_BYTES = 4096


class AlreadyRunningError(Exception):
    pass


class PidFile:
    def __init__(self, descriptor: int, visiting: bool) -> None:
        self._descriptor = descriptor
        self._facts: dict[str, Any] = {"pid": os.getpid(), "boot": _boot(), "visiting": visiting}

    def tell(self, paused: str | None) -> None:
        self._write(paused=paused and paused[:300])

    def tell_reload(self, refusal: str | None) -> None:
        self._write(reloads=self._facts.get("reloads", 0) + 1, refusal=refusal and refusal[:300])

    def _write(self, **facts: object) -> None:
        self._facts |= facts
        with contextlib.suppress(OSError):
            os.pwrite(self._descriptor, json.dumps(self._facts).encode().ljust(_BYTES), 0)


def _boot() -> str:
    return BOOT_ID.read_text().strip()


@contextlib.contextmanager
def only_daemon(state: Path, visiting: bool = False) -> Iterator[PidFile]:
    """A `visiting` daemon runs a few jobs for `submit`, and a real one waits for it to end."""
    state.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        # Private, since anyone who can open it could hold it and keep the daemon out.
        lock = os.open(state / "daemon.lock", os.O_RDWR | os.O_CREAT, 0o600)
        stack.callback(os.close, lock)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            found = running_daemon(state)
            if visiting or not found or not found["visiting"]:
                first = f", as process {found['pid']}" if found else ""
                raise AlreadyRunningError(f"onnxd is already running on {state}{first}.") from None
            print("Waiting for a submitted job to end.", file=sys.stderr)
            fcntl.flock(lock, fcntl.LOCK_EX)
        descriptor = os.open(state / _FILE, os.O_RDWR | os.O_CREAT, 0o644)
        stack.callback(os.close, descriptor)
        pidfile = PidFile(descriptor, visiting)
        pidfile.tell(None)
        try:
            yield pidfile
        finally:
            with contextlib.suppress(OSError):
                os.pwrite(descriptor, b"null".ljust(_BYTES), 0)


def running_daemon(state: Path) -> dict[str, Any] | None:
    """Its `pid`, whether it is only `visiting`, and why it is `paused`."""
    try:
        found: dict[str, Any] | None = json.loads((state / _FILE).read_bytes())
    except (OSError, ValueError):
        return None
    alive = found and found.pop("boot") == _boot() and psutil.pid_exists(found["pid"])
    return found if alive else None
