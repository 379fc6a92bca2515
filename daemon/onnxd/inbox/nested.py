"""Whether a file in a drop's subfolder is the part that its name suggests."""

import posixpath

from onnxd.inbox import references
from onnxd.inbox.listing import Listing
from onnxd.messages import MODEL_CONFIG, MODULE_FOLDER


def is_part(listing: Listing, path: str) -> bool:
    *_, folder, name = path.split("/")
    if name == MODEL_CONFIG and not MODULE_FOLDER.fullmatch(folder):  # It may be a trainer's.
        return references.describes_model(listing, path) or references.names_labels(listing, path)
    return not name.endswith(".py") or _is_own_definition(listing, path)


def is_same(listing: Listing, first: str, second: str) -> bool:
    if first not in listing.files or second not in listing.files:
        return False
    return references.digest(listing, first) == references.digest(listing, second)


def _is_own_definition(listing: Listing, path: str) -> bool:
    """A helper of the drop's definition is none. Nor is a mere copy, which may lack its files."""
    top, subfolder, *_ = path.split("/")
    outer, folder = f"{top}/model.py", posixpath.dirname(path)
    defines = {"build_model", "example_inputs"} & references.words(listing, path)
    if not defines or subfolder in references.imported_packages(listing, outer):
        return False
    quoted = references.quoted_names(listing, path)
    return not is_same(listing, path, outer) or any(
        not is_same(listing, f"{folder}/{name}", f"{top}/{name}")
        for name in listing.entries(folder).keys() & listing.entries(top).keys()
        if name.endswith(".py") or name in quoted
    )
