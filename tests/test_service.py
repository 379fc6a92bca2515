"""Deadlines, crashes, signals and restarts, on real processes."""

import shlex
import sqlite3
import subprocess
from contextlib import closing

import onnx
import psutil
import pytest

from models import perceptron
from sites import wait_for

HANGS = "import time\ndef train_and_export(a, b):\n    open('started', 'w')\n    time.sleep(600)"


def hanging_worker(site, daemon):
    (site.inbox / "hangs.py").write_text(HANGS)
    wait_for((site.state / "jobs/1/snapshot/started").exists)
    return psutil.Process(daemon.pid).children(recursive=True)


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_hang_or_a_crash_fails_only_its_own_job(site):
    site.configure(more="[limits]\ntrain_seconds = 5")
    (site.inbox / "a-hangs.py").write_text(HANGS)
    (site.inbox / "b-crashes.py").write_text("import os\ndef train_and_export(a, b): os.abort()")
    onnx.save(perceptron(), site.inbox / "c.onnx")
    assert site.run_once().returncode == 1
    assert "within 5 s" in site.failure("a-hangs")
    assert "SIGABRT" in site.failure("b-crashes")
    assert site.jobs()[2] == ("c", "succeeded")
    folder, _, *command = shlex.split(site.failure("b-crashes").partition("reproduce it: cd ")[2])
    assert subprocess.run(command, cwd=folder).returncode == -6


def test_sigterm_requeues_and_a_second_daemon_is_refused(site):
    with site.daemon() as daemon:
        workers = hanging_worker(site, daemon)
        second = site.run_once()
        assert second.returncode == 2 and f"process {daemon.pid}" in second.stderr
        daemon.terminate()
        assert daemon.wait(10) == 0
    assert site.jobs() == [("hangs", "queued")]
    wait_for(lambda: all(map(gone, workers)), 10)


def test_no_worker_outlives_a_killed_daemon_and_the_job_runs_again(site):
    with site.daemon() as daemon:
        workers = hanging_worker(site, daemon)
        daemon.kill()
    assert len(workers) == 2
    wait_for(lambda: all(map(gone, workers)), 10)
    site.configure(code="refuse")
    site.run_once()
    assert site.rows("SELECT state, attempts FROM jobs") == [{"state": "failed", "attempts": 2}]


def test_a_version_that_was_renamed_but_not_recorded_is_accepted(site):
    onnx.save(perceptron(), site.inbox / "net.onnx")
    site.run_once()
    best = site.rows("SELECT * FROM best")
    (site.outbox / "net/latest").unlink()
    with closing(sqlite3.connect(site.state / "onnxd.db")) as db:
        db.executescript(
            "UPDATE job SET state = 'running', version = NULL; DELETE FROM result; "
            "DELETE FROM latest"
        )
    site.run_once()
    assert sorted(path.name for path in (site.outbox / "net").iterdir()) == ["1", "latest"]
    assert best and site.rows("SELECT * FROM best") == best


def test_a_required_provider_fails_the_job_until_it_is_retried_without(site):
    site.configure(more="[providers.cpu]\n[providers.cuda]\nrequired = true")
    if site.command("doctor").returncode == 0:
        pytest.skip("this machine has a GPU")
    onnx.save(perceptron(), site.inbox / "net.onnx")
    assert site.run_once().returncode == 1
    assert "cuda is required" in site.failure("net")
    site.configure()
    assert site.command("retry", "net").returncode == 0
    assert site.run_once().returncode == 0
    assert site.jobs() == [("net", "succeeded")] and not list(site.outbox.glob("net/failed-*"))
    assert site.command("retry", "net").returncode == 1
