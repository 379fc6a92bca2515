"""Find the folder of an adapter's base model."""

import posixpath
from collections.abc import Iterator

from onnxd.inbox import references
from onnxd.inbox.listing import Listing
from onnxd.messages import ADAPTER_CONFIG, MODEL_CONFIG, Drop


def find(listing: Listing, drop: Drop) -> str | None:
    """None if it is the adapter's own folder, or is not in the inbox."""
    folders = map(posixpath.normpath, _candidates(listing, drop))
    found = next((f for f in folders if f"{f}/{MODEL_CONFIG}" in listing.files), None)
    return None if found == drop.source else found


def _option(listing: Listing, drop: Drop) -> str:
    return str(references.options(listing, drop.options or "").get("base", ""))


def _candidates(listing: Listing, drop: Drop) -> Iterator[str]:
    top = drop.source.partition("/")[0]
    if named := _option(listing, drop):
        yield from (f"{posixpath.dirname(drop.options or '')}/{named}", f"{top}/{named}", named)
        return
    # A second stage is trained on another folder of the same drop.
    trained_on = references.trained_on(listing, f"{drop.source}/{ADAPTER_CONFIG}")
    _, is_inside, inner = f"/{trained_on}".rpartition(f"/{top}/")
    if is_inside and ".." not in inner.split("/"):
        yield f"{top}/{inner}"
    folder = drop.source
    while folder:  # A base/ in the inbox itself may be any model.
        yield f"{folder}/base"
        folder = posixpath.dirname(folder)


def mere_bases(listing: Listing, drops: list[Drop]) -> set[str]:
    """The bases that were dropped for their adapters' sake, and so are not published."""
    found = ((drop, find(listing, drop)) for drop in drops)
    return {
        base
        for drop, base in found
        if base and (base.endswith("/base") or _option(listing, drop))
        if f"{base}/{ADAPTER_CONFIG}" not in listing.files
    }
