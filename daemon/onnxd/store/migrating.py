"""Bring a database up to the newest migration."""

import sqlite3
from pathlib import Path

from sqlalchemy import Engine, StaticPool, create_engine


class MigrationError(Exception):
    pass


def migrate(engine: Engine, path: Path) -> None:
    """`path` only names the database in the error."""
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
            message = f"{path} was written by a newer onnxd ({error}). Upgrade onnxd."
            raise MigrationError(message) from error


def migrated_copy(old: sqlite3.Connection, path: Path) -> sqlite3.Connection:
    """Migrate a temporary copy, so that a reader needs no permission to write."""
    copy = sqlite3.connect("", isolation_level=None)
    old.backup(copy)
    migrate(create_engine("sqlite://", creator=lambda: copy, poolclass=StaticPool), path)
    return copy
