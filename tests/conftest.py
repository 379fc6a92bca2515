import gc
import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"

import pytest

from sites import Site

gc.set_threshold(10_000)  # As in a worker, whose code many tests run in this process.


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


@pytest.fixture(scope="module")
def shared_site(tmp_path_factory):
    """One site for a whole file, so that many drops share one start of the daemon."""
    return Site(tmp_path_factory.mktemp("site"))


@pytest.fixture
def job_folder(tmp_path, monkeypatch):
    """The working folder of a worker."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "snapshot").mkdir()
