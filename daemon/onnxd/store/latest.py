"""Which version each model's `latest` names.

`point` moves the link in the outbox. It runs under the write lock, so that a publication and a
rollback cannot cross.
"""

import itertools
from collections.abc import Callable

from sqlalchemy import Connection, Engine, insert, select, tuple_, update

from onnxd.store.tables import CHOSEN, PASSED_OVER, job, latest

_SET = insert(latest).prefix_with("OR REPLACE")
_PLACE = tuple_(job.c.position, job.c.id)
IS_FIT = job.c.review.is_(CHOSEN) | (job.c.held.is_not(1) & job.c.review.is_not(PASSED_OVER))


def inherit_rollback(db: Connection, model: str, job_id: int) -> bool:
    """Pass over a new version if a rollback has passed over every other build of its checkpoint."""
    position = select(job.c.position).where(job.c.id == job_id).scalar_subquery()
    builds = job.c.model == model, job.c.position == position, job.c.version.is_not(None)
    if set(db.scalars(select(job.c.review).where(*builds, job.c.id != job_id))) != {PASSED_OVER}:
        return False
    db.execute(update(job).where(job.c.id == job_id).values(review=PASSED_OVER))
    return True


def advance(db: Connection, model: str, job_id: int, point: Callable[[int], object]) -> None:
    """After a publication, move `latest` to the last version in training that is fit to serve."""
    kept = select(job.c.id, job.c.version).where(job.c.model == model, job.c.path.is_not(None))
    last_fit = kept.where(IS_FIT).order_by(job.c.position.desc(), job.c.id.desc()).limit(1)
    target = db.execute(last_fit).first()
    served_id = db.scalar(select(latest.c.job_id).where(latest.c.model == model))
    if not target or target.id == served_id:
        return
    point(target.version)
    db.execute(_SET.values(model=model, job_id=target.id))
    if target.id != job_id:  # It was announced before it became `latest`, so announce it again.
        db.execute(update(job).where(job.c.id == target.id).values(is_news=1))


class Latest:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def exists(self) -> bool:
        with self._engine.begin() as db:
            return db.scalar(select(latest.c.job_id).limit(1)) is not None

    def is_chosen(self, model: str) -> bool:
        """Whether `latest` is still where a rollback has put it."""
        with self._engine.begin() as db:
            return bool(db.scalar(select(latest.c.reviewed).where(latest.c.model == model)))

    def has_passed_over(self, job_id: int) -> bool:
        with self._engine.begin() as db:
            return bool(db.scalar(select(job.c.review).where(job.c.id == job_id)) == PASSED_OVER)

    def roll_back(
        self, model: str, version: int | None, point: Callable[[int], object]
    ) -> tuple[int, int, int]:
        """Point `latest` at `version`, or at the version before that is fit to serve.

        Return the chosen version's job, and the numbers of the old and the new `latest`.
        """
        kept = select(job.c.version, job.c.id, IS_FIT.label("is_fit")).where(
            job.c.model == model, job.c.path.is_not(None)
        )
        named = select(job.c.version).join(latest).where(latest.c.model == model)
        with self._engine.begin() as db:
            if (before := db.scalar(named)) is None:
                raise LookupError(f'"{model}" has no published version')
            rows = db.execute(kept.order_by(job.c.position, job.c.id)).all()
            jobs = {row.version: row.id for row in rows}
            below = itertools.takewhile(lambda row: row.version != before, rows)
            earlier = [row.version for row in below if row.is_fit]
            if version is None and not earlier:
                unfit = "" if rows[0].version == before else " that is neither held nor rolled back"
                raise LookupError(f'"{model}" has no version before {before}{unfit}')
            after = earlier[-1] if version is None else version
            if after not in jobs:
                newest = ", ".join(map(str, list(jobs)[-10:]))
                raise LookupError(f'"{model}" has no version {after}; its newest are {newest}')
            point(after)
            position = db.scalar(select(job.c.position).where(job.c.id == jobs[after]))
            beyond = job.c.version.is_not(None), tuple_(position, jobs[after]) < _PLACE
            db.execute(update(job).where(job.c.model == model, *beyond).values(review=PASSED_OVER))
            db.execute(update(job).where(job.c.id == jobs[after]).values(review=CHOSEN))
            db.execute(_SET.values(model=model, job_id=jobs[after], reviewed=max(jobs)))
            return jobs[after], before, after
