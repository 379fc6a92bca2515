"""The folders that a sandbox has mounted. A job's files are lent to them for each request.

A sandbox's mounts are fixed when it starts, and a start costs two seconds of imports. So the
sandbox stays, and the files move, by renames.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

from onnxd.messages import SNAPSHOT, WORK

_MAX_FOLDER_DEPTH = 64
_MAX_PATH_CHARACTERS = 3000


def sanitize(folder: Path, depth: int = 0) -> None:
    """Leave only plain files and folders, so that no link or pipe can mislead the daemon."""
    folder.chmod(0o755)
    for entry in list(os.scandir(folder)):
        path, mode = Path(entry.path), entry.stat(follow_symlinks=False).st_mode
        if (
            stat.S_ISDIR(mode)
            and depth < _MAX_FOLDER_DEPTH
            and len(entry.path) < _MAX_PATH_CHARACTERS
        ):
            sanitize(path, depth + 1)
        elif stat.S_ISDIR(mode):
            _remove_deep(path)
        elif not stat.S_ISREG(mode):
            path.unlink()
        elif stat.S_IMODE(mode) != 0o644:
            path.chmod(0o644)


def _remove_deep(folder: Path) -> None:
    """Remove a tree level by level: it may be too deep for a path or for Python's recursion."""
    folder.chmod(0o700)
    while entries := list(os.scandir(folder)):
        for entry in entries:
            if not entry.is_dir(follow_symlinks=False):
                Path(entry.path).unlink()
                continue
            Path(entry.path).chmod(0o700)
            for inner in list(Path(entry.path).iterdir()):
                if not inner.is_symlink():
                    inner.chmod(0o700)
                inner.rename(folder / os.urandom(8).hex())
            Path(entry.path).rmdir()
    folder.rmdir()


def _move_all(source: Path, target: Path) -> None:
    for path in list(source.iterdir()):
        path.rename(target / path.name)


class Mounts:
    def __init__(self, path: Path) -> None:
        """Raises BlockingIOError if a running process is using `path`."""
        self.path = path
        # A link to the folder of the job whose files are mounted.
        self._job_link = path / "borrower"
        self.readable = path / "job"
        self.writable = path / WORK
        self.scratch = path / "scratch"
        self._lock = os.open(path, os.O_RDONLY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for folder in (self.readable / WORK, self.writable, self.scratch):
                folder.mkdir(parents=True, exist_ok=True)
        except OSError:
            os.close(self._lock)
            raise

    @classmethod
    def make(cls, parent: Path) -> Mounts:
        parent.mkdir(parents=True, exist_ok=True)
        return cls(Path(tempfile.mkdtemp(dir=parent)))

    @contextlib.contextmanager
    def mounted(self, folder: Path | None) -> Iterator[None]:
        """Move the job's files into the mounts for the block. No worker may outlive the block."""
        self._give_back()
        try:
            if folder:
                self._job_link.symlink_to(os.path.relpath(folder, self.path))
                (folder / WORK).mkdir(exist_ok=True)
                (folder / SNAPSHOT).rename(self.readable / SNAPSHOT)
                _move_all(folder / WORK, self.writable)
            yield
        finally:
            self._give_back()

    def _give_back(self) -> None:
        for folder in (self.writable, self.scratch):
            sanitize(folder)
        if self._job_link.is_dir():
            if (self.readable / SNAPSHOT).exists():
                (self.readable / SNAPSHOT).rename(self._job_link / SNAPSHOT)
            if (self._job_link / WORK).is_dir():
                _move_all(self.writable, self._job_link / WORK)
        self._job_link.unlink(missing_ok=True)
        leftovers = [*self.writable.iterdir(), *self.scratch.iterdir(), *self.readable.iterdir()]
        for path in leftovers:
            if path == self.readable / WORK:
                continue
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()

    def remove(self) -> None:
        self._give_back()
        shutil.rmtree(self.path)
        os.close(self._lock)


def recover_mounts(parent: Path) -> None:
    """Return to their jobs the files that a dead process left mounted."""
    for path in parent.glob("*"):
        with contextlib.suppress(BlockingIOError, PermissionError):
            Mounts(path).remove()
