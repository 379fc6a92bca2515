"""Run requests on this machine, each in a fresh fork of a process that has loaded no model.

Importing onnx takes two seconds and a fork a few milliseconds, so every request can have its own
process: a crash costs one request, and all of its memory comes back.
"""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import psutil

import onnxd
from onnxd.catalog.providers import runs_on_cpu
from onnxd.config import Config
from onnxd.executors import Invocation, sandbox
from onnxd.executors.machine_lock import machine_lock
from onnxd.executors.mounts import Mounts, sanitize
from onnxd.executors.server import Log, Server
from onnxd.messages import (
    IN_SANDBOX,
    WORK,
    Export,
    Exported,
    Failure,
    Outcome,
    Request,
    StageError,
    wire,
)

SANDBOXES = "sandboxes"
_OUTCOME = "outcome.json"
_MAX_OUTCOME_BYTES = 16 << 20
# With huge pages, a model loads several times as fast, since it takes fewer page faults. Small
# blocks get them too if the heap grows in large steps, and does not shrink after every call.
_MALLOC = {
    "hugetlb": 1,
    "top_pad": 32 << 20,
    "mmap_threshold": 32 << 20,
    "trim_threshold": 128 << 20,
}
_ENVIRONMENT = {
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "NO_COLOR": "1",
    "PYTHONUNBUFFERED": "1",
    "PYTHONFAULTHANDLER": "1",
    # Idle BLAS threads spin, and would take a core from the model being timed.
    "OPENBLAS_THREAD_TIMEOUT": "4",
    "GLIBC_TUNABLES": ":".join(f"glibc.malloc.{name}={value}" for name, value in _MALLOC.items()),
}


class LocalExecutor:
    def __init__(
        self, config: Config, sandboxes: Path | None = None, hidden: Sequence[Path] | None = None
    ) -> None:
        """`sandboxes` must be on the file system of the jobs' folders.

        Workers never see what is `hidden`, even inside a folder that is readable.
        """
        self._hidden = config.private if hidden is None else hidden
        self._config, self._sandboxes = config, sandboxes or config.paths.state / SANDBOXES
        self._servers: dict[tuple[Path, tuple[Path, ...], str], Server] = {}
        # The kinds of PyTorch drop that have been exported since the last `close`.
        self._exported_kinds: set[str] = set()
        self._mounts: Mounts | None = None
        self._sandboxed = False
        gigabytes = config.limits.memory_gb
        self._max_memory_bytes = int(
            gigabytes * 1e9 if gigabytes else psutil.virtual_memory().total * 0.9
        )

    def warm(self, provider: str | None = None, preload: str = "") -> Server:
        """Start a fork server, so that its imports overlap with the wait for a drop."""
        if self._mounts is None:
            self._sandboxed = self._config.security.code != "trust" and not sandbox.obstacle()
            self._mounts = Mounts.make(self._sandboxes)
        python = self._config.providers[provider].python if provider else None
        key = python or Path(sys.executable), self._devices(provider), preload
        if key in self._servers and not self._servers[key].alive:
            self._servers.pop(key).close()
        if key not in self._servers:
            self._servers[key] = self._start(*key)
        return self._servers[key]

    def _devices(self, provider: str | None) -> tuple[Path, ...]:
        if not provider or not self._sandboxed:
            return ()
        return () if runs_on_cpu(self._config.session(provider)) else sandbox.accelerators()

    def _start(self, python: Path, devices: tuple[Path, ...], preload: str) -> Server:
        assert self._mounts
        entry = str(Path(onnxd.__path__[0], "worker", "process", "standalone.py"))
        withheld = ("NOTIFY_SOCKET", IN_SANDBOX)
        environment = {name: value for name, value in os.environ.items() if name not in withheld}
        try:
            wrapper = []
            if self._sandboxed:
                wrapper = sandbox.command(self._config, self._mounts, python, devices, self._hidden)
                environment = sandbox.environment()
            command = [*wrapper, str(python), "-P", entry, "--serve", preload]
            return Server(command, environment | _ENVIRONMENT, self._sandboxed)
        except (OSError, subprocess.CalledProcessError) as error:
            why = error.strerror if isinstance(error, OSError) else "it is not Python 3.11 or later"
            hint = "Check `python` in the provider's table of config.toml."
            raise StageError("no-python", f"{python} does not start: {why}", hint) from error

    def _kill_servers(self) -> None:
        while self._servers:
            self._servers.popitem()[1].close()

    def close(self) -> None:
        self._kill_servers()
        self._exported_kinds.clear()
        if self._mounts:
            self._mounts.remove()
            self._mounts = None

    def run(self, request: Request[Outcome], invocation: Invocation) -> Outcome:
        path = invocation.log.with_suffix(".json")
        answer = invocation.log.with_suffix(".outcome.json")
        wire.write(path, request)
        answer.unlink(missing_ok=True)
        reproduce = self._reproduce_command(path, invocation)
        try:
            with machine_lock(self._config.lock, request.is_timed, invocation.waiting):
                status = self._run_in_worker(path, answer, invocation, self._preload(request))
        except TimeoutError:
            message = f"The worker did not finish within {invocation.seconds:g} s."
            hint = f"Raise limits.{request.deadline} in config.toml if it needs longer."
            raise StageError("timeout", message, hint, command=reproduce) from None
        except MemoryError:
            message = (
                f"The worker passed its memory limit of {self._max_memory_bytes / 1e9:.3g} GB."
            )
            hint = "Raise limits.memory_gb in config.toml if it needs more."
            raise StageError("memory", message, hint, command=reproduce) from None
        try:
            kinds: tuple[type[Any], ...] = (request.outcome, Failure)
            result: Outcome | Failure = wire.read(answer, *kinds)
        except (OSError, ValueError, RecursionError):
            hint = "The end of its log shows where it was."
            raise StageError("crash", _describe_exit(status), hint, command=reproduce) from None
        if isinstance(result, Failure):
            command = reproduce if result.kind == "unexpected" else ""
            raise StageError(**asdict(result) | {"command": command})
        if isinstance(result, Exported) and "torch" in result.versions:
            self._exported_kinds.add("pretrained" if "transformers" in result.versions else "file")
        return result

    def _preload(self, request: object) -> str:
        """The kind of drop whose exporter the fork server should import in advance, or "".

        That import takes ten seconds, which pays off from the second export of a backlog.
        """
        if not isinstance(request, Export) or request.drop.kind == "script":
            return ""
        if request.drop.source.lower().endswith(".onnx"):
            return ""
        # The server for Hugging Face folders has also imported everything that a checkpoint needs.
        for kind in ("pretrained", request.drop.kind):
            if kind in self._exported_kinds:
                return kind
        return ""

    def _reproduce_command(self, request: Path, invocation: Invocation) -> str:
        if not invocation.folder:
            return ""
        words = [sys.executable, "-m", "onnxd", "reproduce", str(request)]
        if invocation.provider:
            words += ["--provider", invocation.provider]
        if self._config.file:
            words += ["--config", str(self._config.file)]
        return shlex.join(words)

    def _run_in_worker(
        self, request: Path, answer: Path, invocation: Invocation, preload: str
    ) -> int:
        server, mounts = self.warm(invocation.provider, preload), self._mounts
        assert mounts
        # Without a sandbox, a worker runs directly in the job's folder and nothing is mounted.
        direct_folder = None if self._sandboxed else invocation.folder
        work = direct_folder / WORK if direct_folder else mounts.writable
        with (
            mounts.mounted(None if direct_folder else invocation.folder),
            invocation.log.open("wb", 0) as file,
        ):
            work.mkdir(exist_ok=True)
            order = [str(direct_folder or mounts.path), str(request), f"{WORK}/{_OUTCOME}"]
            if self._sandboxed:
                shutil.copyfile(request, mounts.readable / "request.json")
                order[:2] = sandbox.JOB, "request.json"
            log = Log(file)
            try:
                status = server.work(
                    order, log, invocation.seconds, self._max_memory_bytes, invocation.tick
                )
            except BaseException:
                self._kill_servers()
                raise
            if status:
                self._kill_servers()
            log.finish()
            sanitize(work)
            with contextlib.suppress(FileNotFoundError):
                written = work / _OUTCOME
                if written.is_dir():
                    shutil.rmtree(written)
                if written.stat().st_size < _MAX_OUTCOME_BYTES:
                    shutil.move(written, answer)
                else:
                    written.unlink()
        return status


def _describe_exit(status: int) -> str:
    if status >= 0:
        return f"The worker exited with status {status} and gave no result."
    why = ", which usually means that memory ran out" if -status == signal.SIGKILL else ""
    name = signal.Signals(-status).name if -status in list(signal.Signals) else f"signal {-status}"
    return f"The worker was killed by {name}{why}."
