import sqlite3
import tarfile
from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import text

from onnxd.store import tables
from onnxd.store.database import open_for_writing
from onnxd.store.reading import REVISION, DatabaseError
from releases.record import HERE


def test_the_migrations_give_the_tables(tmp_path):
    with open_for_writing(tmp_path).begin() as db:
        assert compare_metadata(MigrationContext.configure(db), tables.metadata) == []
        assert db.scalar(text("SELECT * FROM alembic_version")) == REVISION


def test_a_database_from_a_newer_release_is_refused(tmp_path):
    with open_for_writing(tmp_path).begin() as db:
        db.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(DatabaseError, match="newer onnxd"):
        open_for_writing(tmp_path)


def stored_database(release, folder):
    with tarfile.open(HERE / f"{release}.tar.xz") as archive:
        members = [member for member in archive if member.name.startswith("./state/onnxd.db")]
        archive.extractall(folder, members, filter="data")
    return closing(sqlite3.connect(folder / "state/onnxd.db", isolation_level=None))


def whole_view(db, view):
    cursor = db.execute(f"SELECT * FROM {view}")
    return [column[0] for column in cursor.description], sorted(cursor, key=repr)


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0", "0.1.0-in-use", "0.2.0-in-use"])
def test_the_views_keep_their_columns_and_values(tmp_path, release):
    with stored_database(release, tmp_path) as db:
        # A figure that no row of `metric` repeats must not be lost either.
        db.execute("UPDATE result SET cosine_low = 0.5 WHERE cosine IS NULL AND job_id = 2")
        before = [whole_view(db, view) for view in ("results", "best")]
        open_for_writing(tmp_path / "state").dispose()
        assert [whole_view(db, view) for view in ("results", "best")] == before
        assert db.execute("SELECT 1 FROM results WHERE NOT is_opt AND accuracy").fetchall()
        columns = {row[1] for row in db.execute("PRAGMA table_info(result)")}
    assert columns.isdisjoint(["agreement", "cosine_low", "accuracy", "source_accuracy"])


@pytest.mark.parametrize("query", ["best", "results WHERE job_id = 1", "results WHERE model = 'm'"])
def test_listing_reads_no_table_whole_but_latest(tmp_path, query):
    with open_for_writing(tmp_path).begin() as db:
        plan = [row.detail for row in db.execute(text(f"EXPLAIN QUERY PLAN SELECT * FROM {query}"))]
    assert {step.split()[1] for step in plan if step.startswith("SCAN")} <= {"l"}
    assert sum("metric_result" in step for step in plan) == 6
