"""An upgrade changes nothing that is served. `releases/record_in_use.py` describes the sites."""

import os
import sqlite3
import tarfile
from contextlib import closing

import pytest

from models import perceptron
from releases.record import HERE, RECORDED_AT
from sites import Site

VERSIONS = "SELECT id, model, version, is_latest FROM jobs WHERE model != 'other' ORDER BY id"


def backdate(site, days=3650):
    """This machine's clock may be behind that of the recording."""
    earlier = f"strftime('%Y-%m-%dT%H:%M:%fZ', created_at, '-{days} days')"
    with closing(sqlite3.connect(site.state / "onnxd.db")) as db, db:
        db.execute(f"UPDATE job SET created_at = {earlier}")
    for path in site.inbox.rglob("*"):
        os.utime(path, (path.stat().st_mtime - days * 86400,) * 2)


@pytest.fixture(scope="module", params=["0.1.0", "0.2.0"])
def upgraded(request, tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("in-use"))
    with tarfile.open(HERE / f"{request.param}-in-use.tar.xz") as archive:
        archive.extractall(site.root, filter="data")
    backdate(site.moved_from(RECORDED_AT))
    site.before = site.rows(VERSIONS)
    site.put("other.toml", "int8 = false")
    site.first = site.run_once()
    site.after_first = site.rows(VERSIONS)
    site.put("loose.toml", "int8 = false")
    site.put("rolled/epoch-0.onnx", perceptron(9, width=4, hidden=4))
    os.utime(site.inbox / "rolled/epoch-0.onnx", (1, 1))
    site.run_once()
    return site


def test_an_unchanged_drop_is_not_built_again(upgraded):
    assert upgraded.first.returncode == 0, upgraded.first.stderr
    assert upgraded.after_first == upgraded.before and len(upgraded.before) == 7
    assert "not built again" in upgraded.first.stderr and "loose.csv" in upgraded.first.stderr


def test_a_rollback_and_a_held_version_stay_as_they_were(upgraded):
    for run in ("rolled", "late", "held"):
        assert upgraded.served(run) == "epoch-1.onnx"
    assert upgraded.jobs().count(("rolled", "succeeded")) == 3


@pytest.mark.parametrize("model", ["other", "loose"])
def test_a_file_added_before_or_after_the_first_start_does_start_a_job(upgraded, model):
    manifest = upgraded.manifest(model)
    assert (manifest["version"], manifest["evidence"]) == (2, "real")
    assert manifest["options"]["int8"] is False
