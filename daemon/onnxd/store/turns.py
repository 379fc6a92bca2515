"""The order in which queued jobs start."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, func, select, update

from onnxd.store.tables import job, latest

# A checkpoint from a folder in the inbox that has not been started yet.
_IS_WAITING_CHECKPOINT = (
    job.c.written.is_not(None) & job.c.source.contains("/") & (job.c.attempts == 0)
)


def last() -> Any:
    """The turn at the back of the queue."""
    return select(func.coalesce(func.max(job.c.turn), 0) + 1).scalar_subquery()


def take_next(db: Connection, eligible: Sequence[Any]) -> int | None:
    """The job to start. Models take turns, and a run's turn goes to its newest checkpoint.

    A run's first version is built in order: the newest needs something to be compared with.
    """
    queued = select(
        job.c.id, job.c.model, job.c.turn, _IS_WAITING_CHECKPOINT.label("is_checkpoint")
    )
    queued = queued.where(*eligible).limit(1)
    if not (first := db.execute(queued.order_by(job.c.turn)).first()):
        return None
    has_version = db.scalar(select(latest.c.job_id).where(latest.c.model == first.model))
    if not first.is_checkpoint or not has_version:
        return int(first.id)
    of_run = queued.where(job.c.model == first.model, _IS_WAITING_CHECKPOINT)
    newest = db.execute(of_run.order_by(job.c.position.desc(), job.c.id.desc())).one()
    # The two jobs swap turns, or a trainer that outpaces the daemon would starve other models.
    db.execute(update(job).where(job.c.id == first.id).values(turn=newest.turn))
    db.execute(update(job).where(job.c.id == newest.id).values(turn=first.turn))
    return int(newest.id)
