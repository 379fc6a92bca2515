"""Run requests on this machine, each in a fresh fork of a process that has loaded no model.

Importing onnx takes two seconds and a fork a few milliseconds, so every request can have its own
process: a crash costs one request, and all of its memory comes back.
"""

from __future__ import annotations

import contextlib
import json
import os
import select
import shlex
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any, TypeVar

from onnxd.executors import StoppedError
from onnxd.messages import Failure, Request, StageError, wire

T = TypeVar("T")

_COMMAND = (sys.executable, "-P", "-m", "onnxd.worker")
_ENVIRONMENT = {
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "NO_COLOR": "1",
    # Idle BLAS threads spin, and would take a core from the model being timed.
    "OPENBLAS_THREAD_TIMEOUT": "4",
}


class LocalExecutor:
    def __init__(self, stop: threading.Event) -> None:
        self._stop = stop
        self._server: subprocess.Popen[bytes] | None = None

    def warm(self) -> subprocess.Popen[bytes]:
        """Start the fork server, so that its imports overlap with the wait for a drop."""
        if self._server is None or self._server.poll() is not None:
            self.close()
            self._server = subprocess.Popen(
                [*_COMMAND, "--serve"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | _ENVIRONMENT,
                start_new_session=True,
                bufsize=0,
            )
        return self._server

    def close(self) -> None:
        """Kill the server, the running worker and whatever that has started."""
        if self._server:
            with self._server, contextlib.suppress(ProcessLookupError):
                os.killpg(self._server.pid, signal.SIGKILL)
            self._server = None

    def run(self, request: Request, outcome: type[T], folder: Path, log: Path, seconds: float) -> T:
        path, answer = log.with_suffix(".json"), log.with_suffix(".outcome.json")
        wire.write(path, request)
        answer.unlink(missing_ok=True)
        command = shlex.join([*_COMMAND, str(path.relative_to(folder))])
        again = f"To reproduce it: cd {shlex.quote(str(folder))} && {command}"
        try:
            status = self._exchange([str(folder), str(path), str(log)], seconds)
        except TimeoutError:
            raise StageError(
                "timeout",
                f"The worker did not finish within {seconds:g} s.",
                f"Raise the deadline under [limits] in config.toml if it needs longer. {again}",
            ) from None
        try:
            kinds: tuple[type[Any], ...] = (outcome, Failure)
            result: T | Failure = wire.read(answer, *kinds)
        except (OSError, ValueError):
            raise StageError("crash", _death(status), f"Read its log. {again}") from None
        if isinstance(result, Failure):
            hint = f"{result.hint} {again}" if result.kind == "unexpected" else result.hint
            raise StageError(result.kind, result.message, hint)
        return result

    def _exchange(self, order: list[str], seconds: float) -> int:
        server = self.warm()
        assert server.stdin and server.stdout
        deadline = time.monotonic() + seconds
        with contextlib.suppress(BrokenPipeError):
            server.stdin.write(json.dumps(order).encode() + b"\n")
        while not select.select([server.stdout], [], [], 0.2)[0]:
            if self._stop.is_set() or time.monotonic() > deadline:
                self.close()
                raise StoppedError if self._stop.is_set() else TimeoutError
        line = server.stdout.readline()
        status = int(line) if line else server.wait()
        if status or not line:
            self.close()
            if self._stop.is_set():
                raise StoppedError
        return status


def _death(status: int) -> str:
    if status >= 0:
        return f"The worker exited with status {status} and gave no result."
    why = ", which usually means that memory ran out" if -status == signal.SIGKILL else ""
    return f"The worker was killed by {signal.Signals(-status).name}{why}."
