"""One daemon, a scheduler and two workers, over mutual TLS on loopback."""

import hashlib
import json
import signal
import socket
import ssl
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest

from fleets import Fleet, make_certificates
from models import confident_samples, perceptron, run
from onnxd.fleet.protocol import CHUNK_BYTES
from sites import Site, assert_close, normal, script, wait_for

ALT = "[providers.alt]\nname = 'CPUExecutionProvider'\n"
TABLES = f"""[providers.cpu]\n{ALT}[providers.cpu-big]\nworker_class = "big"\n[providers.cuda]\n"""
# Lets a test hold a worker in mid-job: its search waits while the file "hold" lies in its folder.
HOLDS = """
import pathlib, time
from onnxd.search import plans
explore = plans.explore
def held(search, winner):
    explore(search, winner)
    while pathlib.Path("hold").exists():
        pathlib.Path("held").touch()
        search.target.stages.heartbeat()
        time.sleep(0.05)
    if pathlib.Path("sick").exists():
        raise OSError("a disk has failed")
plans.explore = held
"""


def start(fleet, name):
    if name == "one":
        return fleet.start_worker("one", "[providers.cpu]", 'classes = ["big"]', prelude=HOLDS)
    return fleet.start_worker("two", f"[providers.cpu]\n{ALT}", code="refuse", prelude=HOLDS)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("fleet"), tls=True) as fleet:
        fleet.start_scheduler()
        start(fleet, "one"), start(fleet, "two")
        fleet.site = site = Site(fleet.root / "daemon")
        table = fleet.table("daemon", "wait_seconds = 6")
        site.configure(more=f'providers = ["cpu"]\n{TABLES}{table}')
        fleet.await_workers()
        fleet.daemon = fleet.enter_context(site.daemon())
        yield fleet


def drop(site, name, model=None, providers=("cpu",)):
    (site.inbox / f"{name}.toml").write_text(f"providers = {json.dumps(providers)}")
    onnx.save(model or perceptron(), site.inbox / f"{name}.onnx")


def ended(site, name, count=1):
    done = "SELECT * FROM jobs WHERE model = ? AND finished_at NOT NULL"
    wait_for(lambda: len(site.rows(done, name)) >= count)
    return site.rows(done, name)[-1]


def hosts(site, name):
    return {
        row["provider"]: row["host"]
        for row in site.rows("SELECT * FROM best WHERE model = ?", name)
    }


def hold_a_job(fleet, name):
    """Drop a model, and return the worker that is in the middle of it, and the other one."""
    workers = list(fleet.workers.values())
    for worker in workers:
        (worker.root / "held").unlink(missing_ok=True)
        (worker.root / "hold").touch()
    drop(fleet.site, name)
    wait_for(lambda: any((worker.root / "held").exists() for worker in workers))
    busy, other = sorted(workers, key=lambda worker: not (worker.root / "held").exists())
    (other.root / "hold").unlink()
    return busy, other


def assert_published_once(site, name):
    assert ended(site, name)["state"] == "succeeded"
    assert sorted(path.name for path in (site.outbox / name).iterdir()) == ["1", "latest"]
    x = normal(2, 32)
    assert_close(site.answer(name, features=x)["logits"], run(perceptron(), features=x)[0])


def test_each_provider_goes_to_a_worker_that_offers_it_and_files_cross_once(fleet):
    site, model = fleet.site, perceptron(width=1024, hidden=2500)  # More than one chunk.
    np.savez(site.inbox / "routed.npz", **confident_samples(model, 20, 1024))
    drop(site, "routed", model, ["alt", "cpu-big"])
    assert ended(site, "routed")["state"] == "succeeded"
    assert hosts(site, "routed") == {"alt": "two", "cpu-big": "one"}
    x = normal(3, 1024)
    for provider in ("alt", "cpu-big"):
        found = site.load("routed", provider).run({"features": x})["logits"]
        assert_close(found, run(model, features=x)[0])
    for name, digest in site.manifest("routed")["files"].items():
        assert hashlib.sha256((site.version("routed") / name).read_bytes()).hexdigest() == digest
    assert not list(site.state.glob("sandboxes/*"))
    assert not psutil.Process(fleet.daemon.pid).children()

    sent = [entry["bytes"] for entry in site.logged("sent")]
    assert sum(sent) > 2 * CHUNK_BYTES
    (site.inbox / "routed.toml").write_text('providers = ["alt", "cpu-big"]  # again')
    assert ended(site, "routed", 2)["version"] == 2
    assert sum(entry["bytes"] for entry in site.logged("sent")[len(sent) :]) < CHUNK_BYTES / 8
    changes = site.rows("SELECT provider, speed, agreement FROM changes WHERE model = 'routed'")
    assert len(changes) == 2 and all(row["speed"] and row["agreement"] == 1 for row in changes)


def test_a_workers_own_security_holds_and_its_log_comes_back(fleet):
    site = fleet.site
    for name, provider in (("refused", "alt"), ("confined", "cpu-big")):
        (site.inbox / f"{name}.toml").write_text(f'providers = ["{provider}"]')
        (site.inbox / f"{name}.py").write_text(script(f"open({str(fleet.root / 'worker.key')!r})"))
    ended(site, "refused"), ended(site, "confined")
    assert 'security.code is "refuse"' in site.failure("refused")
    assert "No such file" in site.failure("confined")
    (row,) = site.rows("SELECT * FROM failures WHERE model = 'confined'")
    assert row["stage"] == "train" and "worker.key" in Path(row["log"]).read_text()


def test_jobs_run_side_by_side_and_a_killed_workers_job_is_done_elsewhere(fleet):
    site = fleet.site
    busy, other = hold_a_job(fleet, "orphan")
    joins = len(busy.logged("joined"))
    drop(site, "beside")
    assert ended(site, "beside")["state"] == "succeeded" and ("orphan", "running") in site.jobs()
    busy.process.kill()
    assert_published_once(site, "orphan")
    assert hosts(site, "orphan") == {"cpu": other.root.name}
    stages = json.loads(site.command("show", "orphan", "--json").stdout)["stages"]
    assert [stage["stage"] for stage in stages].count("export") == 1
    (busy.root / "hold").unlink()
    start(fleet, busy.root.name)
    wait_for(lambda: len(busy.logged("joined")) > joins)


def test_a_worker_that_keeps_failing_is_passed_over(fleet):
    busy, other = hold_a_job(fleet, "passed-on")
    (busy.root / "hold").rename(busy.root / "sick")
    assert_published_once(fleet.site, "passed-on")
    (busy.root / "sick").unlink()
    assert hosts(fleet.site, "passed-on") == {"cpu": other.root.name}
    assert len(busy.logged("the worker itself failed")) == 1


def test_a_worker_that_is_cut_off_is_replaced_and_comes_back(fleet):
    busy, other = hold_a_job(fleet, "stranded")
    joins = len(busy.logged("joined"))
    busy.process.send_signal(signal.SIGSTOP)
    ended(fleet.site, "stranded")
    (busy.root / "hold").unlink()
    busy.process.send_signal(signal.SIGCONT)
    wait_for(lambda: len(busy.logged("joined")) > joins)
    assert_published_once(fleet.site, "stranded")
    assert hosts(fleet.site, "stranded") == {"cpu": other.root.name}


def test_the_scheduler_may_restart_in_mid_job(fleet):
    site = fleet.site
    busy, _ = hold_a_job(fleet, "restarted")
    fleet.scheduler.kill()
    wait_for(lambda: "does not answer" in site.command("status").stdout)
    (busy.root / "hold").unlink()
    fleet.start_scheduler()
    assert_published_once(site, "restarted")


def test_the_daemon_may_restart_in_mid_job(fleet):
    site = fleet.site
    busy, _ = hold_a_job(fleet, "resumed")
    before = len(busy.logged("called off"))
    fleet.daemon.kill()
    wait_for(lambda: len(busy.logged("called off")) > before)
    (busy.root / "hold").unlink()
    fleet.daemon = fleet.enter_context(site.daemon())
    assert_published_once(site, "resumed")
    assert site.logged("resumed") and ended(site, "resumed")["attempts"] == 2


def test_a_job_that_none_can_serve_says_so_and_ends_and_another_protocol_is_refused(fleet):
    site = fleet.site
    prelude = "from onnxd.fleet import protocol; protocol.PROTOCOL = '0/old'"
    tables = "[providers.cuda]\nname = 'CPUExecutionProvider'"
    old = fleet.start_worker("elder", tables, prelude=prelude)
    wait_for(lambda: site.logged("a worker is refused"))
    drop(site, "unserved", providers=["cuda"])
    drop(site, "without", providers=["cpu", "cuda"])
    wait_for(lambda: "no worker offers cuda" in " ".join(site.command("status").stdout.split()))
    doctor = " ".join(site.command("doctor").stdout.split())
    assert "worker elder REFUSED the worker elder speaks protocol 0/old" in doctor
    assert "worker one ready" in doctor and "class big" in doctor and "alt served two" in doctor
    assert ended(site, "unserved")["state"] == "failed"
    assert "no worker offers cuda, and the worker elder speaks" in site.failure("unserved")
    assert ended(site, "without")["state"] == "succeeded" and list(hosts(site, "without")) == [
        "cpu"
    ]
    assert not old.logged("started")
    old.process.terminate()
    assert old.process.wait(30) == 0
    del fleet.workers["elder"]


@pytest.mark.parametrize("holds", ["our certificate", "another authority's", "none"])
def test_only_a_client_with_our_certificate_is_answered(fleet, tmp_path, holds):
    make_certificates(tmp_path)
    context = ssl.create_default_context(cafile=fleet.root / "ca.pem")
    context.check_hostname = False
    if holds != "none":
        folder = fleet.root if holds == "our certificate" else tmp_path
        context.load_cert_chain(folder / "daemon.pem", folder / "daemon.key")
    worker = fleet.workers["one"].logged("joined")[-1]["address"]
    for port in (fleet.port, int(worker.rpartition(":")[2])):
        with context.wrap_socket(socket.create_connection(("127.0.0.1", port), 30)) as client:
            try:
                greeting = client.recv(100)  # Dask speaks first, to whoever it lets in.
            except (ssl.SSLError, ConnectionError):
                greeting = b""
        assert bool(greeting) == (holds == "our certificate")


def test_a_worker_refuses_to_listen_beyond_loopback_without_tls(site):
    site.configure(more=Fleet(site.root).table("worker"))
    refused = site.command("worker", "--host", "192.0.2.1")
    assert refused.returncode == 2 and "needs mutual TLS" in refused.stderr


def test_without_a_fleet_dask_is_not_imported(site):
    (site.inbox / "net.onnx").write_text("no model")
    command = [sys.executable, "-X", "importtime", "-m", "onnxd", "run", "--once"]
    imports = subprocess.run(command, cwd=site.root, capture_output=True, text=True).stderr
    modules = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert site.jobs() == [("net", "failed")] and "sqlalchemy" in modules
    assert not modules & {"dask", "distributed", "onnxd.fleet"}
