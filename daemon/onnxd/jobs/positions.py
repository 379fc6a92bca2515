"""Where a drop belongs among its model's versions. docs/versions.md states these rules."""

import re
from collections.abc import Callable, Mapping, Sequence

from onnxd.inbox.order import progress
from onnxd.store.positions import Earlier, last

_COMPANION = re.compile(r"\.(py|toml|json|ya?ml|txt|np[yz]|jinja|model|so)$|(^|[/.])samples[/.]")


def _weights(files: Mapping[str, str]) -> list[str]:
    return sorted(digest for name, digest in files.items() if not _COMPANION.search(name))


def place(
    source: str,
    files: Mapping[str, str],
    written: int,
    is_there: Callable[[str], object],
    earlier: Sequence[Earlier],
) -> tuple[int, bool]:
    """Its position, and whether it shares that. `earlier` runs from the last position down."""
    if "/" not in source:  # Only a folder's checkpoints have an order of their own.
        return last(earlier)
    before = max(
        (own for own in earlier if own.source == source), key=lambda own: own.id, default=None
    )
    others = (own for own in earlier if own.source != source)
    weights = _weights(files)
    for own in filter(None, (before, *others)) if weights else ():
        if _weights(own.files) == weights:
            return own.position, True
    (counted, mine), (position, _) = progress(source), last(earlier)
    above: tuple[int, ...] | None = None
    for own in earlier:
        its_counted, theirs = progress(own.source)
        is_later = written < (own.written or 0)
        if own.source == source:
            break
        if not counted or its_counted != counted or theirs == mine:
            position = own.position if is_later and is_there(own.source) else position
            continue
        # A name that is written anew starts another run, and numbers that rise again end this one.
        is_same_run = (is_later or (is_there(own.source) and not before)) and theirs <= (
            above or theirs
        )
        if theirs < mine or not is_same_run:
            break
        position, above = own.position, theirs
    return position, False
