"""The units, and the daemon's notifications on a real socket."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time

import onnx
import pytest

from models import perceptron
from sites import ROOT, script, wait_for

needs_systemd = pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="no systemd here")


@needs_systemd
@pytest.mark.parametrize(
    "unit",
    [
        "onnxd.service",
        "user/onnxd.service",
        "onnxd-worker.service",
        "onnxd-scheduler.service",
        "onnxd-serve.service",
    ],
)
def test_the_units_are_valid(tmp_path, unit):
    text = re.sub(
        r"(ExecStart|ExecReload)=\S+",
        rf"\1={sys.executable}",
        (ROOT / "systemd" / unit).read_text(),
    )
    (path := tmp_path / "onnxd.service").write_text(text)
    command = ["systemd-analyze", "verify", "--recursive-errors=no", path]
    environment = os.environ | {"XDG_RUNTIME_DIR": str(tmp_path)}
    command += ["--user"] * unit.startswith("user")
    checked = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert checked.returncode == 0 and "onnxd.service" not in checked.stderr, checked.stderr


@needs_systemd
@pytest.mark.parametrize(
    ("unit", "most"),
    [("onnxd", 3), ("onnxd-worker", 4), ("onnxd-scheduler", 3), ("onnxd-serve", 3)],
)
def test_the_system_units_are_confined(unit, most):
    command = ["systemd-analyze", "security", "--offline=true", ROOT / f"systemd/{unit}.service"]
    report = subprocess.run(command, capture_output=True, text=True).stdout
    assert float(re.search(r"exposure level for \S+: ([\d.]+)", report)[1]) <= most


def test_the_sandbox_starts_under_the_units_capability(site):
    # As another user in a namespace of its own, with the capability ambient, as in the unit.
    wrapper = ["unshare", "--map-user=1000", "--map-group=1000", "--keep-caps"]
    (site.inbox / "code.py").write_text(script("raise ValueError('it ran')"))
    with site.daemon(wrapper):
        site.wait_until_done(1)
    assert "it ran" in site.failure("code")


def test_notifications_and_reload(site, monkeypatch):
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    listener.bind(f"\0onnxd-test-{os.getpid()}")
    listener.settimeout(60)
    monkeypatch.setenv("NOTIFY_SOCKET", f"@onnxd-test-{os.getpid()}")
    monkeypatch.setenv("WATCHDOG_USEC", "2000000")

    def expect(pattern):
        end = time.monotonic() + 60
        while not re.match(pattern, listener.recv(4096).decode()):
            assert time.monotonic() < end, pattern

    with listener, site.daemon() as daemon:
        expect("READY=1")
        expect("STATUS=0 queued; idle")
        (site.inbox / "hangs.py").write_text(script("import time; time.sleep(600)"))
        expect("STATUS=0 queued; running job 1, hangs")
        onnx.save(perceptron(), site.inbox / "net.onnx")
        expect("STATUS=1 queued; running job 1")
        expect("WATCHDOG=1")

        site.configure(more="[providers.renamed]\nname = 'CPUExecutionProvider'")
        daemon.send_signal(signal.SIGHUP)
        expect(r"RELOADING=1\nMONOTONIC_USEC=\d+")
        expect("READY=1")
        good = (site.root / "config.toml").read_text()
        (site.root / "config.toml").write_text("[inbox")
        daemon.send_signal(signal.SIGHUP)
        expect("READY=1")
        assert "not valid TOML" in site.logged("not reloaded, so the old settings stay")[0]["cause"]
        (site.root / "config.toml").write_text(good)
        site.command("cancel", "1")
        expect("STATUS=0 queued; idle")
        wait_for(lambda: site.logged("published"))
        assert site.manifest("net")["preference"] == ["renamed", "portable"]

        daemon.terminate()
        expect("STOPPING=1")
