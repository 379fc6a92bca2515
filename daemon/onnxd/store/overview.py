"""What the index page, the metrics and the hook read."""

from sqlite3 import Connection

from onnxd.messages import public
from onnxd.store import reports
from onnxd.store.reports import Row, rows

_MAX_VERSIONS = 30
_MAX_FAILURES = 50
_FIGURES = """provider, variant, reason, shape, p50_ms, speedup, speedup_low, size_bytes,
              error, agreement, cosine, accuracy, samples, evidence, host"""


def best(db: Connection) -> list[Row]:
    return rows(db, f"SELECT job_id, model, version, {_FIGURES} FROM best ORDER BY model, p50_ms")


def page(db: Connection, max_histories: int) -> Row:
    """The index page's rows. Of the models with several versions, the newest get a history."""
    recent = """
        SELECT model FROM (
            SELECT model, (SELECT max(id) FROM job WHERE job.model = latest.model) AS newest
            FROM latest
            WHERE EXISTS (SELECT 1 FROM job WHERE job.model = latest.model AND version > 1)
        ) ORDER BY newest DESC LIMIT :limit"""
    history = """
        SELECT j.model, j.version, j.source, j.path, j.is_latest,
               r.provider, r.p50_ms, m.value AS accuracy, c.summary, j.regression
        FROM (SELECT * FROM jobs WHERE model = :model AND version NOT NULL
              ORDER BY position DESC, id DESC LIMIT :limit) j
        CROSS JOIN result r ON r.job_id = j.id AND r.status = 'published' AND r.is_opt
        LEFT JOIN metric m ON m.result_id = r.id AND m.metric = 'accuracy'
        LEFT JOIN change c ON c.job_id = j.id AND c.provider = r.provider
        ORDER BY j.position DESC, j.id DESC, r.provider"""
    failed = "SELECT id, source FROM job WHERE state = 'failed' ORDER BY turn DESC LIMIT :limit"
    return {
        "best": reports.with_metrics(db, best(db)),
        "regressions": reports.regressions(db),
        "histories": {
            row["model"]: rows(db, history, model=row["model"], limit=_MAX_VERSIONS)
            for row in rows(db, recent, limit=max_histories)
        },
        "failures": [
            job | reports.cause(db, job["id"]) for job in rows(db, failed, limit=_MAX_FAILURES)
        ],
        "failed": db.execute("SELECT count(*) FROM job WHERE state = 'failed'").fetchone()[0],
    }


def event(db: Connection, job_id: int) -> Row:
    """A job that has ended, as the hook is told of it."""
    (job,) = rows(db, "SELECT * FROM jobs WHERE id = :id", id=job_id)
    winners = (
        f"SELECT {_FIGURES} FROM results WHERE job_id = :id AND status = 'published' AND is_opt"
    )
    failed = job["state"] == "failed"
    failure = None
    if failed:
        failure = reports.cause(db, job_id)
        failure |= {key: public(failure[key]) for key in ("message", "hint")}
    return {
        "event": "failed" if failed else "published",
        "job_id": job_id,
        **{key: job[key] for key in ("model", "version", "path", "source", "digest", "regression")},
        "is_latest": bool(job["is_latest"]),
        "results": rows(db, winners, id=job_id),
        "failure": failure,
    }
