"""Open the database to read it, without SQLAlchemy, whose import is most of a `status`."""

from __future__ import annotations

import sqlite3
from pathlib import Path

FILE = "onnxd.db"


class DatabaseError(Exception):
    pass


def open_for_reading(state: Path) -> sqlite3.Connection:
    path = state / FILE
    if not path.exists():
        raise DatabaseError(f"There is no {path} yet. Start `onnxd run`, or give --config FILE.")
    connection = sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True, timeout=10)
    connection.row_factory = sqlite3.Row
    return connection
