"""Workers that hang, crash or grow, and a daemon that is stopped or killed under them."""

import json
import shlex
import subprocess

import onnx
import psutil
import pytest

from models import perceptron
from sites import script, wait_for

HANGS = script("import time; print('hanging'); time.sleep(600)")


def hanging_workers(site, daemon, text=HANGS):
    (site.inbox / "hangs.py").write_text(text)
    wait_for(lambda: any("hanging" in p.read_text() for p in site.state.glob("jobs/*/logs/*.log")))
    return psutil.Process(daemon.pid).children(recursive=True)


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_hang_fails_only_its_own_job(site):
    site.configure(more="[limits]\ntrain_seconds = 0.5")
    (site.inbox / "hangs.py").write_text(HANGS)
    onnx.save(perceptron(), site.inbox / "next.onnx")
    assert site.run_once().returncode == 1
    assert "within 0.5 s" in site.failure("hangs") and site.version("next")
    assert "limits.train_seconds" in site.failure("hangs")


def test_a_crash_is_tried_again_and_it_or_a_glutton_fails_only_its_own_job(site):
    site.configure(more="[limits]\nmemory_gb = 0.6")
    once = script(
        """
        import os, pathlib, shutil
        mark = pathlib.Path(output_dir).parent / "crashed"
        if not mark.exists():
            mark.touch()
            os.kill(os.getpid(), 9)
        return shutil.copy("net.bin", output_dir)
        """
    )
    (site.inbox / "a-once").mkdir()
    (site.inbox / "a-once/train.py").write_text(once)
    (site.inbox / "a-once/net.bin").write_bytes(perceptron().SerializeToString())
    (site.inbox / "b-crashes.py").write_text(script("import os; print('last words'); os.abort()"))
    (site.inbox / "c-grows.py").write_text(script("import time; x = b'x' * 10**9; time.sleep(60)"))
    (site.inbox / "d-prints.py").write_text(script("print('x' * 40_000_000); return 'end'"))
    onnx.save(perceptron(), site.inbox / "e.onnx")
    assert site.run_once().returncode == 1
    assert site.version("a-once") and len(list(site.state.glob("jobs/1/logs/*train.log"))) == 2
    assert 'b-crashes.py", line 2' in (site.state / "jobs/2/logs/02-train.log").read_text()
    assert "0.6 GB" in site.failure("c-grows") and "limits.memory_gb" in site.failure("c-grows")
    assert (site.state / "jobs/4/logs/01-train.log").stat().st_size < 17 << 20
    assert site.jobs()[4] == ("e", "succeeded")

    assert "SIGABRT" in site.failure("b-crashes")
    logs = sorted(site.state.glob("jobs/2/logs/*.log"))
    assert len(logs) == 2 and "last words" in logs[1].read_text()
    assert site.rows("SELECT log FROM failures WHERE job_id = 2") == [{"log": str(logs[1])}]
    command = shlex.split(site.failure("b-crashes").partition("reproduce it: ")[2])
    again = subprocess.run(command, capture_output=True, text=True)
    assert again.returncode == 1 and "last words" in again.stdout and "SIGABRT" in again.stdout


def test_sigterm_requeues_and_a_second_daemon_is_refused(site):
    with site.daemon() as daemon:
        workers = hanging_workers(site, daemon)
        second = site.run_once()
        assert second.returncode == 2 and f"process {daemon.pid}" in second.stderr
        daemon.terminate()
        assert daemon.wait(10) == 0
    assert site.jobs() == [("hangs", "queued")]
    assert all(map(gone, workers)) and (site.state / "jobs/1/snapshot/hangs.py").exists()
    assert "No daemon is running" in site.command("status").stdout


@pytest.mark.parametrize("code", ["sandbox", "trust"])
def test_no_worker_outlives_a_killed_daemon_and_its_job_goes_to_the_back(site, code):
    site.configure(code=code)
    spawn = f"subprocess.Popen(['sleep', '600'], start_new_session={code == 'sandbox'})"
    text = script(f"import subprocess, time; {spawn}; print('hanging'); time.sleep(600)")
    with site.daemon() as daemon:
        workers = hanging_workers(site, daemon, text)
        onnx.save(perceptron(), site.inbox / "next.onnx")
        wait_for(lambda: len(site.jobs()) == 2)
        daemon.kill()
    assert len(workers) > 2
    wait_for(lambda: all(map(gone, workers)), 10)
    site.configure(code="refuse")
    lines = map(json.loads, site.run_once().stderr.splitlines())
    assert [line["job"] for line in lines if line["event"] == "started"] == [2, 1]
    assert '"refuse"' in site.failure("hangs")


def test_cancel_ends_a_running_or_queued_job_and_retry_brings_it_back(site):
    with site.daemon() as daemon:
        workers = hanging_workers(site, daemon)
        onnx.save(perceptron(), site.inbox / "net.onnx")
        wait_for(lambda: len(site.jobs()) == 2)
        assert site.command("cancel", "net").returncode == 0
        assert site.command("cancel", "1").returncode == 0
        wait_for(lambda: all(map(gone, workers)), 10)
        assert site.jobs() == [("hangs", "cancelled"), ("net", "cancelled")]
        assert [path.name for path in site.outbox.iterdir()] == ["index.html"]
        assert site.command("retry", "net").returncode == 0
        site.wait_until_done(1)
        refused = site.command("cancel", "net")
    assert site.version("net") and refused.returncode == 1 and "succeeded" in refused.stderr


def test_retry_finds_a_runs_failed_job_behind_a_newer_one(site):
    (site.inbox / "run").mkdir()
    (site.inbox / "run/epoch-1.onnx").write_text("no model")
    onnx.save(perceptron(), site.inbox / "run/epoch-2.onnx")
    site.run_once()
    assert "Job 1 is queued again" in site.command("retry", "run").stdout
    assert "Job 1 is cancelled" in site.command("cancel", "run").stdout


def test_a_required_provider_fails_the_job_until_it_is_retried_without(site):
    site.configure(more="[providers.cpu]\n[providers.cuda]\nrequired = true\ndevice_id = 99")
    onnx.save(perceptron(), site.inbox / "net.onnx")
    assert site.run_once().returncode == 1
    assert "cuda is required" in site.failure("net")
    site.configure()
    assert site.command("retry", "net").returncode == 0
    assert site.run_once().returncode == 0
    assert site.jobs() == [("net", "succeeded")] and not list(site.outbox.glob("net/failed-*"))
    assert site.command("retry", "net").returncode == 1
