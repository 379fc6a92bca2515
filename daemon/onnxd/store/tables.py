"""The private tables. Users query the views, which the migrations define."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, get_args, get_type_hints

from sqlalchemy import JSON, Column, Float, ForeignKey, Index, Integer, MetaData, Table, Text, text
from sqlalchemy.schema import SchemaItem

from onnxd.messages import Change, Measurement, Result

metadata = MetaData()
# The values of `job.review`: a rollback chose this version, or chose one before it.
CHOSEN, PASSED_OVER = "chosen", "passed over"


def _job_id(**more: Any) -> Column[int]:
    return Column("job_id", Integer, ForeignKey("job.id"), nullable=False, **more)


def _columns(kind: Any, names: str, **more: Any) -> list[Column[Any]]:
    return [Column(name, kind, **more) for name in names.split()]


job = Table(
    "job",
    metadata,
    Column("id", Integer, primary_key=True),
    *_columns(Text, "model source state created_at", nullable=False),
    *_columns(Text, "digest stage path task regression started_at finished_at"),
    *_columns(JSON, "parts files", nullable=False),
    *_columns(Integer, "attempts interruptions", nullable=False),
    *_columns(Integer, "version is_waiting held"),
    # `turn` is its place in the queue. `kept` is whether its folder in the state still exists.
    Column("turn", Integer, nullable=False),
    Column("kept", Integer, nullable=False),
    # Its place among its model's versions, and when its weights were written, in nanoseconds.
    *_columns(Integer, "position written"),
    Index("job_position", "model", "position"),
    Column("export", JSON),
    # By provider, its winner's LabelScores.
    Column("scores", JSON),
    Column("judged_rows", JSON),
    Column("review", Text),
    Column("architecture", Text, index=True),
    # By provider, the hardware and versions that built it; null for one that did not work.
    Column("environment", JSON),
    # Whether it has ended but has not been announced to the index, Triton and the hook.
    Column("is_news", Integer, nullable=False, index=True),
    Index("ix_job_turn", "turn"),
    Index("job_state", "state", "turn"),
    Index("job_source", "source", "id"),
    Index("job_kept", "kept", "finished_at"),
    Index("job_model", "model", "id"),
    Index("job_version", "model", "version", unique=True, sqlite_where=text("version IS NOT NULL")),
    sqlite_autoincrement=True,
)

# What each inbox path last held. An unchanged fingerprint saves hashing the files, and an unchanged
# digest saves a job.
seen = Table(
    "seen",
    metadata,
    Column("source", Text, primary_key=True),
    Column("fingerprint", Text, nullable=False),
    Column("digest", Text),
    # The release that grouped its files into a drop. Another release may group them differently.
    Column("release", Text),
)

# If a rollback has set `latest`, `reviewed` is the model's newest version at that time.
latest = Table(
    "latest",
    metadata,
    Column("model", Text, primary_key=True),
    _job_id(),
    Column("reviewed", Integer),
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
# The fields of a Result that the `metric` table holds.
_METRIC_FIELDS = (
    *("metrics", "agreement", "agreement_low", "cosine", "cosine_low"),
    *("accuracy", "source_accuracy"),
)


def _fields(row: type, leave_out: Collection[str] = ()) -> list[Column[Any]]:
    """A column for each field of a dataclass."""
    columns = []
    for name, annotation in get_type_hints(row).items():
        if name not in leave_out:
            kind = (get_args(annotation) or [annotation])[0]
            columns.append(Column(name, _TYPES.get(kind, Text)))
    return columns


def _of_jobs(name: str, *items: SchemaItem) -> Table:
    key = Column("id", Integer, primary_key=True)
    return Table(name, metadata, key, _job_id(index=True), *items)


stage = _of_jobs(
    "stage",
    Column("stage", Text, nullable=False),
    Column("seconds", Float, nullable=False),
    *_columns(Text, "provider variant outcome"),
)
failure = _of_jobs(
    "failure",
    *_columns(Text, "stage kind message hint", nullable=False),
    *_columns(Text, "provider variant log"),
    # Null before 0.3.0, which did not mark the text that comes from samples.
    Column("marks_private", Integer),
)
result = _of_jobs(
    "result",
    *_fields(Result, leave_out=_METRIC_FIELDS),
    # For a shape other than `opt`: the same candidate's row for `opt`, which has the metrics.
    Column("opt_id", Integer),
    Index("result_status", "status", "job_id"),
)
metric = _of_jobs(
    "metric",
    *_fields(Measurement),
    Column("result_id", Integer, nullable=False),
    Index("metric_result", "result_id", "metric"),
)
change = _of_jobs("change", *_fields(Change))
file = _of_jobs("file", *_fields(File), Index("file_digest", "digest"))
