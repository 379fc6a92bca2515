"""Which jobs' files have outlived the retention, or have moved. Their rows stay."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sqlalchemy import Engine, Select, case, func, select, update

from onnxd.store.tables import PASSED_OVER, job, latest

_FINISHED = job.c.state.in_(["succeeded", "failed", "cancelled"])
_IS_NOT_PASSED_OVER = job.c.review.is_not(PASSED_OVER)
_LAST_FIRST = job.c.position.desc(), job.c.id.desc()


def _ranked(model: str | None, *conditions: Any) -> Any:
    """Rank 1 is a model's newest job. Failures and rolled-back versions crowd out no others."""
    partition = job.c.model, job.c.state == "succeeded"
    among_all, among_standing = (
        count.over(partition_by=partition, order_by=_LAST_FIRST)
        for count in (func.count(), func.count().filter(_IS_NOT_PASSED_OVER))
    )
    rank = case((_IS_NOT_PASSED_OVER, among_standing), else_=among_all).label("rank")
    query = select(job.c.id, job.c.model, job.c.version, job.c.finished_at, rank).where(*conditions)
    return (query.where(job.c.model == model) if model else query).subquery()


def _except_latest(engine: Engine, query: Select[Any], ranked: Any) -> list[Any]:
    named = select(latest.c.job_id).where(latest.c.model == ranked.c.model).scalar_subquery()
    with engine.begin() as db:
        return list(db.execute(query.where(ranked.c.id.is_distinct_from(named))))


def old_versions(engine: Engine, count: int | None, model: str | None) -> list[Any]:
    if count is None:
        return []
    ranked = _ranked(model, job.c.path.is_not(None))
    query = select(ranked.c.id, ranked.c.model, ranked.c.version).where(ranked.c.rank > count)
    # The last version without a regression stays, so that a rollback has somewhere to go.
    sound = job.c.model == ranked.c.model, job.c.path.is_not(None), job.c.regression.is_(None)
    standing = select(job.c.id).where(*sound, _IS_NOT_PASSED_OVER)
    last_sound = standing.order_by(*_LAST_FIRST).limit(1).scalar_subquery()
    return _except_latest(engine, query.where(ranked.c.id.is_distinct_from(last_sound)), ranked)


def old_jobs(engine: Engine, count: int | None, before: str, model: str | None) -> list[Any]:
    if count is None and model:  # Expiry by age is left to the hourly prune of all models.
        return []
    ranked = _ranked(model, job.c.kept == 1, _FINISHED)
    old = (ranked.c.finished_at < before) | (ranked.c.rank > (count or 2**62))
    return _except_latest(engine, select(ranked.c.id, ranked.c.model).where(old), ranked)


def forget_version(engine: Engine, job_id: int) -> None:
    with engine.begin() as db:
        db.execute(update(job).where(job.c.id == job_id).values(path=None))


def follow_outbox(engine: Engine, outbox: Path) -> None:
    """Correct the paths of the versions that have moved here with their outbox."""
    elsewhere = select(job.c.id, job.c.model, job.c.version).where(
        ~job.c.path.startswith(f"{outbox}/", autoescape=True)
    )
    with engine.begin() as db:
        for row in db.execute(elsewhere).all():
            if (folder := outbox / row.model / str(row.version)).is_dir():
                db.execute(update(job).where(job.c.id == row.id).values(path=str(folder)))


@contextlib.contextmanager
def forgetting_folder(engine: Engine, job_id: int) -> Iterator[bool]:
    with engine.begin() as db:
        yield bool(
            db.execute(update(job).where(job.c.id == job_id, _FINISHED).values(kept=0)).rowcount
        )
