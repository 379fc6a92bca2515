"""What `status` and `show` read."""

from __future__ import annotations

import json
import unicodedata
from sqlite3 import Connection
from typing import Any

Row = dict[str, Any]
_DOCUMENTS = ("recipe", "placement", "operators", "export")
_STATES = ("queued", "running", "succeeded", "failed", "cancelled")
NO_JOBS: Row = {"counts": dict.fromkeys(_STATES, 0), "jobs": []}


def _rows(db: Connection, sql: str, **parameters: Any) -> list[Row]:
    return [
        {key: json.loads(v) if key in _DOCUMENTS and v else v for key, v in dict(row).items()}
        for row in db.execute(sql, parameters)
    ]


def status(db: Connection, limit: int) -> Row:
    """The count of jobs in each state, and the running and newest jobs with their outcomes."""
    counts = _rows(db, "SELECT state, count(*) AS n FROM jobs GROUP BY state")
    jobs = _rows(
        db,
        """SELECT * FROM jobs WHERE id IN (
               SELECT id FROM jobs WHERE state = 'running'
               UNION SELECT * FROM (SELECT id FROM jobs ORDER BY id DESC LIMIT :limit)
           ) ORDER BY id""",
        limit=limit,
    )
    for job in jobs:
        job["published"] = _rows(
            db,
            """SELECT provider, variant, reason, p50_ms, speedup FROM results
               WHERE job_id = :id AND status = 'published' AND is_opt""",
            id=job["id"],
        )
        last = "SELECT message FROM failure WHERE job_id = :id ORDER BY id DESC LIMIT 1"
        failed = job["state"] == "failed"
        job["failure"] = _rows(db, last, id=job["id"])[0]["message"] if failed else None
    return {"counts": NO_JOBS["counts"] | {row["state"]: row["n"] for row in counts}, "jobs": jobs}


def find_job(db: Connection, name: str) -> Row | None:
    """The job with this number, else the newest job of the model or file with this name."""
    forms = {form: unicodedata.normalize(form, name) for form in ("NFC", "NFD")}
    jobs = _rows(db, "SELECT * FROM jobs WHERE id = :name", name=name) or _rows(
        db,
        """SELECT * FROM jobs WHERE model IN (:NFC, :NFD) OR source IN (:NFC, :NFD)
           ORDER BY id DESC LIMIT 1""",
        **forms,
    )
    return jobs[0] if jobs else None


def details(db: Connection, job: Row) -> Row:
    queries = {
        "stages": "SELECT stage, provider, variant, seconds FROM stage WHERE job_id = :id",
        "results": "SELECT * FROM results WHERE job_id = :id",
        "failures": "SELECT * FROM failures WHERE job_id = :id",
    }
    export = _rows(db, "SELECT export FROM job WHERE id = :id", id=job["id"])[0]
    return job | export | {key: _rows(db, sql, id=job["id"]) for key, sql in queries.items()}


def models(db: Connection) -> list[str]:
    return [row["model"] for row in _rows(db, "SELECT DISTINCT model FROM jobs")]
