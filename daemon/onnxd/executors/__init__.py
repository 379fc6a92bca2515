"""Run one request in a process of its own."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from onnxd.messages import Outcome, Request


@dataclass(frozen=True)
class Invocation:
    """Where and how long a request runs. `folder` is None if the request needs no job's files.

    `provider` picks that provider's environment and devices. `tick` is called a few times a
    second with the worker's last line of output, and may raise to have the worker killed.
    `waiting` is called repeatedly while the request waits for the machine lock, with the seconds
    since the previous call.
    """

    folder: Path | None
    log: Path
    seconds: float
    provider: str | None = None
    tick: Callable[[str], object] = len
    waiting: Callable[[float], object] = float


class Executor(Protocol):
    def run(self, request: Request[Outcome], invocation: Invocation) -> Outcome:
        """Raise StageError if the request fails, crashes, or exceeds a limit."""
