"""The daemon's log."""

import logging
import os
import sys
from typing import Any

import structlog

from onnxd.messages import printable

_SYSLOG_PRIORITIES = {"warning": 4, "error": 3, "exception": 3, "critical": 2}


def _is_journal() -> bool:
    status = os.fstat(2)
    return os.environ.get("JOURNAL_STREAM") == f"{status.st_dev}:{status.st_ino}"


def _as_text(_: object, __: str, entry: dict[str, Any]) -> dict[str, Any]:
    return {
        key: printable(value, "\n") if isinstance(value, str) else value
        for key, value in entry.items()
    }


def configure_logs() -> None:
    """Readable on a terminal, and JSON anywhere else."""
    terminal = sys.stderr.isatty()
    renderer: Any
    if terminal:
        renderer = structlog.dev.ConsoleRenderer(pad_event_to=10, sort_keys=False)
    else:
        renderer = structlog.processors.JSONRenderer(ensure_ascii=False)
    processors: list[Any] = [
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper("%H:%M:%S" if terminal else "iso", utc=not terminal),
        structlog.processors.format_exc_info,
        _as_text,
        renderer,
    ]
    if _is_journal():
        processors.append(lambda _, level, line: f"<{_SYSLOG_PRIORITIES.get(level, 6)}>{line}")
    structlog.configure(
        processors,
        wrapper_class=structlog.make_filtering_bound_logger(logging.INFO),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
    )
