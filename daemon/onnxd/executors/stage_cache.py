"""The stages that a job has finished, so that after an interruption it need not repeat them."""

import contextlib
import shutil
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

from onnxd.files import BOOT_ID, digest
from onnxd.messages import PROTOCOL, WORK, wire

T = TypeVar("T")


class StageCache:
    def __init__(self, job_folder: Path) -> None:
        self._job, self._records = job_folder, job_folder / "finished"

    def begin(self, context: object) -> None:
        """Start over if `context`, which is everything that the outcomes depend on, has changed."""
        # Work files are not synced, so they count only until the machine restarts.
        marker = self._records / digest([PROTOCOL, context, BOOT_ID.read_text()])
        if not marker.exists():
            self.forget(with_work=True)
            (self._job / WORK).mkdir()
            self._records.mkdir()
            marker.touch()

    def forget(self, with_work: bool) -> None:
        shutil.rmtree(self._records, ignore_errors=True)
        if with_work:
            shutil.rmtree(self._job / WORK, ignore_errors=True)

    def _record_path(self, request: Any, files: Sequence[str | Path]) -> Path:
        statuses = [(self._job / name).stat() for name in files]
        arguments: dict[str, Any] = asdict(request) | {"seconds": None}
        stamps = [(status.st_ino, status.st_size, status.st_mtime_ns) for status in statuses]
        return self._records / f"{digest([type(request).__name__, arguments, stamps])}.json"

    def remember(self, request: Any, outcome: object, files: Sequence[str | Path]) -> None:
        with contextlib.suppress(FileNotFoundError):  # A recipe that had nothing to do.
            wire.write(self._record_path(request, files), outcome)

    def recall(self, request: Any, outcome: type[T], files: Sequence[str | Path]) -> T | None:
        try:
            return wire.read(self._record_path(request, files), outcome)
        except (FileNotFoundError, ValueError):
            return None
