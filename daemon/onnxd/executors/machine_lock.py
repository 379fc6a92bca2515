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
    # The lock is a folder, so that a user with read-only access to the state can take it too.
    with contextlib.suppress(OSError):
        folder.mkdir()
        folder.chmod(0o755)
        owner = folder.parent.stat()  # Leave no root-owned folder in the daemon's state.
        os.chown(folder, owner.st_uid, owner.st_gid, follow_symlinks=False)
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(FileNotFoundError):  # No daemon has ever run here.
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, descriptor)
            while not _try_lock(descriptor, mode):
                time.sleep(_POLL_SECONDS)
                waiting(_POLL_SECONDS)
        yield


def _try_lock(descriptor: int, mode: int) -> bool:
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
        # A waiting process holds the gate, so that a stream of short requests cannot starve it.
        with _held(lock.with_name(f"{lock.name}-gate"), fcntl.LOCK_EX, waiting):
            stack.enter_context(_held(lock, fcntl.LOCK_EX if alone else fcntl.LOCK_SH, waiting))
        yield


def between_timings(
    lock: Path, waiting: Callable[[float], object] = float
) -> contextlib.AbstractContextManager[None]:
    """Share the machine for short work.

    This skips the gate, which a timing may hold for hours while it waits for a training script.
    """
    return _held(lock, fcntl.LOCK_SH, waiting)
