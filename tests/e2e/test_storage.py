"""Disks that fill or vanish, readers of the database, retention, and consuming the inbox."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx
import pytest

from models import perceptron
from onnxd.store.disk import RESERVE_BYTES
from sites import Site, normal, wait_for


def paused(site):
    return json.loads(site.command("status", "--json").stdout)["daemon"]["paused"]


def test_an_outbox_that_is_missing_or_read_only_pauses_the_queue(site):
    gate = site.gate()
    with site.daemon():
        wait_for((site.outbox / "index.html").exists)
        shutil.rmtree(site.outbox)
        gate.drop("net", perceptron())
        wait_for(lambda: site.logged("queued") and site.logged("paused"))
        assert "Paused: the outbox" in site.command("status").stdout and "missing" in paused(site)
        site.outbox.mkdir(0o555)
        wait_for(lambda: len(site.logged("paused")) == 2)
        assert "read-only" in paused(site) and site.jobs() == [("net", "queued")]
        site.outbox.chmod(0o755)
        wait_for(lambda: site.logged("started"))
        assert paused(site) is None

        site.outbox.rename(site.root / "away")  # In mid-job.
        gate.open(perceptron())
        wait_for(lambda: len(site.logged("paused")) == 3)
        (site.root / "away").rename(site.outbox)
        site.wait_until_done(1)
    assert site.manifest("net")["version"] == 1 and not site.rows("SELECT * FROM failures")


@pytest.mark.parametrize("folder", ["state", "outbox"])
def test_a_full_disk_pauses_the_queue_until_there_is_room(site, folder):
    (site.root / folder).mkdir()
    large, spare = perceptron(hidden=320_000).SerializeToString(), RESERVE_BYTES + 8_000_000
    assert len(large) > spare
    mount = f'mount -t tmpfs -o size={10 * len(large)} tmpfs {site.root / folder} && exec "$@"'
    with site.daemon(["unshare", "-Urm", "sh", "-c", mount, "sh"]) as daemon:
        disk = Path(f"/proc/{daemon.pid}/root{site.root}", folder)
        with (filler := disk / "filler").open("wb") as file:
            os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(disk).free - RESERVE_BYTES // 2)
        (site.inbox / "large.onnx").write_bytes(large)
        wait_for(lambda: site.logged("paused"))
        assert "is full" in site.logged("paused")[0]["reason"]
        # Room for the snapshot and for a small job, but not for one more copy of the model.
        room = spare + len(large) * (folder == "state")
        os.truncate(filler, filler.stat().st_size + shutil.disk_usage(disk).free - room)
        wait_for(lambda: any("job 1 needs" in line["reason"] for line in site.logged("paused")))
        onnx.save(perceptron(), site.inbox / "small.onnx")
        wait_for(lambda: site.logged("published"))
        filler.unlink()
        wait_for(lambda: len(site.logged("published")) == 2)
    assert [line["job"] for line in site.logged("published")] == [2, 1]
    assert not site.logged("failed")


def read_only_query(site):
    code = "import sqlite3, sys; print(*sqlite3.connect(sys.argv[1]).execute(sys.argv[2]))"
    view = ["bwrap", "--ro-bind", "/", "/", "--dev", "/dev", sys.executable, "-c", code]
    query = [site.state / "onnxd.db", "SELECT count(*) FROM best"]
    return subprocess.check_output([*view, *query], text=True).strip()


def test_a_reader_needs_no_write_access_and_stalls_nothing(site):
    onnx.save(perceptron(), site.inbox / "a.onnx")
    with site.daemon():
        wait_for(lambda: site.logged("published"))
        assert read_only_query(site) == "(1,)"
    assert read_only_query(site) == "(1,)"
    assert all(path.stat().st_mode & 0o004 for path in site.state.glob("onnxd.db*"))
    assert site.command("prune").returncode == 0 and read_only_query(site) == "(1,)"

    with closing(sqlite3.connect(f"file:{site.state}/onnxd.db?mode=ro", uri=True)) as slow:
        slow.execute("BEGIN").execute("SELECT * FROM results").fetchone()
        onnx.save(perceptron(), site.inbox / "b.onnx")
        with site.daemon() as daemon:
            wait_for(lambda: site.logged("published"), 50)
            daemon.kill()
        assert slow.execute("SELECT count(*) FROM best").fetchone() == (1,)
    assert read_only_query(site) == "(2,)"


def test_retention_and_prune_bound_the_folders_and_keep_latest(site):
    site.configure(more="[retention]\nversions = 3")
    (site.inbox / "run").mkdir()
    for number in range(4):
        onnx.save(perceptron(number), site.inbox / f"run/epoch-{number}.onnx")
    (site.inbox / "run/epoch-4.onnx").write_text("no model")

    def left():
        folders = (site.outbox / "run", site.state / "jobs")
        return [" ".join(sorted(path.name for path in folder.iterdir())) for folder in folders]

    site.run_once()
    assert left() == ["2 3 4 failed-5.txt latest", "2 3 4 5"]
    assert site.command("prune", "--versions", "1", "--dry-run").stdout.count("Would remove") == 4
    assert left() == ["2 3 4 failed-5.txt latest", "2 3 4 5"]
    site.command("prune", "--days", "0")
    assert left() == ["2 3 4 latest", "4"]
    assert "no snapshot" in site.command("retry", "5").stderr and site.jobs()[4][1] == "failed"
    site.command("prune", "--versions", "1")
    # Epoch 3, job 4, was the second to be built.
    assert left() == ["2 latest", "4"] and site.load("run", "cpu")
    assert [path.read_bytes() for path in (site.state / "files").iterdir()] == [
        perceptron(3).SerializeToString()
    ]
    assert [row["path"] is None for row in site.rows("SELECT path FROM jobs")].count(False) == 1
    assert "was pruned" in site.command("show", "1").stdout
    assert "Nothing to remove" in site.command("prune").stdout


def test_consume_removes_only_what_is_published_and_kept(site):
    site.configure(inbox="consume = true")
    onnx.save(perceptron(), site.inbox / "good.onnx")
    np.savez(site.inbox / "good.npz", features=normal(5, 32))
    (site.inbox / "bad.onnx").write_text("no model")
    for path in ("whole/model.onnx", "run/epoch-1.onnx"):
        (site.inbox / path).parent.mkdir()
        onnx.save(perceptron(), site.inbox / path)
        (site.inbox / path).with_name("onnxd.toml").write_text("int8 = false")
    site.run_once()
    left = sorted(str(path.relative_to(site.inbox)) for path in site.inbox.rglob("*"))
    assert left == ["bad.onnx", "run", "run/onnxd.toml"]
    assert {path.name for path in site.state.glob("jobs/*/snapshot/good.*")} == {
        "good.onnx",
        "good.npz",
    }


def test_a_consumed_checkpoint_stays_ahead_of_an_earlier_one_that_arrives_late(site):
    site.configure(inbox="consume = true")
    for seed, epoch in enumerate((10, 2)):
        (site.inbox / "run").mkdir(exist_ok=True)
        onnx.save(perceptron(seed=seed), site.inbox / f"run/epoch-{epoch}.onnx")
        site.run_once()
    assert site.jobs() == [("run", "succeeded")] * 2 and site.manifest("run")["version"] == 1


def test_versions_follow_a_site_that_is_moved(site, tmp_path_factory):
    onnx.save(perceptron(), site.inbox / "net.onnx")
    site.run_once()
    moved = Site(tmp_path_factory.mktemp("moved"))
    shutil.copytree(site.root, moved.root, symlinks=True, dirs_exist_ok=True)
    moved.run_once()
    assert moved.rows("SELECT path FROM jobs")[0]["path"] == str(moved.outbox / "net/1")


def test_a_drop_that_changes_or_goes_in_mid_job_is_finished_from_its_snapshot(site):
    gate = site.gate(inbox="consume = true")
    with site.daemon():
        gate.drop("run", perceptron())
        wait_for(lambda: site.logged("started"))
        (site.inbox / "run/net.bin").write_bytes(perceptron(1).SerializeToString())
        wait_for(lambda: len(site.logged("queued")) == 2)
        gate.open(perceptron())
        wait_for(lambda: len(site.logged("started")) == 2)
        assert (site.inbox / "run/net.bin").exists()
        shutil.rmtree(site.inbox / "run")
        gate.open(perceptron(1))
        site.wait_until_done(2)
    for version in (1, 2):
        published = site.outbox / f"run/{version}/portable/model.onnx"
        assert published.read_bytes() == perceptron(version - 1).SerializeToString()
