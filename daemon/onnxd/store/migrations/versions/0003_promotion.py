"""What promotion needs of each version, and the release that last saw each drop.

The columns of `result` that repeat `metric` go, and the views read them from there.
"""

from alembic import op
from sqlalchemy import JSON, Column, Integer, Text

revision = "0003"
down_revision = "0002"

# For each metric, its columns in `result` and the columns of `metric` that hold the same.
_REPEATED = {
    "agreement": {"agreement": "value", "agreement_low": "low"},
    "cosine": {"cosine": "value", "cosine_low": "low"},
    "accuracy": {"accuracy": "value", "source_accuracy": "source_value"},
}


def upgrade() -> None:
    _add_promotion()
    _link_results_to_metrics()
    _drop_repeated_columns()


def _add_promotion() -> None:
    op.add_column("job", Column("scores", JSON))
    op.add_column("job", Column("judged_rows", JSON))
    op.add_column("job", Column("review", Text))
    op.add_column("seen", Column("release", Text))
    # A version beyond `latest` was held or rolled back, and only a rollback may now serve it.
    op.execute(
        """UPDATE job SET review = 'passed over' WHERE version NOT NULL AND EXISTS (
               SELECT 1 FROM latest JOIN job chosen ON chosen.id = latest.job_id
               WHERE latest.model = job.model
                 AND (job.position, job.id) > (chosen.position, chosen.id))"""
    )
    op.execute(
        """UPDATE job SET review = 'chosen'
           WHERE id IN (SELECT job_id FROM latest WHERE reviewed NOT NULL)"""
    )


def _link_results_to_metrics() -> None:
    """Only a candidate's row for the `opt` shape has metrics. It precedes the other shapes'."""
    op.create_index("metric_result", "metric", ["result_id", "metric"])
    op.add_column("result", Column("opt_id", Integer))
    op.execute(
        """UPDATE result SET opt_id = (
               SELECT max(opt.id) FROM result opt
               WHERE opt.job_id = result.job_id AND opt.is_opt AND opt.id < result.id)
           WHERE NOT is_opt"""
    )
    # Migration 0002 made no metrics for a result without a count of samples.
    for metric, columns in _REPEATED.items():
        sources, targets = ", ".join(columns), ", ".join(columns.values())
        op.execute(
            f"""INSERT INTO metric (job_id, result_id, metric, samples, {targets})
                SELECT job_id, id, '{metric}', samples, {sources} FROM result r
                WHERE opt_id IS NULL AND coalesce({sources}) NOT NULL AND NOT EXISTS (
                    SELECT 1 FROM metric m WHERE m.result_id = r.id AND m.metric = '{metric}')"""
        )


def _drop_repeated_columns() -> None:
    lookups = {}
    for metric, columns in _REPEATED.items():
        for column, metric_column in columns.items():
            lookups[column] = f"""(
                SELECT m.{metric_column} FROM metric m
                WHERE m.result_id = coalesce(r.opt_id, r.id) AND m.metric = '{metric}'
            ) AS {column}"""
    listed = op.get_bind().exec_driver_sql("SELECT name FROM pragma_table_info('results')")
    names = listed.scalars().all()[3:]  # Those after job_id, model and version.
    selected = ", ".join(lookups.get(name, f"r.{name}") for name in names)

    op.execute("DROP VIEW results")
    op.execute("DROP VIEW best")
    for column in lookups:
        op.execute(f"ALTER TABLE result DROP COLUMN {column}")
    op.execute(
        f"""CREATE VIEW results AS
            SELECT r.job_id, j.model, j.version, {selected}
            FROM result r JOIN job j ON j.id = r.job_id"""
    )
    # CROSS JOIN fixes the order; SQLite would otherwise start from every published result.
    op.execute(
        f"""CREATE VIEW best AS
            SELECT r.job_id, j.model, j.version, {selected},
                   j.path || '/' || r.provider || '/model.onnx' AS path
            FROM latest l CROSS JOIN job j ON j.id = l.job_id CROSS JOIN result r ON r.job_id = j.id
            WHERE r.status = 'published' AND r.is_opt"""
    )
