"""List the inbox's files with what tells whether each has changed."""

from __future__ import annotations

import fnmatch
import os
import re
import stat
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

_PARTIAL = re.compile(r".*\.(part|partial|tmp|crdownload|download|incomplete|filepart|aria2)$")
_RSYNC = re.compile(r"\..+\.[A-Za-z0-9]{6}$")


class Stamp(NamedTuple):
    inode: int
    size: int
    mtime: int
    # mv and rsync keep the old mtime, and nothing can keep the ctime.
    ctime: int

    @classmethod
    def of(cls, status: os.stat_result) -> Stamp:
        return cls(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


BROKEN_LINK = Stamp(0, 0, 0, 0)


@dataclass
class Listing:
    """Paths are relative to `root`. `partial` holds transfers that are still under way."""

    root: Path
    files: dict[str, Stamp] = field(default_factory=dict)
    partial: dict[str, Stamp] = field(default_factory=dict)
    unreadable: list[str] = field(default_factory=list)


def list_inbox(root: Path, ignore: Sequence[str]) -> Listing:
    listing = Listing(root)
    ignored = re.compile("|".join(map(fnmatch.translate, [".*", "*~", "__pycache__", *ignore])))
    folders = [("", frozenset[int]())]
    while folders:
        prefix, parents = folders.pop()
        try:
            entries = list(os.scandir(root / prefix))
        except OSError:
            listing.unreadable.append(prefix or ".")
            continue
        for entry in entries:
            path = prefix + entry.name
            partial = _PARTIAL.match(entry.name) or _RSYNC.match(entry.name)
            if not partial and (ignored.match(entry.name) or ignored.match(path)):
                continue
            if not entry.name.isprintable():  # Also true of bytes that are not UTF-8.
                listing.unreadable.append(ascii(path))
                continue
            try:
                status = entry.stat()
            except OSError:
                if entry.is_symlink():
                    listing.files[path] = BROKEN_LINK
                continue
            if stat.S_ISREG(status.st_mode):
                (listing.partial if partial else listing.files)[path] = Stamp.of(status)
            elif stat.S_ISDIR(status.st_mode) and not partial and status.st_ino not in parents:
                folders.append((path + "/", parents | {status.st_ino}))
    return listing
