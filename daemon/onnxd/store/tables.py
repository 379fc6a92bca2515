"""The private tables. Users query the views, which the migrations define."""

from dataclasses import dataclass
from typing import Any, get_args, get_type_hints

from sqlalchemy import JSON, Column, Float, ForeignKey, Index, Integer, MetaData, Table, Text, text
from sqlalchemy.schema import SchemaItem

from onnxd.messages import Change, Measurement, Result

metadata = MetaData()


def _job_id(**more: Any) -> Column[int]:
    return Column("job_id", Integer, ForeignKey("job.id"), nullable=False, **more)


job = Table(
    "job",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("model", Text, nullable=False),
    Column("source", Text, nullable=False),
    Column("digest", Text),
    Column("parts", JSON, nullable=False),
    Column("files", JSON, nullable=False),
    Column("state", Text, nullable=False),
    Column("stage", Text),
    Column("attempts", Integer, nullable=False),
    Column("interruptions", Integer, nullable=False),
    # Its place in the queue, and whether its folder in the state is still there.
    Column("turn", Integer, nullable=False, key="position"),
    Column("kept", Integer, nullable=False),
    Column("version", Integer),
    Column("path", Text),
    Column("task", Text),
    Column("is_waiting", Integer),
    Column("export", JSON),
    Column("architecture", Text, index=True),
    # By provider, the hardware and versions that built it; null for one that did not work.
    Column("environment", JSON),
    Column("regression", Text),
    Column("held", Integer),
    # Whether it has ended, and the index, Triton and the hook have yet to hear of it.
    Column("is_news", Integer, nullable=False, index=True),
    Column("created_at", Text, nullable=False),
    Column("started_at", Text),
    Column("finished_at", Text),
    Index("ix_job_turn", "position"),
    Index("job_state", "state", "position"),
    Index("job_source", "source", "id"),
    Index("job_kept", "kept", "finished_at"),
    Index("job_model", "model", "id"),
    Index("job_version", "model", "version", unique=True, sqlite_where=text("version IS NOT NULL")),
    sqlite_autoincrement=True,
)

# What each inbox path last held: by stamps, to skip hashing, and by content, to skip a job.
seen = Table(
    "seen",
    metadata,
    Column("source", Text, primary_key=True),
    Column("fingerprint", Text, nullable=False),
    Column("digest", Text),
)

# Where a rollback has put it there, `reviewed` is the newest version that there then was.
latest = Table(
    "latest",
    metadata,
    Column("model", Text, primary_key=True),
    _job_id(),
    Column("reviewed", Integer),
)

stage = Table(
    "stage",
    metadata,
    Column("id", Integer, primary_key=True),
    _job_id(index=True),
    Column("stage", Text, nullable=False),
    Column("provider", Text),
    Column("variant", Text),
    Column("seconds", Float, nullable=False),
    Column("outcome", Text),
)

failure = Table(
    "failure",
    metadata,
    Column("id", Integer, primary_key=True),
    _job_id(index=True),
    *(Column(name, Text, nullable=False) for name in ("stage", "kind", "message", "hint")),
    *(Column(name, Text) for name in ("provider", "variant", "log")),
)


@dataclass(frozen=True)
class File:
    """A published file that holds a model or a part of one."""

    name: str
    digest: str
    artifact: str
    variant: str
    recipe: Any


_TYPES: dict[Any, Any] = {float: Float, int: Integer, bool: Integer, Any: JSON(none_as_null=True)}


def _rows_of_jobs(name: str, row: type, *more: SchemaItem) -> Table:
    columns = (
        Column(field, _TYPES.get((get_args(kind) or [kind])[0], Text))
        for field, kind in get_type_hints(row).items()
        if field != "metrics"
    )
    key = Column("id", Integer, primary_key=True)
    return Table(name, metadata, key, _job_id(index=True), *columns, *more)


result = _rows_of_jobs("result", Result, Index("result_status", "status", "job_id"))
metric = _rows_of_jobs("metric", Measurement, Column("result_id", Integer, nullable=False))
change = _rows_of_jobs("change", Change)
file = _rows_of_jobs("file", File, Index("file_digest", "digest"))
