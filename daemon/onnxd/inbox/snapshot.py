"""Copy a drop out of the inbox, so that its job sees the same bytes from start to end."""

import hashlib
import os
import posixpath
import shlex
from pathlib import Path

from onnxd.config import Limits
from onnxd.files import sync_tree
from onnxd.inbox import references
from onnxd.inbox.group import MAX_MODELS_BY_FILES, Group
from onnxd.inbox.listing import (
    BROKEN_LINK,
    CLOSED_FOLDER,
    OUTSIDE_FILE,
    OUTSIDE_FOLDER,
    TOO_MANY,
    DropChangedError,
    Listing,
    Stamp,
)
from onnxd.inbox.pool import FilePool
from onnxd.messages import Drop, StageError, private, sample_name


def size(listing: Listing, group: Group) -> int:
    return sum(listing.files[path].size for path in group.files)


def check(listing: Listing, group: Group, limits: Limits) -> None:
    """Refuse a drop that cannot be copied or is over a limit, before any byte is copied."""

    def over(excess: str, key: str) -> StageError:
        message = f"{group.drop.source} {excess}, over limits.{key} = {getattr(limits, key):g}."
        return StageError("too-large", message, "Drop less, or have that limit raised.")

    if group.crowded:
        message = (
            f"{group.drop.source} holds too many models: their number times that of its files is "
            f"over the limit of {MAX_MODELS_BY_FILES:,}."
        )
        raise StageError("too-large", message, "Move what is no model out of it, or split it.")
    if len(group.drop.model.encode()) > 255:
        message = "The model's name is over the limit of 255 bytes."
        raise StageError("too-large", message, "Give its folder or its file a shorter name.")
    if group.drop.model == "index.html":
        message = "A model cannot be called index.html, which is the outbox's own page."
        raise StageError("bad-name", message, "Give its folder or its file another name.")
    for path in sorted(group.files):
        stamp = listing.files[path]
        if stamp == BROKEN_LINK:
            raise StageError(
                "broken-link",
                f"{_shown(group.drop, path)} is a link to a file that is not there.",
                "Copy the files themselves with `cp -rL`. A folder in the Hugging Face cache "
                "holds only links, which break when it is copied or moved without -L.",
            )
        if stamp in (OUTSIDE_FILE, OUTSIDE_FOLDER):
            raise StageError(
                "outside-drop",
                f"{_shown(group.drop, path)} is a link that leads outside the drop.",
                "Copy the files themselves with `cp -rL`. Or have the administrator add their "
                "folder to inbox.link_targets in config.toml.",
            )
        if stamp == CLOSED_FOLDER:
            raise _unreadable(listing, group, path)
        if stamp == TOO_MANY or len(group.files) > limits.drop_files:
            raise over("holds too many files", "drop_files")
    if (total := size(listing, group)) > limits.drop_gb * 1e9:
        raise over(f"holds {total / 1e9:,.1f} GB", "drop_gb")
    total = sum(references.unpacked_size(listing, path) for path in group.files)
    if total > limits.unpacked_gb * 1e9:
        raise over(f"unpacks to {total / 1e9:,.1f} GB", "unpacked_gb")


def _shown(drop: Drop, path: str) -> str:
    """A file's name for a message. Whatever lies beside a training script may be its data."""
    folder, _, inner = path.partition("/")
    if drop.kind == "script" and inner and not path.endswith(".py"):
        return f"{folder}/{private(inner)}"
    return sample_name(path)


def _unreadable(listing: Listing, group: Group, path: str) -> StageError:
    return StageError(
        "unreadable",
        f"{_shown(group.drop, path)} cannot be read by the user that onnxd runs as.",
        f"Run `chmod -R a+rX {shlex.quote(str(listing.root / path.partition('/')[0]))}`.",
    )


def take_snapshot(listing: Listing, group: Group, target: Path, pool: FilePool) -> dict[str, str]:
    """Copy the drop's files under `target`, durably, and return the SHA-256 of each."""
    digests = {}
    shareable = group.files - _external_data(listing, group)
    target.mkdir(0o750, parents=True)
    try:
        for path in sorted(group.files):
            (target / path).parent.mkdir(parents=True, exist_ok=True)
            digest = None
            if path in shareable:
                digest = pool.link_known(listing.files[path], target / path)
            digests[path] = digest or _copy(listing, group, path, target / path)
        # A file that a trainer deleted while it was read is whole all the same.
        if not listing.is_unchanged(path for path in group.files if (listing.root / path).exists()):
            raise DropChangedError
    except FileNotFoundError as error:
        raise DropChangedError from error
    sync_tree(target)
    pool.store({target / path: (listing.files[path], digests[path]) for path in shareable})
    return digests


def _external_data(listing: Listing, group: Group) -> set[str]:
    """The model's external data, which is never pooled: onnx refuses a hard-linked file."""
    source = group.drop.source
    names = () if source.endswith(".json") else references.referred_files(listing, source)
    return {posixpath.normpath(posixpath.join(posixpath.dirname(source), name)) for name in names}


def _copy(listing: Listing, group: Group, path: str, target: Path) -> str:
    try:
        reader = listing.open(path)
    except PermissionError as error:
        raise _unreadable(listing, group, path) from error
    digest, left = hashlib.sha256(), listing.files[path].size
    with reader:
        with target.open("wb") as writer:
            # No further than its listed size, which the limits have passed.
            while chunk := reader.read(min(left, 1 << 20)):
                digest.update(chunk)
                left -= writer.write(chunk)
        if Stamp.of(os.fstat(reader.fileno()))[:3] != listing.files[path][:3]:
            raise DropChangedError
    return digest.hexdigest()
