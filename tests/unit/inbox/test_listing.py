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
