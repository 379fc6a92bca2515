"""Tell a drop that has changed from one whose files this release merely groups in another way."""

from collections.abc import Mapping
from datetime import datetime

from onnxd.inbox.listing import Listing
from onnxd.store.seen import Taken


def is_same_drop(
    listing: Listing, files: Mapping[str, str], before: Taken, rolled_back_ns: int = 0
) -> bool:
    """Whether nobody has changed, removed or added a file since another release took the drop.

    A file that the other release ignored may have come after the drop's job. If it came before
    the model's rollback, it does not count as added, so that the upgrade keeps that rollback.
    """
    common = files.keys() & before.files.keys()
    if not common or any(files[path] != before.files[path] for path in common):
        return False
    if not all(map(listing.holds, before.files.keys() - common)):
        return False
    taken_ns = datetime.fromisoformat(before.created_at).timestamp() * 1e9
    # A file's ctime says when it arrived, unless the whole inbox has been copied or restored since.
    is_copy = all(listing.files[path].ctime > taken_ns for path in common)
    for path in files.keys() - common:
        stamp = listing.files[path]
        arrived_ns = stamp.mtime if is_copy else stamp.ctime
        if arrived_ns > max(taken_ns, rolled_back_ns):
            return False
    return True
