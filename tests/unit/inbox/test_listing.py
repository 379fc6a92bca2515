import os

import pytest

from onnxd.inbox.listing import DropChangedError, list_inbox


@pytest.mark.parametrize("swap", [os.mkfifo, lambda path: path.symlink_to("../../secret")])
def test_a_file_that_is_swapped_after_the_listing_is_not_read(tmp_path, swap):
    (path := tmp_path / "inbox/drop/model.onnx").parent.mkdir(parents=True)
    path.write_text("mine")
    (tmp_path / "secret").write_text("ours")
    listing = list_inbox(tmp_path / "inbox", (), (), 100)
    path.unlink()
    swap(path)
    with pytest.raises(DropChangedError):
        listing.open("drop/model.onnx")


def test_samples_are_listed_under_the_names_that_people_give_them(tmp_path):
    kept = {"m/samples/old_english_sheepdog/1.jpg", "m.samples/9.41\u202fAM.png", "a\u3000b.onnx"}
    for name in (*kept, "old_m.onnx", "m/old_runs/a.pt", "m/samples/.a", "m/samples/a.log", "a\nb"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert set(list_inbox(tmp_path, ["old_*", "*.log"], (), 100).files) == kept
