"""Which version each model's `latest` names.

`point` moves the link in the outbox. It runs under the write lock, so that a publication and a
rollback cannot cross.
"""

import itertools
from collections.abc import Callable

from sqlalchemy import Connection, Engine, insert, select

from onnxd.store.tables import job, latest

_SET = insert(latest).prefix_with("OR REPLACE")


def _is_newest(db: Connection, model: str, job_id: int) -> bool:
    place = select(job.c.position, job.c.id)
    named = db.execute(place.join(latest).where(latest.c.model == model)).first()
    return tuple(named or ()) <= tuple(db.execute(place.where(job.c.id == job_id)).one())


def advance(db: Connection, model: str, job_id: int, point: Callable[[], object]) -> None:
    if _is_newest(db, model, job_id):
        point()
        db.execute(_SET.values(model=model, job_id=job_id))


class Latest:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def exists(self) -> bool:
        with self._engine.begin() as db:
            return db.scalar(select(latest.c.job_id).limit(1)) is not None

    def would_name(self, model: str, job_id: int) -> bool:
        """It follows positions, not the order in which jobs finish."""
        with self._engine.begin() as db:
            return _is_newest(db, model, job_id)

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
            db.execute(_SET.values(model=model, job_id=jobs[after], reviewed=max(jobs)))
            return jobs[after], before, after
