"""Where onnxd meets a trainer, systemd, other users and limits."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

from models import perceptron
from onnxd.executors.machine_lock import machine_lock
from onnxd.inbox.group import find_drops
from onnxd.inbox.listing import list_inbox
from sites import script, wait_for


def test_only_scripts_that_the_definition_names_belong_to_a_checkpoint(tmp_path):
    texts = {"model.py": "import parts.block", "parts/block.py": "from extra import x"}
    for name, text in (texts | dict.fromkeys(["extra.py", "plot.py", "epoch-1.pt"], "x")).items():
        (tmp_path / "run" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "run" / name).write_text(text)
    (group,) = find_drops(list_inbox(tmp_path, (), (), 100))
    assert group.files == {f"run/{name}" for name in (*texts, "extra.py", "epoch-1.pt")}


def test_a_checkpoint_is_secured_during_a_timing_and_a_lost_one_is_recorded(site):
    (run := site.inbox / "run").mkdir()
    with site.daemon(), machine_lock(site.state / "turns", alone=True):
        with (run / "epoch-1.onnx").open("wb") as unfinished:
            onnx.save(perceptron(), run / "epoch-2.onnx")
            wait_for(lambda: site.logged("queued"), 30)
            Path(unfinished.name).unlink()
        wait_for(lambda: site.logged("failed"), 30)
    (row,) = site.rows("SELECT * FROM failures")
    assert "epoch-1.onnx was deleted" in row["message"]


def test_an_early_sighup_does_not_kill_the_daemon(site):
    daemon = site.start("run", "--once", stderr=subprocess.DEVNULL)
    status = Path(f"/proc/{daemon.pid}/status")
    wait_for(lambda: "SigBlk:\t0000000000000001" in status.read_text(), 5)
    daemon.send_signal(signal.SIGHUP)
    assert daemon.wait() == 0


def test_reload_fails_if_the_daemon_refuses(site):
    with site.daemon():
        assert site.command("reload").returncode == 0
        site.configure(more='[paths]\ninbox = "elsewhere"')
        refused = site.command("reload")
    assert refused.returncode == 1 and "needs a restart" in refused.stderr


def test_the_journal_gets_priorities_and_no_escapes(site, monkeypatch):
    (site.inbox / "net.py").write_text(script("raise ValueError('\\x1b[31mred \\x1b]0;title\\a')"))
    with (site.root / "journal").open("w") as journal:
        status = os.fstat(journal.fileno())
        monkeypatch.setenv("JOURNAL_STREAM", f"{status.st_dev}:{status.st_ino}")
        site.start("run", "--once", stderr=journal).wait()
    (line,) = (
        entry for entry in (site.root / "journal").read_text().splitlines() if '"failed"' in entry
    )
    assert line.startswith("<3>{") and "u001b" not in line
    assert "ValueError: red" in site.failure("net") and "\x1b" not in site.failure("net")


@pytest.mark.skipif(os.geteuid(), reason="it changes an owner")
@pytest.mark.parametrize("words", [["prune"], ["run", "--once"], ["cancel", "1"]])
def test_root_does_not_write_into_another_users_state(site, words):
    site.run_once()
    os.chown(site.state / "onnxd.db", 1234, 1234)
    assert "sudo -u '#1234'" in site.command(*words).stderr


def test_a_disk_without_inodes_pauses_the_queue(site):
    onnx.save(perceptron(), site.inbox / "net.onnx")
    site.outbox.mkdir()
    steps = f"mount -t tmpfs -o nr_inodes=9 none outbox && {sys.executable} -m onnxd run --once"
    ran = subprocess.run(["unshare", "-rm", "sh", "-c", steps], cwd=site.root, capture_output=True)
    assert b"no inodes free" in ran.stderr and site.jobs() == [("net", "queued")]


@pytest.mark.skipif(os.cpu_count() < 2, reason="one core is all that there is")
def test_threads_keep_within_the_affinity():
    code = "from onnxd.runtime import default_threads; print(default_threads())"
    core = str(min(os.sched_getaffinity(0)))
    assert subprocess.check_output(["taskset", "-c", core, sys.executable, "-c", code]) == b"1\n"
