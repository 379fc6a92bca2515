"""Run one request in a process of its own."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol, TypeVar

from onnxd.messages import Failure, Request

T = TypeVar("T")
REPRODUCE = " To reproduce it: "


def without_command(failure: Failure) -> Failure:
    """For a request whose files are about to go, so that it cannot be reproduced."""
    return replace(failure, hint=failure.hint.partition(REPRODUCE)[0])


@dataclass(frozen=True)
class Invocation:
    """Where and how long a request runs. With no `folder`, it needs none of a job's files.

    `provider` picks that provider's environment and devices. `tick` is called a few times a
    second with the worker's last line of output, and may raise to have the worker killed.
    `waiting` is told of each moment that passes before it is the request's turn on the machine.
    """

    folder: Path | None
    log: Path
    seconds: float
    provider: str | None = None
    tick: Callable[[str], object] = len
    waiting: Callable[[float], object] = float


class Executor(Protocol):
    def run(self, request: Request, outcome: type[T], invocation: Invocation) -> T:
        """Raise StageError if it fails, crashes, or passes a limit."""
