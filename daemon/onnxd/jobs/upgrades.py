"""Tell a drop that has changed from one whose files this release merely groups in another way."""

from collections.abc import Mapping
from datetime import datetime

from onnxd.inbox.listing import Listing
from onnxd.store.seen import Taken


def is_same_drop(listing: Listing, files: Mapping[str, str], before: Taken) -> bool:
    """Whether nobody has changed, removed or added a file since another release took it."""
    common = files.keys() & before.files.keys()
    if not common or any(files[path] != before.files[path] for path in common):
        return False
    if not all(map(listing.holds, before.files.keys() - common)):
        return False
    taken_ns = datetime.fromisoformat(before.created_at).timestamp() * 1e9
    # A file's ctime says when it arrived, unless the whole inbox has been copied or restored since.
    is_copy = all(listing.files[path].ctime > taken_ns for path in common)
    added = (listing.files[path] for path in files.keys() - common)
    return all((stamp.mtime if is_copy else stamp.ctime) <= taken_ns for stamp in added)
