"""Open the database for writing, which migrates it, and close it."""

import contextlib
import sqlite3
from pathlib import Path

from sqlalchemy import Connection, Engine, QueuePool, create_engine, event

from onnxd.store.migrating import MigrationError, migrate
from onnxd.store.reading import FILE, REVISION, DatabaseError, open_for_reading, revision

# The size limit lets the write-ahead log shrink again after a slow reader has made it grow.
_PRAGMAS = (
    "PRAGMA journal_mode = WAL; PRAGMA foreign_keys = ON; PRAGMA journal_size_limit = 8000000"
)


def open_for_writing(state: Path) -> Engine:
    def connect() -> sqlite3.Connection:
        connection = sqlite3.connect(
            state / FILE, timeout=60, isolation_level=None, check_same_thread=False
        )
        connection.executescript(_PRAGMAS)
        return connection

    state.mkdir(parents=True, exist_ok=True)
    engine = create_engine("sqlite://", creator=connect, poolclass=QueuePool)

    @event.listens_for(engine, "begin")
    def _begin(connection: Connection) -> None:
        # Take the write lock at once: a reader that upgrades fails instead of waiting.
        connection.exec_driver_sql("BEGIN IMMEDIATE")

    with contextlib.closing(engine.raw_connection()) as db:
        is_current = revision(db) == REVISION
    if not is_current:  # Importing Alembic would take a fifth of the daemon's start-up time.
        try:
            migrate(engine, state / FILE)
        except MigrationError as error:
            raise DatabaseError(str(error)) from error
    return engine


def close(engine: Engine, state: Path) -> None:
    """Leave the -wal and -shm files, without which a user who cannot write could not read."""
    # The last connection to close removes those files, unless that connection is read-only.
    with contextlib.suppress(sqlite3.Error), contextlib.closing(open_for_reading(state)) as last:
        last.execute("SELECT 1 FROM job LIMIT 1").fetchall()
        with contextlib.closing(sqlite3.connect(state / FILE, timeout=0)) as writer:
            engine.dispose()
            writer.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    engine.dispose()
