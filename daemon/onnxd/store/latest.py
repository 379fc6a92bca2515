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


def advance(db: Connection, model: str, job_id: int, point: Callable[[int], object]) -> None:
    """After a publication, move it to the last version in training that is fit to be served."""
    columns = select(job.c.id, job.c.version, job.c.position, IS_FIT.label("is_fit"))
    new = db.execute(columns.where(job.c.id == job_id)).one()
    named = db.execute(columns.join(latest).where(latest.c.model == model)).first()
    if named and not named.is_fit:  # The new version has shown it to be a regression.
        kept = columns.where(job.c.model == model, job.c.path.is_not(None), IS_FIT)
        new = db.execute(kept.order_by(job.c.position.desc(), job.c.id.desc()).limit(1)).one()
    elif named and (not new.is_fit or (new.position, new.id) < (named.position, named.id)):
        return
    point(new.version)
    db.execute(_SET.values(model=model, job_id=new.id))


class Latest:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def exists(self) -> bool:
        with self._engine.begin() as db:
            return db.scalar(select(latest.c.job_id).limit(1)) is not None

    def is_chosen(self, model: str) -> bool:
        """Whether it is where a person has put it."""
        with self._engine.begin() as db:
            return bool(db.scalar(select(latest.c.reviewed).where(latest.c.model == model)))

    def roll_back(
        self, model: str, version: int | None, point: Callable[[int], object]
    ) -> tuple[int, int, int]:
        """Make it name `version`, or the one before. Return that job, and both versions."""
        kept = select(job.c.version, job.c.id, job.c.held).where(
            job.c.model == model, job.c.path.is_not(None)
        )
        named = select(job.c.version).join(latest).where(latest.c.model == model)
        with self._engine.begin() as db:
            if (before := db.scalar(named)) is None:
                raise LookupError(f'"{model}" has no published version')
            rows = db.execute(kept.order_by(job.c.position, job.c.id)).all()
            jobs = {row.version: row.id for row in rows}
            below = itertools.takewhile(lambda row: row.version != before, rows)
            # One that was held has never been in service, so it is nothing to go back to.
            earlier = [row.version for row in below if not row.held]
            if version is None and not earlier:
                raise LookupError(f'"{model}" has no version before {before}')
            after = earlier[-1] if version is None else version
            if after not in jobs:
                there = ", ".join(map(str, list(jobs)[-10:]))
                raise LookupError(f'"{model}" has no version {after}; its newest are {there}')
            point(after)
            position = db.scalar(select(job.c.position).where(job.c.id == jobs[after]))
            beyond = job.c.version.is_not(None), tuple_(position, jobs[after]) < _PLACE
            db.execute(update(job).where(job.c.model == model, *beyond).values(review=PASSED_OVER))
            db.execute(update(job).where(job.c.id == jobs[after]).values(review=CHOSEN))
            db.execute(_SET.values(model=model, job_id=jobs[after], reviewed=max(jobs)))
            return jobs[after], before, after
