import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import text

from onnxd.store import tables
from onnxd.store.database import open_for_writing
from onnxd.store.reading import REVISION, DatabaseError


def test_the_migrations_give_the_tables(tmp_path):
    with open_for_writing(tmp_path).begin() as db:
        assert compare_metadata(MigrationContext.configure(db), tables.metadata) == []
        assert db.scalar(text("SELECT * FROM alembic_version")) == REVISION


def test_a_database_from_a_newer_release_is_refused(tmp_path):
    with open_for_writing(tmp_path).begin() as db:
        db.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(DatabaseError, match="newer onnxd"):
        open_for_writing(tmp_path)
