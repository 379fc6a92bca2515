"""A user's own SQL, which can change nothing."""

import sqlite3
from pathlib import Path

from onnxd.store.reading import DatabaseError, open_for_reading


def query(state: Path, sql: str) -> sqlite3.Cursor:
    db = open_for_reading(state)
    # ATTACH and VACUUM INTO would write other files, even from a read-only connection.
    db.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
    db.execute("PRAGMA query_only = ON")
    try:
        cursor = db.execute(sql)
    except (sqlite3.Error, UnicodeError) as error:
        raise DatabaseError(f"{error}. {_hint(db, str(error), sql)}".strip()) from error
    if cursor.description is None:
        raise DatabaseError("that is no query; it must be one SELECT.")
    return cursor


def _hint(db: sqlite3.Connection, error: str, sql: str) -> str:
    views = [row[0] for row in db.execute("SELECT name FROM sqlite_master WHERE type = 'view'")]
    if error.startswith("no such table"):
        return f"The views are {', '.join(views)}."
    if error.startswith("no such column"):
        list_columns = "SELECT group_concat(name, ', ') FROM pragma_table_info(?)"
        hints = []
        for view in views:
            if view in sql.lower():
                (columns,) = db.execute(list_columns, [view]).fetchone()
                hints.append(f"{view} has {columns}.")
        return " ".join(hints)
    write_errors = ("readonly", "attached", "because it is a view")
    return "`onnxd query` only reads." if any(text in error for text in write_errors) else ""
