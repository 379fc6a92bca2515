"""A timing has the machine to itself, across processes; all other work shares it."""

import contextlib
import fcntl
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

_POLL_SECONDS = 0.05


@contextlib.contextmanager
def _held(folder: Path, mode: int, waiting: Callable[[float], object]) -> Iterator[None]:
    # A folder, which a user who may only read the state can lock too.
    with contextlib.suppress(OSError):
        folder.mkdir()
        folder.chmod(0o755)
        owner = folder.parent.stat()  # Root leaves nothing of its own in the daemon's folder.
        os.chown(folder, owner.st_uid, owner.st_gid, follow_symlinks=False)
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(FileNotFoundError):  # No daemon has ever run here.
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, descriptor)
            while not _locks(descriptor, mode):
                time.sleep(_POLL_SECONDS)
                waiting(_POLL_SECONDS)
        yield


def _locks(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextlib.contextmanager
def machine_lock(
    lock: Path, alone: bool, waiting: Callable[[float], object] = float
) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        # Whoever waits holds the gate, so that a run of short requests cannot keep it out.
        with _held(lock.with_name(f"{lock.name}-gate"), fcntl.LOCK_EX, waiting):
            stack.enter_context(_held(lock, fcntl.LOCK_EX if alone else fcntl.LOCK_SH, waiting))
        yield


def between_timings(
    lock: Path, waiting: Callable[[float], object] = float
) -> contextlib.AbstractContextManager[None]:
    """For short work. It passes the gate, where a timing may wait hours for a training script."""
    return _held(lock, fcntl.LOCK_SH, waiting)
