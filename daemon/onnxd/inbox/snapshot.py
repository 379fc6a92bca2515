"""Copy a drop out of the inbox, so that its job sees the same bytes from start to end."""

from __future__ import annotations

import hashlib
import shlex
from pathlib import Path

from onnxd.inbox.group import Group
from onnxd.inbox.listing import BROKEN_LINK, Listing, Stamp
from onnxd.messages import StageError


class DropChangedError(Exception):
    """The drop changed during the copy, and has to settle again."""


def take_snapshot(listing: Listing, group: Group, target: Path) -> dict[str, str]:
    """Copy the drop's files under `target`, and return the SHA-256 of each."""
    digests = {}
    target.mkdir(parents=True)
    try:
        for path in sorted(group.files):
            digests[path] = _copy(listing, path, target / path)
        if any(Stamp.of((listing.root / p).stat()) != listing.files[p] for p in group.files):
            raise DropChangedError
    except FileNotFoundError as error:
        raise DropChangedError from error
    return digests


def _copy(listing: Listing, path: str, target: Path) -> str:
    source = listing.root / path
    if listing.files[path] == BROKEN_LINK:
        raise StageError(
            "broken-link",
            f"{path} is a link to a file that is not there.",
            "Copy the files themselves with `cp -rL`. A folder in the Hugging Face cache holds "
            "only links, which break when it is copied or moved without -L.",
        )
    try:
        reader = source.open("rb")
    except PermissionError as error:
        raise StageError(
            "unreadable",
            f"{path} cannot be read by the user that onnxd runs as.",
            f"Run `chmod -R a+rX {shlex.quote(str(listing.root / path.partition('/')[0]))}`.",
        ) from error
    digest = hashlib.sha256()
    target.parent.mkdir(parents=True, exist_ok=True)
    with reader, target.open("wb") as writer:
        while chunk := reader.read(1 << 20):
            digest.update(chunk)
            writer.write(chunk)
    return digest.hexdigest()


def drop_digest(digests: dict[str, str]) -> str:
    """A lone file's own SHA-256; for several, that of their `sha256sum` listing."""
    if len(digests) == 1:
        return next(iter(digests.values()))
    lines = "".join(f"{digest}  {path}\n" for path, digest in sorted(digests.items()))
    return hashlib.sha256(lines.encode()).hexdigest()
