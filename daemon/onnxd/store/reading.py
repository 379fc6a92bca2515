"""Open the database for reading, without SQLAlchemy: its import would dominate `onnxd status`."""

import contextlib
import sqlite3
from pathlib import Path
from typing import Any

FILE = "onnxd.db"
# The newest migration.
REVISION = "0003"


class DatabaseError(Exception):
    pass


def open_for_reading(state: Path) -> sqlite3.Connection:
    path = state / FILE
    if not path.exists():
        raise DatabaseError(f"There is no {path} yet. Start `onnxd run`, or give --config FILE.")
    connection = sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True, timeout=10)
    if revision(connection) < REVISION:  # No daemon has started since an upgrade.
        from onnxd.store.migrating import MigrationError, migrated_copy

        with contextlib.closing(connection) as old:
            try:
                connection = migrated_copy(old, path)
            except MigrationError as error:
                raise DatabaseError(str(error)) from error
    connection.row_factory = sqlite3.Row
    return connection


def revision(db: Any) -> str:
    if not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'alembic_version'").fetchone():
        return ""
    return str(db.execute("SELECT version_num FROM alembic_version").fetchone()[0])
