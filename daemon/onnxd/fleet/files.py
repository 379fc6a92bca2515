"""Files by digest: cut into chunks, and kept in a worker's bounded cache."""

import contextlib
import hashlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from onnxd.files import file_digest
from onnxd.fleet.protocol import CHUNK_BYTES, Blob

# A file's name, and where in it the piece starts and how long it is.
Piece = tuple[str, int, int]
_MAX_PIECES_PER_CHUNK = 2000


def chunks(sizes: Mapping[str, int]) -> Iterator[list[Piece]]:
    """Group files into chunks. A large file is split, and small ones share a chunk."""
    chunk: list[Piece] = []
    room = CHUNK_BYTES
    for name, size in sizes.items():
        for offset in range(0, max(size, 1), CHUNK_BYTES):
            length = min(size - offset, CHUNK_BYTES)
            if length > room or len(chunk) == _MAX_PIECES_PER_CHUNK:
                yield chunk
                chunk, room = [], CHUNK_BYTES
            chunk.append((name, offset, length))
            room -= length
    if chunk:
        yield chunk


def read_piece(path: Path, offset: int, length: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(length)


def write_piece(path: Path, offset: int, data: bytes) -> None:
    """Append a piece to its file. The pieces must arrive in order."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab" if offset else "wb") as file:
        file.write(data)


def describe(path: Path) -> Blob:
    return Blob(file_digest(path), path.stat().st_size)


def inside(folder: Path, name: str) -> Path:
    if name.startswith("/") or {"", ".", ".."} & set(name.split("/")):
        raise ValueError(f"{name!r} is not a path in a job's folder")
    return folder / name


class Cache:
    """The cache is not trusted: a file is checked against its digest each time it is read."""

    def __init__(self, folder: Path, max_bytes: float) -> None:
        self._folder, self._max_bytes = folder, max_bytes
        folder.mkdir(0o750, parents=True, exist_ok=True)

    def _path(self, digest: str) -> Path:
        if not re.fullmatch("[0-9a-f]{64}", digest):
            raise ValueError(f"{digest!r} is no digest")
        return self._folder / digest

    def receive(self, pieces: Sequence[tuple[str, int, bytes]]) -> None:
        for digest, offset, data in pieces:
            write_piece(self._path(digest), offset, data)

    def copy_out(self, digest: str, target: Path) -> bool:
        """Copy a cached file to `target`. Return False if it is missing or damaged.

        A hard link would not do, since onnx refuses hard-linked external data.
        """
        path, hasher = self._path(digest), hashlib.sha256()
        if not path.exists():
            return False
        target.parent.mkdir(parents=True, exist_ok=True)
        with path.open("rb") as source, target.open("wb") as copy:
            while chunk := source.read(1 << 20):
                hasher.update(chunk)
                copy.write(chunk)
        if hasher.hexdigest() != digest:
            path.unlink()
            return False
        os.utime(path)
        return True

    def move_in(self, digest: str, source: Path) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.utime(source.replace(self._path(digest)))

    def trim(self, max_bytes: float | None = None) -> None:
        """Keep the most recently used files that fit in `max_bytes`, or in the cache's limit."""
        limit = self._max_bytes if max_bytes is None else max_bytes
        statuses = [(path.stat(), path) for path in self._folder.iterdir()]
        kept_bytes = 0
        for status, path in sorted(statuses, key=lambda pair: -pair[0].st_mtime_ns):
            if kept_bytes + status.st_size > limit:
                path.unlink()
            else:
                kept_bytes += status.st_size
