"""List the inbox's files with what tells whether each has changed, and open them safely."""

from __future__ import annotations

import fnmatch
import functools
import os
import re
import stat
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, NamedTuple

from onnxd.messages import DISTRIBUTED_INDEX

MAX_DEPTH = 32
_MAX_TRANSFERS = 1000
_PARTIAL = re.compile(r".*\.(part|partial|tmp|crdownload|download|incomplete|filepart|aria2)$")
_RSYNC = re.compile(r"\..+\.[A-Za-z0-9]{6}$")

# People's names for files hold these, as those of macOS's screenshots do.
_SPACES_AND_JOINERS = re.compile("[\u00a0\u2000-\u200a\u200c\u200d\u202f\u3000]")
_IN_SAMPLES = re.compile(r"(?i)(^|[/.])samples/")
_ALWAYS_IGNORED = re.compile(r"(?s)\..*|.*~|__pycache__")


class Stamp(NamedTuple):
    inode: int
    size: int
    mtime: int
    # mv and rsync keep the old mtime, and nothing can keep the ctime.
    ctime: int

    @classmethod
    def of(cls, status: os.stat_result) -> Stamp:
        return cls(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


# The stamps of entries that cannot be copied. They are listed so that a job can fail and say why.
BROKEN_LINK, OUTSIDE_FILE, OUTSIDE_FOLDER, TOO_MANY, CLOSED_FOLDER = (
    Stamp(0, 0, 0, number) for number in range(5)
)


class DropChangedError(OSError):
    """The drop is no longer as it was listed, and has to settle again."""


@dataclass
class Listing:
    """Paths are relative to `root`. `partial` holds transfers that are still under way."""

    root: Path
    link_targets: Sequence[Path] = ()
    files: dict[str, Stamp] = field(default_factory=dict)
    partial: dict[str, Stamp] = field(default_factory=dict)
    unreadable: list[str] = field(default_factory=list)

    @functools.cached_property
    def _tree(self) -> dict[str, dict[str, bool]]:
        tree: dict[str, dict[str, bool]] = defaultdict(dict)
        for path in self.files:
            folder, _, name = path.rpartition("/")
            tree[folder][name] = True
        for path in list(tree):
            while path:
                path, _, name = path.rpartition("/")
                tree[path][name] = False
        return tree

    def entries(self, folder: str) -> dict[str, bool]:
        """The names in a folder, and whether each is a file."""
        return self._tree.get(folder, {})

    def holds(self, path: str) -> bool:
        return path in self.files or bool(self.entries(path))

    def may_reach(self, path: str, target: Path) -> bool:
        """A folder's links stay in that folder, and a loose file's among the loose files."""
        top, inner, _ = path.partition("/")
        is_inside = target.is_relative_to(self.root / top) if inner else target.parent == self.root
        return is_inside or any(map(target.is_relative_to, self.link_targets))

    def is_unchanged(self, paths: Iterable[str]) -> bool:
        try:
            return all(Stamp.of((self.root / path).stat()) == self.files[path] for path in paths)
        except OSError:
            return False

    def open(self, path: str) -> BinaryIO:
        """Open the file that was listed, and not a link or a pipe that has taken its name."""
        descriptor = os.open(self.root / path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        try:
            opened = Path(f"/proc/self/fd/{descriptor}").readlink()
            status = os.fstat(descriptor)
            same = stat.S_ISREG(status.st_mode) and Stamp.of(status) == self.files[path]
            if not same or not self.may_reach(path, opened):
                raise DropChangedError
            return os.fdopen(descriptor, "rb")
        except OSError:
            os.close(descriptor)
            raise


def list_inbox(
    root: Path,
    ignore: Sequence[str],
    link_targets: Sequence[Path],
    max_files: int,
    enters: Callable[[str], bool] = bool,
) -> Listing:
    """`enters` picks the folders to list, among those that lie right in `root`."""
    listing, counts = Listing(root, link_targets), Counter[str]()
    ignored = [re.compile(fnmatch.translate(pattern)) for pattern in ignore]
    folders = [("", frozenset[int]())]
    while folders:
        prefix, parents = folders.pop()
        top = prefix.partition("/")[0]
        try:
            with os.scandir(root / prefix) as entries:
                for entry in entries:
                    if not top and not enters(entry.name) and Path(entry).is_dir():
                        continue
                    counts[top] += 1
                    if top and counts[top] > max_files:
                        break
                    inode = _add(listing, prefix + entry.name, entry, ignored)
                    if inode is not None and inode not in parents and len(parents) < MAX_DEPTH:
                        folders.append((f"{prefix}{entry.name}/", parents | {inode}))
        except PermissionError:
            listing.unreadable.append(prefix or ".")
            if prefix and prefix.count("/") == 1 and top != "lost+found":
                listing.files[top] = CLOSED_FOLDER
        except OSError:
            listing.unreadable.append(prefix or ".")
    if crowded := {top for top, count in counts.items() if top and count > max_files}:
        listing.files = {
            path: stamp
            for path, stamp in listing.files.items()
            if path.partition("/")[0] not in crowded
        }
        listing.files |= dict.fromkeys(crowded, TOO_MANY)
    return listing


def _is_ignored(path: str, name: str, patterns: list[re.Pattern[str]]) -> bool:
    """Among samples, a pattern must match the whole path. "old_english_sheepdog" is a class."""
    forms = [path] if _IN_SAMPLES.search(path) else [name, path]
    is_unwanted = any(pattern.match(form) for pattern in patterns for form in forms)
    return is_unwanted or bool(_ALWAYS_IGNORED.fullmatch(name))


def _add(
    listing: Listing, path: str, entry: os.DirEntry[str], ignored: list[re.Pattern[str]]
) -> int | None:
    """List a file. For a folder that is to be entered, return its inode."""
    partial = _PARTIAL.match(entry.name) or _RSYNC.match(entry.name)
    is_index = entry.name == DISTRIBUTED_INDEX and not entry.is_dir()  # Hidden, but a model's part.
    if not partial and not is_index and _is_ignored(path, entry.name, ignored):
        return None
    # Bytes that are not UTF-8 are not printable either.
    if not _SPACES_AND_JOINERS.sub("", entry.name).isprintable():
        listing.unreadable.append(ascii(path))
        return None
    try:
        status = entry.stat()
    except OSError:
        if entry.is_symlink() and not partial:
            listing.files[path] = BROKEN_LINK
        return None
    is_folder = stat.S_ISDIR(status.st_mode)
    if entry.is_symlink():
        # A linked folder is judged as its files will be.
        inner = f"{path}/" if is_folder else path
        if not listing.may_reach(inner, Path(os.path.realpath(entry.path))):
            if not partial:
                listing.files[path] = OUTSIDE_FOLDER if is_folder else OUTSIDE_FILE
            return None
    if stat.S_ISREG(status.st_mode):
        if not partial:
            listing.files[path] = Stamp.of(status)
        elif len(listing.partial) < _MAX_TRANSFERS:
            listing.partial[path] = Stamp.of(status)
    return status.st_ino if is_folder and not partial else None
