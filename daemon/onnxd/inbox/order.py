"""What a checkpoint's name and age tell of its place in training."""

import re

from onnxd.inbox.listing import Listing
from onnxd.inbox.parts import model_stem

_COUNTERS = ("version", "epoch", "step", "iter", "checkpoint", "ckpt")
_COUNTED = re.compile(rf"(?i)({'|'.join(_COUNTERS)})s?[-_=]?([0-9]+)")
# Only a whole number is captured.
_FRACTION_OR_WHOLE = re.compile(r"(?<![0-9])[0-9]+\.[0-9]+|([0-9]+)")
_SUPERSEDED = re.compile(r"(?i)(?<![a-z])(prev(ious)?|old|backup|bak)(?![a-z])")


def progress(source: str) -> tuple[tuple[str, ...], tuple[int, ...]]:
    """The counters in a checkpoint's name, such as "epoch", and their numbers.

    Without a known counter, every whole number counts. A fraction, such as a loss, never does.
    """
    folder, _, name = source.partition("/")[2].rpartition("/")
    inner = f"{folder}/{model_stem(name) or name}"
    counted = [(word.lower(), int(number)) for word, number in _COUNTED.findall(inner)]
    counted.sort(key=lambda pair: _COUNTERS.index(pair[0]))
    if not counted:
        counted = [("", int(digits)) for digits in _FRACTION_OR_WHOLE.findall(inner) if digits]
    return tuple(word for word, _ in counted), tuple(number for _, number in counted)


def written(listing: Listing, source: str, files: frozenset[str]) -> int:
    """When the weights were written, in nanoseconds. A backup counts as the oldest."""
    if _SUPERSEDED.search(source.partition("/")[2]):
        return 0
    inside = (path for path in files if path.startswith(f"{source}/") and model_stem(path))
    weights = files & {source, *inside}
    return max((listing.files[path].mtime for path in weights), default=0)


def is_renamed(paths: frozenset[str], then: Listing, now: Listing) -> bool:
    """Whether one of the files is still there, under any name."""
    old_paths = {then.files[path].inode: path for path in paths}
    for path, stamp in now.files.items():
        # The inode alone is no proof: the next checkpoint may get that of a deleted one.
        old = old_paths.get(stamp.inode)
        if old and (stamp.mtime == then.files[old].mtime or progress(path) == progress(old)):
            return True
    return False
