from pathlib import Path

import pytest

from onnxd.inbox.listing import Listing, Stamp
from onnxd.inbox.order import is_renamed


@pytest.mark.parametrize(
    ("name", "inode", "mtime", "expected"),
    [
        ("run/best.pt", 7, 100, True),
        ("run/epoch-1-loss=0.25.pt", 7, 150, True),  # It was still being written.
        ("run/epoch-3.pt", 7, 150, False),
        ("run/best.pt", 8, 100, False),
    ],
)
def test_a_reused_inode_is_no_rename(name, inode, mtime, expected):
    then = Listing(Path(), files={"run/epoch-1.pt": Stamp(7, 10, 100, 100)})
    now = Listing(Path(), files={name: Stamp(inode, 10, mtime, 200)})
    assert is_renamed(frozenset(then.files), then, now) == expected
