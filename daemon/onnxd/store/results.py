"""What the record keeps of an ended job: its candidates' results, and its version."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, Table, insert, update

from onnxd.messages import Change, Result
from onnxd.store import latest, tables
from onnxd.store.tables import File, job


@dataclass(frozen=True)
class Revision:
    """A published version's new regression status, after an earlier checkpoint was built."""

    job_id: int
    regression: str | None
    held: bool


@dataclass(frozen=True)
class Published:
    """What the record keeps of a version. `held` keeps `latest` from moving to it."""

    folder: Path
    results: Sequence[Result] = ()
    changes: Sequence[Change] = ()
    files: Sequence[File] = ()
    environment: Any = None
    held: bool = False
    revisions: Sequence[Revision] = ()


def regression_among(changes: Sequence[Change]) -> str | None:
    losses = [f"{change.provider}: {change.regression}" for change in changes if change.regression]
    return "; ".join(losses) or None


def _insert(db: Connection, table: Table, job_id: int, rows: Sequence[Any], **more: int) -> None:
    if rows:
        db.execute(insert(table), [{"job_id": job_id, **asdict(row), **more} for row in rows])


def insert_results(db: Connection, job_id: int, results: Sequence[Result]) -> None:
    opt_id = None
    for result in results:  # A candidate's row for the `opt` shape comes before its other rows.
        row = {key: value for key, value in asdict(result).items() if key in tables.result.c}
        row |= {"job_id": job_id, "opt_id": None if result.is_opt else opt_id}
        result_id = db.execute(insert(tables.result).values(row)).lastrowid
        _insert(db, tables.metric, job_id, result.metrics, result_id=result_id)
        if result.is_opt:
            opt_id = result_id


def insert_version(db: Connection, model: str, job_id: int, published: Published) -> None:
    insert_results(db, job_id, published.results)
    _insert(db, tables.change, job_id, published.changes)
    _insert(db, tables.file, job_id, published.files)
    is_passed_over = latest.inherit_rollback(db, model, job_id)
    for revision in () if is_passed_over else published.revisions:
        # Leave the version as it is if a rollback has chosen it or passed over it meanwhile.
        later = update(job).where(job.c.id == revision.job_id, job.c.review.is_(None))
        db.execute(later.values(regression=revision.regression, held=revision.held))
