"""The private tables. Users query the views, which the migrations define."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from sqlalchemy import JSON, Column, Float, ForeignKey, Index, Integer, MetaData, Table, Text, text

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
    Column("turn", Integer, nullable=False, index=True),
    Column("kept", Integer, nullable=False),
    Column("version", Integer),
    Column("path", Text),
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
    Index("job_state", "state", "turn"),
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
class Result:
    """A row of `result`, and an entry of a manifest's "results". docs/sql.md has the meanings."""

    provider: str
    variant: str | None
    status: Literal["published", "passed", "rejected", "skipped", "failed"]
    reason: str
    host: str
    shape: str | None = None
    batch: int | None = None
    is_opt: int = 1
    evidence: str | None = None
    p50_ms: float | None = None
    p95_ms: float | None = None
    throughput: float | None = None
    baseline_p50_ms: float | None = None
    speedup: float | None = None
    speedup_low: float | None = None
    speedup_high: float | None = None
    device_p50_ms: float | None = None
    load_ms: float | None = None
    first_run_ms: float | None = None
    ort_load_ms: float | None = None
    ort_first_run_ms: float | None = None
    baseline_load_ms: float | None = None
    baseline_first_run_ms: float | None = None
    size_bytes: int | None = None
    gpu_bytes: int | None = None
    copies: int | None = None
    error: float | None = None
    samples: int | None = None
    agreement: float | None = None
    agreement_low: float | None = None
    cosine: float | None = None
    cosine_low: float | None = None
    accuracy: float | None = None
    source_accuracy: float | None = None
    attention_fused: int | None = None
    attention_blocks: int | None = None
    recipe: Any = None
    placement: Any = None
    operators: Any = None
    baseline_operators: Any = None


@dataclass(frozen=True)
class Change:
    """A row of `change`, and an entry of a manifest's "changes"."""

    provider: str
    previous_version: int
    summary: str
    regression: str | None = None
    is_slower: int = 0
    is_less_accurate: int = 0
    p50_ms: float | None = None
    previous_p50_ms: float | None = None
    speed: float | None = None
    speed_low: float | None = None
    speed_high: float | None = None
    samples: int | None = None
    agreement: float | None = None
    cosine: float | None = None
    accuracy: float | None = None
    previous_accuracy: float | None = None


@dataclass(frozen=True)
class File:
    """A published file that holds a model or a part of one."""

    name: str
    digest: str
    artifact: str
    variant: str
    recipe: Any


_TYPES: dict[str, Any] = {"float": Float, "int": Integer, "Any": JSON(none_as_null=True)}


def _rows_of_jobs(name: str, row: type, *indexes: Index) -> Table:
    columns = (
        Column(field, _TYPES.get(annotation.split()[0], Text))
        for field, annotation in row.__annotations__.items()
    )
    key = Column("id", Integer, primary_key=True)
    return Table(name, metadata, key, _job_id(index=True), *columns, *indexes)


result = _rows_of_jobs("result", Result, Index("result_status", "status", "job_id"))
change = _rows_of_jobs("change", Change)
file = _rows_of_jobs("file", File, Index("file_digest", "digest"))
