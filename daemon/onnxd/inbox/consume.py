"""Remove a published drop from the inbox, for `inbox.consume`."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

from onnxd.inbox.listing import Listing, Stamp


@contextlib.contextmanager
def _folder_of(root: Path, path: PurePosixPath) -> Iterator[int]:
    """Open a file's folder step by step, without following a folder that has become a link."""
    with contextlib.ExitStack() as stack:
        folder = os.open(root, os.O_DIRECTORY)
        stack.callback(os.close, folder)
        for name in path.parts[:-1]:
            folder = os.open(name, os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder)
            stack.callback(os.close, folder)
        yield folder


def remove(listing: Listing, paths: Iterable[str]) -> None:
    """Remove the files that are still as listed, and the folders that this leaves empty."""
    folders: set[PurePosixPath] = set()
    for path in map(PurePosixPath, paths):
        gone = contextlib.suppress(FileNotFoundError, NotADirectoryError)
        with gone, _folder_of(listing.root, path) as folder:
            if Stamp.of(os.stat(path.name, dir_fd=folder)) == listing.files[str(path)]:
                os.unlink(path.name, dir_fd=folder)
                folders.update(path.parents[:-1])
    for path in sorted(folders, reverse=True):
        with contextlib.suppress(OSError), _folder_of(listing.root, path) as folder:
            os.rmdir(path.name, dir_fd=folder)
