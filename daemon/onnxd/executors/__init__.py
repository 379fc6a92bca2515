"""Run one request in a process of its own."""

from __future__ import annotations

from pathlib import Path
from typing import Protocol, TypeVar

from onnxd.messages import Request

T = TypeVar("T")


class StoppedError(Exception):
    """The daemon is stopping; the job is not to blame."""


class Executor(Protocol):
    def run(self, request: Request, outcome: type[T], folder: Path, log: Path, seconds: float) -> T:
        """Run `request` in `folder`. Raise StageError if it fails, crashes or takes too long."""
