"""Open the database for writing, which migrates it, and close it."""

import contextlib
import sqlite3
from pathlib import Path

from sqlalchemy import Connection, Engine, QueuePool, StaticPool, create_engine, event

from onnxd.store.reading import FILE, REVISION, DatabaseError, open_for_reading, revision

# The limit lets the log shrink again after a slow reader has made it grow.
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
        current = revision(db) == REVISION
    if not current:  # Importing Alembic is a fifth of a start.
        migrate(engine, state)
    return engine


def migrate(engine: Engine, state: Path) -> None:
    from alembic import command
    from alembic.config import Config
    from alembic.util import CommandError

    config = Config()
    config.set_main_option("script_location", "onnxd.store:migrations")
    with engine.begin() as connection:
        config.attributes["connection"] = connection
        try:
            command.upgrade(config, "head")
        except CommandError as error:
            raise DatabaseError(
                f"{state / FILE} was written by a newer onnxd ({error}). Upgrade onnxd."
            ) from error


def migrated_copy(old: sqlite3.Connection, state: Path) -> sqlite3.Connection:
    """In a temporary file, so that a reader needs no right to write."""
    copy = sqlite3.connect("", isolation_level=None)
    old.backup(copy)
    migrate(create_engine("sqlite://", creator=lambda: copy, poolclass=StaticPool), state)
    return copy


def close(engine: Engine, state: Path) -> None:
    """Leave the -wal and -shm files, without which a user who cannot write could not read."""
    # The last connection to close removes them, unless it is read-only.
    with contextlib.suppress(sqlite3.Error), contextlib.closing(open_for_reading(state)) as last:
        last.execute("SELECT 1 FROM job LIMIT 1").fetchall()
        with contextlib.closing(sqlite3.connect(state / FILE, timeout=0)) as writer:
            engine.dispose()
            writer.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    engine.dispose()
