"""One copy of each dropped file, which the snapshots of all jobs share by hard links."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path

from onnxd.inbox.listing import Stamp

# The mtime of each stored file. A file with another mtime has been written to, by trusted code.
_UNTOUCHED_NS = 1_000_000_000 * 10**9


class FilePool:
    """A file system that refuses a link only costs room: the snapshot keeps its own copy."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # The digests of the last drop's files, by stamp. A run's next checkpoint shares many.
        self._digests: dict[Stamp, str] = {}

    def _link(self, digest: str, target: Path) -> bool:
        """Replace `target` with a link to the stored file, if there is one."""
        stored, draft = self._folder / digest, target.with_name(f".{digest}")
        try:
            if stored.stat().st_mtime_ns != _UNTOUCHED_NS:
                stored.unlink()
                return False
            os.link(stored, draft)
        except OSError:
            return False
        draft.replace(target)
        draft.unlink(missing_ok=True)  # A rename does nothing between two links to one file.
        return True

    def link_known(self, stamp: Stamp, target: Path) -> str | None:
        """Place a file without reading it again, and return its digest."""
        digest = self._digests.get(stamp)
        return digest if digest and self._link(digest, target) else None

    def store(self, files: Mapping[Path, tuple[Stamp, str]]) -> None:
        """Sync the files first, or a crash could leave a torn file under a digest."""
        self._folder.mkdir(0o750, exist_ok=True)
        for path, (_, digest) in files.items():
            if not self._link(digest, path):
                with contextlib.suppress(OSError):
                    os.utime(path, ns=(_UNTOUCHED_NS, _UNTOUCHED_NS))
                    os.link(path, self._folder / digest)
        self._digests = dict(files.values())

    def prune(self) -> None:
        """Remove the files that no snapshot holds any longer."""
        for path in self._folder.glob("*"):
            with contextlib.suppress(FileNotFoundError):
                if path.stat().st_nlink == 1:
                    path.unlink()
