"""What `status` and `show` read."""

import json
import unicodedata
from sqlite3 import Connection
from typing import Any, NamedTuple

Row = dict[str, Any]
_JSON_COLUMNS = ("recipe", "placement", "operators", "baseline_operators", "export", "environment")
_STATES = ("queued", "running", "succeeded", "failed", "cancelled")
NO_JOBS: Row = {"counts": dict.fromkeys(_STATES, 0), "jobs": [], "regressions": []}


def rows(db: Connection, sql: str, /, **parameters: Any) -> list[Row]:
    """The query's rows, with their JSON columns decoded."""
    decoded = [dict(row) for row in db.execute(sql, parameters)]
    for row in decoded:
        for column in _JSON_COLUMNS:
            if row.get(column):
                row[column] = json.loads(row[column])
    return decoded


def with_metrics(db: Connection, results: list[Row]) -> list[Row]:
    """Each result with the rows that the `metrics` view has for it."""
    query = """SELECT metric, value, low, high, source_value, bound, passed, samples FROM metrics
             WHERE job_id = :job_id AND provider = :provider AND variant = :variant"""
    return [result | {"metrics": rows(db, query, **result)} for result in results]


def counts(db: Connection) -> dict[str, int]:
    by_state = db.execute("SELECT state, count(*) FROM job GROUP BY state")
    return dict.fromkeys(_STATES, 0) | dict(by_state.fetchall())


def cause(db: Connection, job_id: int) -> Row:
    """Why a job failed: its last failure, apart from any of the hook."""
    last = """SELECT stage, kind, message, hint, log FROM failure
              WHERE job_id = :id AND stage != 'hook' ORDER BY id DESC LIMIT 1"""
    return rows(db, last, id=job_id)[0]


def latest(db: Connection) -> list[Row]:
    return rows(
        db,
        """SELECT j.id, j.model, j.version, j.source, j.environment
           FROM latest l CROSS JOIN job j ON j.id = l.job_id ORDER BY l.model""",
    )


def regressions(db: Connection) -> list[Row]:
    """Each model's `latest` and its last version, if flagged since the last rollback."""
    return rows(
        db,
        """SELECT id, model, version, source, regression, is_latest FROM jobs WHERE id IN (
               SELECT job_id FROM latest UNION
               SELECT (SELECT id FROM job WHERE model = l.model AND version NOT NULL
                       ORDER BY position DESC, id DESC LIMIT 1) FROM latest l
           ) AND regression NOT NULL
           AND version > (SELECT coalesce(reviewed, 0) FROM latest WHERE model = jobs.model)
           ORDER BY model, version""",
    )


def status(db: Connection, limit: int) -> Row:
    """The count of jobs in each state, and the running and newest jobs with their outcomes."""
    jobs = rows(
        db,
        """SELECT * FROM jobs WHERE id IN (
               SELECT id FROM jobs WHERE state = 'running'
               UNION SELECT * FROM (SELECT id FROM jobs ORDER BY id DESC LIMIT :limit)
           ) ORDER BY id""",
        limit=limit,
    )
    for job in jobs:
        job["published"] = rows(
            db,
            """SELECT provider, variant, reason, p50_ms, speedup, speedup_low, accuracy, samples
               FROM results WHERE job_id = :id AND status = 'published' AND is_opt""",
            id=job["id"],
        )
        job["failure"] = cause(db, job["id"])["message"] if job["state"] == "failed" else None
    return {"counts": counts(db), "jobs": jobs, "regressions": regressions(db)}


def progress(db: Connection, job_id: int) -> Row:
    """A job's state and finished stages. `ended` is true only once its end has been announced."""
    (job,) = rows(
        db, "SELECT state, stage, attempts, is_news, is_waiting FROM job WHERE id = :id", id=job_id
    )
    stages = rows(db, "SELECT * FROM stage WHERE job_id = :id ORDER BY id", id=job_id)
    ended = job["state"] not in ("queued", "running") and not job["is_news"]
    return job | {"stages": stages, "ended": ended}


class DroppedSamples(NamedTuple):
    path: str
    digests: list[str]
    judged_rows: tuple[tuple[int, ...], ...]


def samples_of(db: Connection, job_id: int, digest: str | None) -> DroppedSamples | None:
    query = """SELECT json_extract(parts, '$.samples') AS path, files, judged_rows
               FROM job WHERE id = ? AND digest = ?"""
    job = db.execute(query, [job_id, digest]).fetchone()
    if not job or not job["path"]:
        return None
    path, files = job["path"], json.loads(job["files"])
    digests = [sha for name, sha in files.items() if f"{name}/".startswith(f"{path}/")]
    return DroppedSamples(path, digests, tuple(map(tuple, json.loads(job["judged_rows"] or "[]"))))


def is_busy(db: Connection, model: str) -> bool:
    busy = "SELECT 1 FROM job WHERE model = ? AND state IN ('queued', 'running')"
    return db.execute(busy, [model]).fetchone() is not None


def find_job(
    db: Connection, name: str, by_number: bool = True, states: tuple[str, ...] = ()
) -> Row | None:
    """The job with this number, else that of MODEL/VERSION, else a model's or file's newest.

    Of those, one in any of the `states` comes first.
    """
    model, _, version = name.rpartition("/")
    published = "SELECT * FROM jobs WHERE model = :model AND version = :version"
    if matches := rows(db, published, model=model, version=version):
        return matches[0]
    forms = {form: unicodedata.normalize(form, name) for form in ("NFC", "NFD")}
    number = name if by_number else None
    jobs = rows(db, "SELECT * FROM jobs WHERE id = :id", id=number) or rows(
        db,
        """SELECT * FROM jobs WHERE model IN (:NFC, :NFD) OR source IN (:NFC, :NFD)
           ORDER BY instr(:states, state) > 0 DESC, id DESC LIMIT 1""",
        states=" ".join(states),
        **forms,
    )
    return jobs[0] if jobs else None


def details(db: Connection, job: Row) -> Row:
    queries = {
        "stages": "SELECT stage, provider, variant, seconds, outcome FROM stage WHERE job_id = :id",
        "results": "SELECT * FROM results WHERE job_id = :id",
        "changes": "SELECT * FROM changes WHERE job_id = :id",
        "failures": "SELECT * FROM failures WHERE job_id = :id",
    }
    export = rows(db, "SELECT export FROM job WHERE id = :id", id=job["id"])[0]
    sections = {key: rows(db, sql, id=job["id"]) for key, sql in queries.items()}
    return job | export | sections | {"results": with_metrics(db, sections["results"])}


def models(db: Connection) -> list[str]:
    return [row["model"] for row in rows(db, "SELECT DISTINCT model FROM jobs")]
