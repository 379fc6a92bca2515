"""Every way of writing a drop makes exactly one job, once all of it is there."""

import os
import shutil
import signal
import subprocess
import zipfile

import onnx

from models import perceptron, run, save_with_data
from sites import assert_close, normal, wait_for

BYTES = perceptron().SerializeToString()


def test_each_writer_makes_one_job(site):
    site.configure(code="refuse", settle=1)
    outside = site.root / "outside.onnx"
    outside.write_bytes(BYTES)
    (site.inbox / "before.onnx").write_bytes(BYTES)
    for ignored in (".hidden.onnx", "old_net.onnx", "net.onnx.part", "notes.txt"):
        (site.inbox / ignored).write_bytes(BYTES)
    os.mkfifo(site.inbox / "pipe.onnx")
    with site.daemon():
        subprocess.run(["cp", outside, site.inbox / "modèle à moi.onnx"], check=True)
        subprocess.run(
            ["rsync", "-a", "--bwlimit=4", outside, site.inbox / "synced.onnx"], check=True
        )
        subprocess.run(["mv", outside, site.inbox / "moved.onnx"], check=True)
        with (site.inbox / "paused.onnx").open("wb", buffering=0) as writer:
            writer.write(BYTES[:100])
            wait_for(lambda: any("open for writing" in e["reason"] for e in site.logged("waiting")))
            writer.write(BYTES[100:])
        with zipfile.ZipFile(site.inbox / "saved.pt", "w") as archive:  # As torch.save lays it out.
            archive.writestr("saved/data.pkl", "")
        wait_for(lambda: any("a definition" in e["reason"] for e in site.logged("waiting")))
        (site.inbox / "saved.py").write_text("def build_model(): ...")
        site.wait_until_done(6)
        (site.inbox / "last.onnx").write_bytes(BYTES)  # Any second job would come before its own.
        wait_for(lambda: ("last", "succeeded") in site.jobs())
    published = ["before", "last", "modèle à moi", "moved", "paused", "synced"]
    assert sorted(site.jobs()) == sorted(
        [(n, "succeeded") for n in published] + [("saved", "failed")]
    )
    assert list(site.state.glob("jobs/*/snapshot/saved.py"))
    assert site.answer("modèle à moi", features=normal(1, 32))["logits"].shape == (1, 4)


def test_a_folder_waits_for_a_slow_file_that_is_no_part_of_it(site):
    (folder := site.inbox / "net").mkdir()
    (folder / "model.onnx").write_bytes(BYTES)
    with (folder / "rust_model.ot").open("wb") as writer, site.daemon():
        wait_for(lambda: site.logged("waiting"))
        (folder / "tokenizer.json").write_text("{}")
        writer.close()
        site.wait_until_done(1)
    assert site.jobs() == [("net", "succeeded")]
    assert (site.version("net") / "tokenizer.json").exists()


def test_a_late_part_is_waited_for_and_a_missing_one_fails_until_it_arrives(site):
    site.configure(grace=600)
    data = save_with_data(perceptron(), site.root / "net.onnx", "net.data")
    with site.daemon() as daemon:
        shutil.copy(site.root / "net.onnx", site.inbox)
        wait_for(lambda: site.logged("waiting"))
        assert not site.jobs()
        site.configure(grace=0.5)
        daemon.send_signal(signal.SIGHUP)
        site.wait_until_done(1)
        assert "net.data" in site.failure("net")
        shutil.copy(data, site.inbox)
        site.wait_until_done(2)
    assert site.jobs() == [("net", "failed"), ("net", "succeeded")]


def test_only_new_bytes_make_a_new_version(site):
    path, x = site.inbox / "net.onnx", normal(2, 32)
    with site.daemon():
        for seed, versions in ((0, 1), (0, 1), (5, 2), (0, 3)):
            before = site.rows("SELECT * FROM seen")
            onnx.save(perceptron(seed), path)
            wait_for(lambda before=before: site.rows("SELECT * FROM seen") != before)
            site.wait_until_done(versions)
            assert len(site.jobs()) == versions == int(site.version("net").readlink().name)
            (expected,) = run(perceptron(seed), features=x)
            assert_close(site.answer("net", features=x)["logits"], expected)
    assert [row["version"] for row in site.rows("SELECT version FROM best")] == [3]
    # Hashing copies through this folder, so a file in its place would be reported.
    (site.state / "incoming").touch()
    assert "snapshot" not in site.run_once().stderr
    path.touch()
    assert "cannot take a snapshot" in site.run_once().stderr


def test_a_job_works_on_its_snapshot(site):
    (site.inbox / "net.onnx").write_bytes(BYTES)
    with site.daemon():
        wait_for(site.jobs)
        (site.inbox / "net.onnx").unlink()
        site.wait_until_done(1)
        shutil.rmtree(site.inbox)
        wait_for(site.inbox.exists)
        (site.inbox / "again.onnx").write_bytes(BYTES)
        site.wait_until_done(2)
    assert site.jobs() == [("net", "succeeded"), ("again", "succeeded")]


def test_a_training_run_gives_versions_while_it_goes_on_writing(site):
    site.configure(code="refuse", settle=0.5)
    folder = site.inbox / "run"
    folder.mkdir()
    with site.daemon(), (folder / "metrics.csv").open("w", buffering=1) as metrics:
        for epoch in (9, 10, 11):
            onnx.save(perceptron(epoch), folder / f"epoch-{epoch}.onnx")
        wait_for(lambda: metrics.write("0.5\n") and site.jobs() == [("run", "succeeded")] * 3)
    sources = [row["source"] for row in site.rows("SELECT source FROM jobs ORDER BY position")]
    assert sources == [f"run/epoch-{epoch}.onnx" for epoch in (9, 10, 11)]
    assert site.served("run") == "epoch-11.onnx"
