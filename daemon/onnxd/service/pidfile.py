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
# The file is padded to this size, so that overwriting it needs no new block on a full disk.
_FILE_BYTES = 4096


class AlreadyRunningError(Exception):
    pass


class PidFile:
    def __init__(self, descriptor: int, visiting: bool) -> None:
        self._descriptor = descriptor
        self._facts: dict[str, Any] = {"pid": os.getpid(), "boot": _boot_id(), "visiting": visiting}

    def record_pause(self, paused: str | None) -> None:
        self._write(paused=paused[:300] if paused else None)

    def record_reload(self, refusal: str | None) -> None:
        self._write(
            reloads=self._facts.get("reloads", 0) + 1, refusal=refusal[:300] if refusal else None
        )

    def _write(self, **facts: object) -> None:
        self._facts |= facts
        with contextlib.suppress(OSError):
            os.pwrite(self._descriptor, json.dumps(self._facts).encode().ljust(_FILE_BYTES), 0)


def _boot_id() -> str:
    return BOOT_ID.read_text().strip()


@contextlib.contextmanager
def only_daemon(state: Path, visiting: bool = False) -> Iterator[PidFile]:
    """Hold the state folder's lock, or raise AlreadyRunningError.

    A `visiting` daemon runs a few jobs for `submit`, and a regular daemon waits for it.
    """
    state.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        # Private, since anyone who can open it could hold it and keep the daemon out.
        lock = os.open(state / "daemon.lock", os.O_RDWR | os.O_CREAT, 0o600)
        stack.callback(os.close, lock)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            holder = running_daemon(state)
            if visiting or not holder or not holder["visiting"]:
                first = f", as process {holder['pid']}" if holder else ""
                raise AlreadyRunningError(f"onnxd is already running on {state}{first}.") from None
            print("Waiting for a submitted job to end.", file=sys.stderr)
            fcntl.flock(lock, fcntl.LOCK_EX)
        descriptor = os.open(state / _FILE, os.O_RDWR | os.O_CREAT, 0o644)
        stack.callback(os.close, descriptor)
        pidfile = PidFile(descriptor, visiting)
        pidfile.record_pause(None)
        try:
            yield pidfile
        finally:
            with contextlib.suppress(OSError):
                os.pwrite(descriptor, b"null".ljust(_FILE_BYTES), 0)


def running_daemon(state: Path) -> dict[str, Any] | None:
    """The daemon's `pid`, whether it is only `visiting`, and why it is `paused`."""
    try:
        daemon: dict[str, Any] | None = json.loads((state / _FILE).read_bytes())
    except (OSError, ValueError):
        return None
    if not daemon:
        return None
    same_boot = daemon.pop("boot") == _boot_id()
    return daemon if same_boot and psutil.pid_exists(daemon["pid"]) else None
