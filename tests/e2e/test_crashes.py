"""SIGKILL at each step of publication, and at random, loses and doubles nothing."""

import hashlib
import json
import random
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import onnx

from models import perceptron, run
from onnxd.jobs.lifecycle import MAX_INTERRUPTIONS
from sites import assert_close, normal, wait_for

# The real daemon, which kills itself just before the first system call that matches.
DIES_AT = """
import os, re, sys
pattern = re.compile(sys.argv.pop(1))
def hook(event, arguments):
    if event.startswith(("os.", "shutil.", "open")) and pattern.search(f"{event} {arguments}"):
        os.kill(os.getpid(), 9)
sys.addaudithook(hook)
from onnxd.cli import app
app()
"""
STEPS = [
    r"os.rename .*incoming",
    r"os.rename .*/job/snapshot', .*borrower/snapshot",
    r"open .*logs/\d+-prove-cpu",
    r"open .*version/cpu/model.onnx",
    r"os.mkdir .*outbox/net'",
    r"os.chmod .*\.staging/run.py",
    r"os.rename .*\.staging', .*net/1'",
    r"os.symlink .*\.latest",
    r"os.rename .*\.latest",
    r"os.remove .*failed-1",
    r"shutil.rmtree .*jobs/1/work'",
]


def whole_versions(site):
    """The job behind each visible version, once all its files are seen to be there."""
    jobs = []
    for folder in site.outbox.glob("*/[0-9]*"):
        manifest = json.loads((folder / "manifest.json").read_bytes())
        for name, digest in manifest["files"].items():
            assert hashlib.sha256((folder / name).read_bytes()).hexdigest() == digest
        jobs.append(manifest["job"]["id"])
    assert all(link.exists() for link in site.outbox.glob("*/latest"))
    return sorted(jobs)


def test_a_kill_at_each_step_of_publication(site):
    onnx.save(perceptron(), site.inbox / "net.onnx")
    visible, resumed = [], []
    for step in STEPS:
        command = [sys.executable, "-c", DIES_AT, step, "run", "--once"]
        died = subprocess.run(command, cwd=site.root, capture_output=True, text=True)
        assert died.returncode == -signal.SIGKILL, (step, died.stderr)
        visible.append(whole_versions(site))
        lines = map(json.loads, died.stderr.splitlines())
        resumed.append([line["stage"] for line in lines if line["event"] == "resumed"])
    assert visible == [[]] * 7 + [[1]] * 4
    assert resumed[3][:2] == ["export", "verify"]
    assert site.run_once().returncode == 0
    assert site.jobs() == [("net", "succeeded")] and len(site.rows("SELECT * FROM best")) == 1
    assert sorted(path.name for path in (site.outbox / "net").iterdir()) == ["1", "latest"]
    assert not list(site.state.glob("sandboxes/*")) and not (site.state / "jobs/1/work").exists()
    x = normal(2, 32)
    assert_close(site.answer("net", features=x)["logits"], run(perceptron(), features=x)[0])


def test_random_kills_end_every_job_once_and_latest_follows_the_drops(site):
    rng = random.Random(0)
    (site.inbox / "run").mkdir()
    for number in range(8):
        onnx.save(perceptron(number), site.inbox / f"run/epoch-{number}.onnx")
    for _ in range(6):
        with site.daemon() as daemon:
            wait_for(lambda: site.logged("exported") or len(whole_versions(site)) == 8)
            time.sleep(rng.uniform(0, 0.8))
            daemon.kill()
        whole_versions(site)
    assert site.run_once().returncode == 0
    assert whole_versions(site) == list(range(1, 9)) and site.jobs() == [("run", "succeeded")] * 8
    assert site.manifest("run")["source"]["path"] == "run/epoch-7.onnx"
    assert site.rows("SELECT job_id FROM best") == [{"job_id": 8}]
    assert site.rows("SELECT max(attempts) AS most FROM jobs")[0]["most"] > 1


def test_a_job_that_always_brings_the_daemon_down_ends_at_the_cap(site):
    (site.inbox / "net.onnx").write_text("no model")
    site.run_once()
    with closing(sqlite3.connect(site.state / "onnxd.db")) as db:
        db.executescript(
            f"UPDATE job SET state = 'running', interruptions = {MAX_INTERRUPTIONS};"
            "DELETE FROM failure"
        )
    assert site.run_once().returncode == 1
    assert f"interrupted {MAX_INTERRUPTIONS + 1} times" in site.failure("net")
