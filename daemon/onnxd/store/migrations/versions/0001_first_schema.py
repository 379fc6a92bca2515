"""The first schema."""

from alembic import op
from sqlalchemy import JSON, Column, Float, ForeignKey, Integer, Text, text

revision = "0001"
down_revision = None

_TEXTS = ["provider", "variant", "status", "reason", "shape", "evidence", "host"]
_FLOATS = [
    *("p50_ms", "p95_ms", "throughput", "baseline_p50_ms", "device_p50_ms"),
    *("speedup", "speedup_low", "speedup_high"),
    *("load_ms", "first_run_ms", "ort_load_ms", "ort_first_run_ms"),
    *("baseline_load_ms", "baseline_first_run_ms"),
    *("error", "agreement", "agreement_low", "cosine", "cosine_low", "accuracy", "source_accuracy"),
]
_INTEGERS = [
    *("is_opt", "batch", "size_bytes", "gpu_bytes", "copies"),
    *("samples", "attention_fused", "attention_blocks"),
]
_DOCUMENTS = ["recipe", "placement", "operators", "baseline_operators"]
_RESULT = ", ".join(f"r.{name}" for name in [*_TEXTS, *_FLOATS, *_INTEGERS, *_DOCUMENTS])
_CHANGE_TEXTS = ["provider", "regression", "summary"]
_CHANGE_INTEGERS = ["previous_version", "is_slower", "is_less_accurate", "samples"]
_CHANGE_FLOATS = [
    *("p50_ms", "previous_p50_ms", "speed", "speed_low", "speed_high"),
    *("agreement", "cosine", "accuracy", "previous_accuracy"),
]
_CHANGE = ", ".join(f"c.{name}" for name in [*_CHANGE_TEXTS, *_CHANGE_INTEGERS, *_CHANGE_FLOATS])

_VIEWS = {
    "jobs": """
        SELECT id, model, version, source, digest, state, stage, attempts,
               created_at, started_at, finished_at, path, regression,
               id IS (SELECT job_id FROM latest WHERE latest.model = job.model) AS is_latest
        FROM job""",
    "results": f"""
        SELECT r.job_id, j.model, j.version, {_RESULT}
        FROM result r JOIN job j ON j.id = r.job_id""",
    # CROSS JOIN fixes the order; SQLite would otherwise start from every published result.
    "best": f"""
        SELECT r.job_id, j.model, j.version, {_RESULT},
               j.path || '/' || r.provider || '/model.onnx' AS path
        FROM latest l CROSS JOIN job j ON j.id = l.job_id CROSS JOIN result r ON r.job_id = j.id
        WHERE r.status = 'published' AND r.is_opt""",
    "failures": """
        SELECT f.job_id, j.model, f.stage, f.provider, f.variant, f.kind, f.message, f.hint, f.log
        FROM failure f JOIN job j ON j.id = f.job_id""",
    "changes": f"""
        SELECT c.job_id, j.model, j.version, {_CHANGE}
        FROM change c JOIN job j ON j.id = c.job_id""",
    "files": """
        SELECT f.job_id, j.model, j.version, f.name, f.digest, f.artifact, f.variant, f.recipe,
               j.source, j.digest AS source_digest
        FROM file f JOIN job j ON j.id = f.job_id""",
}


def _job_id(index: bool = True) -> Column[int]:
    return Column("job_id", Integer, ForeignKey("job.id"), nullable=False, index=index)


def upgrade() -> None:
    op.create_table(
        "job",
        Column("id", Integer, primary_key=True),
        *(
            Column(name, Text, nullable=False)
            for name in ("model", "source", "state", "created_at")
        ),
        *(Column(name, Text) for name in ("digest", "stage", "path", "started_at", "finished_at")),
        *(Column(name, Integer, nullable=False) for name in ("attempts", "interruptions", "kept")),
        Column("turn", Integer, nullable=False, index=True),
        Column("version", Integer),
        Column("parts", JSON, nullable=False),
        Column("files", JSON, nullable=False),
        Column("export", JSON),
        Column("architecture", Text, index=True),
        Column("environment", JSON),
        Column("regression", Text),
        Column("held", Integer),
        Column("is_news", Integer, nullable=False, index=True),
        sqlite_autoincrement=True,
    )
    op.create_index("job_state", "job", ["state", "turn"])
    op.create_index("job_source", "job", ["source", "id"])
    op.create_index("job_kept", "job", ["kept", "finished_at"])
    op.create_index("job_model", "job", ["model", "id"])
    published = text("version IS NOT NULL")
    op.create_index("job_version", "job", ["model", "version"], unique=True, sqlite_where=published)
    op.create_table(
        "seen",
        Column("source", Text, primary_key=True),
        Column("fingerprint", Text, nullable=False),
        Column("digest", Text),
    )
    op.create_table(
        "latest",
        Column("model", Text, primary_key=True),
        _job_id(index=False),
        Column("reviewed", Integer),
    )
    op.create_table(
        "stage",
        Column("id", Integer, primary_key=True),
        _job_id(),
        Column("stage", Text, nullable=False),
        Column("provider", Text),
        Column("variant", Text),
        Column("seconds", Float, nullable=False),
        Column("outcome", Text),
    )
    op.create_table(
        "failure",
        Column("id", Integer, primary_key=True),
        _job_id(),
        *(Column(name, Text, nullable=False) for name in ("stage", "kind", "message", "hint")),
        *(Column(name, Text) for name in ("provider", "variant", "log")),
    )
    op.create_table(
        "result",
        Column("id", Integer, primary_key=True),
        _job_id(),
        *(Column(name, Text) for name in _TEXTS),
        *(Column(name, Float) for name in _FLOATS),
        *(Column(name, Integer) for name in _INTEGERS),
        *(Column(name, JSON) for name in _DOCUMENTS),
    )
    op.create_index("result_status", "result", ["status", "job_id"])
    op.create_table(
        "change",
        Column("id", Integer, primary_key=True),
        _job_id(),
        *(Column(name, Text) for name in _CHANGE_TEXTS),
        *(Column(name, Integer) for name in _CHANGE_INTEGERS),
        *(Column(name, Float) for name in _CHANGE_FLOATS),
    )
    op.create_table(
        "file",
        Column("id", Integer, primary_key=True),
        _job_id(),
        *(Column(name, Text) for name in ("name", "digest", "artifact", "variant")),
        Column("recipe", JSON),
    )
    op.create_index("file_digest", "file", ["digest"])
    for name, query in _VIEWS.items():
        op.execute(f"CREATE VIEW {name} AS {query}")
