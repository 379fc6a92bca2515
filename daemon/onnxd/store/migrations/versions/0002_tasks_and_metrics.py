"""A job's task and position, and a row for each metric of a result."""

from alembic import op
from sqlalchemy import Column, Float, ForeignKey, Integer, Text

revision = "0002"
down_revision = "0001"

# What earlier results hold in columns: the value, its lower bound, and the source's own value.
_EARLIER = {
    "agreement": ("agreement", "agreement_low", "NULL"),
    "cosine": ("cosine", "cosine_low", "NULL"),
    "relative_error": ("error", "NULL", "NULL"),
    "accuracy": ("accuracy", "NULL", "source_accuracy"),
}


def upgrade() -> None:
    op.add_column("job", Column("task", Text))
    op.add_column("job", Column("is_waiting", Integer))
    op.add_column("job", Column("position", Integer))
    op.add_column("job", Column("written", Integer))
    op.execute("UPDATE job SET position = id")
    op.create_index("job_position", "job", ["model", "position"])
    op.create_table(
        "metric",
        Column("id", Integer, primary_key=True),
        Column("job_id", Integer, ForeignKey("job.id"), nullable=False, index=True),
        Column("result_id", Integer, nullable=False),
        Column("metric", Text),
        *(Column(name, Float) for name in ("value", "low", "high", "source_value", "bound")),
        *(Column(name, Integer) for name in ("passed", "samples")),
    )
    for name, (value, low, source) in _EARLIER.items():
        op.execute(
            f"""INSERT INTO metric (job_id, result_id, metric, value, low, source_value, samples)
                SELECT job_id, id, '{name}', {value}, {low}, {source}, samples FROM result
                WHERE is_opt AND samples NOT NULL AND {value} NOT NULL"""
        )
    op.execute("DROP VIEW jobs")
    op.execute(
        """CREATE VIEW jobs AS
           SELECT id, model, version, source, digest, state, stage, attempts,
                  created_at, started_at, finished_at, path, regression,
                  id IS (SELECT job_id FROM latest WHERE latest.model = job.model) AS is_latest,
                  task, position
           FROM job"""
    )
    op.execute(
        """CREATE VIEW metrics AS
           SELECT m.job_id, j.model, j.version, r.provider, r.variant, r.status, m.metric,
                  m.value, m.low, m.high, m.bound, m.passed, m.samples, m.source_value
           FROM metric m JOIN job j ON j.id = m.job_id JOIN result r ON r.id = m.result_id"""
    )
