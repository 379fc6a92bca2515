"""A real scheduler and real workers on loopback, each with a folder of its own."""

import re
import socket
import subprocess
import sys
from contextlib import ExitStack

from sites import ROOT, Site, wait_for

# An ordinary scheduler has no onnxd to import.
SCHEDULER = "import sys; sys.modules['onnxd'] = None; from dask.__main__ import main; main()"


def make_certificates(folder):
    """By the commands in the manual."""
    commands = re.search(r"```sh\n(openssl.*?)```", (ROOT / "docs/fleet.md").read_text(), re.S)[1]
    subprocess.run(["sh", "-ec", commands], cwd=folder, check=True, capture_output=True)


class Fleet(ExitStack):
    def __init__(self, root, tls=False):
        super().__init__()
        self.root, self.tls, self.workers = root, tls, {}
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.address = f"{'tls' if tls else 'tcp'}://127.0.0.1:{self.port}"
        if tls:
            make_certificates(root)

    def _start(self, command, log, **how):
        with log.open("a") as file:
            process = subprocess.Popen(command, stderr=file, **how)
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def table(self, role, more=""):
        files = {"ca": "ca.pem", "certificate": f"{role}.pem", "key": f"{role}.key"}
        keys = "".join(f'{key} = "{self.root / name}"\n' for key, name in files.items())
        # A lock for each, as if each had a machine of its own.
        return f'[fleet]\nscheduler = "{self.address}"\nlock = "turns"\n{keys * self.tls}{more}\n'

    def start_scheduler(self):
        """With the arguments of the unit."""
        unit = (ROOT / "systemd/onnxd-scheduler.service").read_text().replace("\\\n", "")
        words = re.search(r"ExecStart=\S+ (.*)", unit)[1].replace("${HOST}", "127.0.0.1")
        words = words.replace("8786", str(self.port)).replace("/etc/onnxd/tls", str(self.root))
        if not self.tls:
            words = re.sub(r"--tls-\S+ \S+", "", words).replace("--protocol tls", "")
        command = [sys.executable, "-c", SCHEDULER, *words.split()]
        settings = dict(re.findall(r"(DASK_\w+)=(\S+)", unit))
        # Without the unit's patience, for a worker that is cut off.
        settings["DASK_DISTRIBUTED__SCHEDULER__WORKER_TTL"] = "8s"
        self.scheduler = self._start(command, self.root / "scheduler.log", env=settings)

    def start_worker(self, name, tables, more="", code="sandbox", prelude=""):
        site = self.workers.get(name) or Site(self.root / name)
        site.configure(code=code, more=f"{tables}\n{self.table('worker', more)}")
        command = [sys.executable, "-c", f"{prelude}\nfrom onnxd.cli import app; app()"]
        command += ["worker", "--name", name, "--host", "127.0.0.1"]
        site.process = self._start(command, site.root / "log", cwd=site.root)
        self.workers[name] = site
        return site

    def await_workers(self):
        wait_for(lambda: all(w.logged("joined") for w in self.workers.values()))
