"""An inbox that is upgraded where it lies, so that each file's ctime says when it arrived."""

from pathlib import Path

import pytest

from onnxd.inbox.listing import Listing, Stamp
from onnxd.jobs.upgrades import is_same_drop
from onnxd.store.seen import Taken

SECOND = 10**9
# The other release took the drop 100 s into 1970.
BEFORE = Taken({"m/a.onnx": "weights", "m/b.json": "settings"}, "1970-01-01T00:01:40.000Z")


@pytest.mark.parametrize(
    ("files", "arrivals", "rolled_back", "is_same"),
    [
        ({"m/a.onnx": "weights"}, {"m/b.json": 50}, 0, True),
        ({"m/a.onnx": "weights"}, {}, 0, False),
        ({"m/a.onnx": "other weights"}, {"m/b.json": 50}, 0, False),
        (BEFORE.files | {"m/a.csv": "rows"}, {"m/b.json": 50, "m/a.csv": 60}, 0, True),
        (BEFORE.files | {"m/a.csv": "rows"}, {"m/b.json": 50, "m/a.csv": 150}, 0, False),
        (BEFORE.files | {"m/a.csv": "rows"}, {"m/b.json": 50, "m/a.csv": 150}, 200, True),
        (BEFORE.files | {"m/a.csv": "rows"}, {"m/b.json": 50, "m/a.csv": 250}, 200, False),
    ],
)
def test_only_a_change_by_the_user_makes_another_drop(files, arrivals, rolled_back, is_same):
    # Every mtime is old, as after `mv` or `cp -p`.
    stamps = {
        path: Stamp(1, 1, 1, arrived * SECOND)
        for path, arrived in ({"m/a.onnx": 50} | arrivals).items()
    }
    listing = Listing(Path(), files=stamps)
    assert is_same_drop(listing, files, BEFORE, rolled_back * SECOND) == is_same
