"""What a checkpoint's name and age tell of its place in training."""

import re

from onnxd.inbox.listing import Listing
from onnxd.inbox.parts import model_stem

_COUNTERS = ("version", "epoch", "step", "iter", "checkpoint", "ckpt")
_COUNTED = re.compile(rf"(?i)({'|'.join(_COUNTERS)})s?[-_=]?([0-9]+)")
_SUPERSEDED = re.compile(r"(?i)(?<![a-z])(prev(ious)?|old|backup|bak)(?![a-z])")


def progress(source: str) -> tuple[tuple[str, ...], tuple[int, ...]]:
    """What its name counts, and how far. A fraction, such as a loss, counts nothing."""
    folder, _, name = source.partition("/")[2].rpartition("/")
    inner = f"{folder}/{model_stem(name) or name}"
    found = [(word.lower(), int(number)) for word, number in _COUNTED.findall(inner)]
    found.sort(key=lambda own: _COUNTERS.index(own[0]))
    found = found or [
        ("", int(own)) for own in re.findall(r"(?<![0-9])[0-9]+\.[0-9]+|([0-9]+)", inner) if own
    ]
    return tuple(word for word, _ in found), tuple(number for _, number in found)


def written(listing: Listing, source: str, files: frozenset[str]) -> int:
    """When its weights were, in nanoseconds. A backup counts as older than anything else."""
    if _SUPERSEDED.search(source.partition("/")[2]):
        return 0
    own = (path for path in files if f"{path}/".startswith(f"{source}/") and model_stem(path))
    return max((listing.files[path].mtime for path in own), default=0)


def is_renamed(paths: frozenset[str], then: Listing, now: Listing) -> bool:
    """Whether one of them is still there. The next checkpoint may get a deleted one's inode."""
    before = {then.files[path].inode: path for path in paths}
    return any(
        stamp.mtime == then.files[old].mtime or progress(path) == progress(old)
        for path, stamp in now.files.items()
        if (old := before.get(stamp.inode))
    )
