import shutil

import pytest

from models import perceptron, save_with_data
from onnxd.inbox.group import find_drops
from onnxd.inbox.listing import list_inbox
from onnxd.inbox.pool import FilePool
from onnxd.inbox.snapshot import take_snapshot


@pytest.fixture
def pool(site):
    for epoch in (1, 2):
        site.put(f"run/epoch-{epoch}.onnx", perceptron(epoch))
    site.put("run/samples.csv", "rows")
    return FilePool(site.root / "files")


def snapshot(site, pool, name, index=0):
    listing = list_inbox(site.inbox, (), (), 100)
    take_snapshot(listing, find_drops(listing)[index], site.root / name, pool)
    return site.root / name / "run"


def test_a_shared_file_is_stored_once_and_goes_with_its_last_snapshot(site, pool):
    first = snapshot(site, pool, "first")
    second = snapshot(site, pool, "second", 1)
    after_restart = snapshot(site, FilePool(site.root / "files"), "third", 1)
    assert (first / "samples.csv").stat().st_nlink == 4
    assert (site.inbox / "run/samples.csv").stat().st_nlink == 1
    counts = []
    for folder in (first, second, after_restart):
        shutil.rmtree(folder)
        pool.prune()
        counts.append(len(list((site.root / "files").iterdir())))
    assert counts == [2, 2, 0]
    assert (snapshot(site, pool, "after pruning", 1) / "samples.csv").read_text() == "rows"


def test_a_stored_file_that_was_written_to_is_not_handed_out(site, pool):
    (snapshot(site, pool, "first") / "samples.csv").write_text("junk")
    assert (snapshot(site, pool, "second", 1) / "samples.csv").read_text() == "rows"


def test_a_changed_file_leaves_the_earlier_snapshot_alone(site, pool):
    first = snapshot(site, pool, "first")
    site.put("run/samples.csv", "more rows")
    second = snapshot(site, pool, "second")
    assert [(run / "samples.csv").read_text() for run in (first, second)] == ["rows", "more rows"]


def test_external_data_is_never_linked(site, pool):
    save_with_data(perceptron(), site.inbox / "run/epoch-1.onnx", "weights/data")
    assert (snapshot(site, pool, "first") / "weights/data").stat().st_nlink == 1
