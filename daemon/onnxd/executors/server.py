"""The daemon's end of a fork server: give it an order, and watch the worker until it ends."""

import contextlib
import json
import os
import re
import select
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

from onnxd.messages import printable

MAX_LOG_BYTES = 16 << 20
_POLL_SECONDS = 0.25


class Log:
    """Writes a worker's output to a file. Past `MAX_LOG_BYTES`, only the tail is kept."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._tail = file, b""

    def write(self, chunk: bytes) -> None:
        self._tail = (self._tail + chunk)[-4096:]
        if self._file.tell() < MAX_LOG_BYTES:
            self._file.write(chunk)

    def finish(self) -> None:
        if self._file.tell() >= MAX_LOG_BYTES:
            self._file.write(b"\n[onnxd left out the middle of this log]\n" + self._tail)

    @property
    def last_line(self) -> str:
        return printable(self._tail.decode(errors="replace").strip().rpartition("\n")[2])[-200:]


def _children(pid: int) -> list[int]:
    """A process's children, read from /proc. A scan of all processes would disturb a timing."""
    children: list[int] = []
    with contextlib.suppress(OSError):
        for path in Path(f"/proc/{pid}/task").glob("*/children"):
            with contextlib.suppress(OSError):
                children += map(int, path.read_bytes().split())
    return children


def _memory_bytes(pid: int) -> int:
    """The memory of a process and its descendants, not counting mapped files."""
    family, total = [pid], 0
    for member in family:
        family += _children(member)
        with contextlib.suppress(OSError):
            status = Path(f"/proc/{member}/status").read_bytes()
            total += sum(map(int, re.findall(rb"\n(?:RssAnon|RssShmem|VmSwap):\s*(\d+)", status)))
    return total * 1024


class Server:
    def __init__(self, command: Sequence[str], environment: Mapping[str, str], sandboxed: bool):
        self._sandboxed = sandboxed
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=environment,
            start_new_session=True,
            bufsize=0,
        )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def close(self) -> None:
        """Kill the server, the running worker and whatever that has started."""
        with self._process, contextlib.suppress(ProcessLookupError):
            if self._sandboxed and self.alive:
                # Once the sandbox's process 1 is reaped, nothing in the sandbox can touch a file.
                for pid in _children(self._process.pid):
                    with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                        os.kill(pid, signal.SIGKILL)
                        self._process.wait(5)
            os.killpg(self._process.pid, signal.SIGKILL)

    def work(
        self,
        order: list[str],
        log: Log,
        seconds: float,
        max_memory_bytes: int,
        tick: Callable[[str], object],
    ) -> int:
        """Return the worker's exit status, or raise TimeoutError or MemoryError."""
        orders, answers, output = self._process.stdin, self._process.stdout, self._process.stderr
        assert orders and answers and output
        with contextlib.suppress(BrokenPipeError):
            orders.write(json.dumps(order).encode() + b"\n")
        began = checked = time.monotonic()
        watched = [answers, output]
        while True:
            ready, _, _ = select.select(watched, [], [], _POLL_SECONDS)
            if answers in ready:
                break
            if output in ready:
                chunk = output.read(1 << 16)
                log.write(chunk)
                if not chunk:  # The output has been closed.
                    watched = [answers]
            if time.monotonic() - checked >= _POLL_SECONDS:
                checked = time.monotonic()
                tick(log.last_line)
                if checked - began > seconds:
                    raise TimeoutError
                if _memory_bytes(self._process.pid) > max_memory_bytes:
                    raise MemoryError
        if select.select([output], [], [], 0)[0]:
            log.write(output.read(1 << 20))
        line = answers.readline(32)
        return int(line) if line else self._process.wait()
