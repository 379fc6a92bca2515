"""Every state transition of a job, each in one transaction."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, Engine, Table, delete, func, insert, select, update

from onnxd.messages import Drop, Failure, wire
from onnxd.store import tables
from onnxd.store.tables import Result, job


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


@dataclass(frozen=True)
class Job:
    id: int
    drop: Drop
    digest: str | None
    files: dict[str, str]
    interruptions: int
    created_at: str


@dataclass(frozen=True)
class Place:
    """Where in a job something happened."""

    stage: str
    provider: str | None = None
    variant: str | None = None


def _job(row: Any) -> Job:
    drop = wire.decode(Drop, row.parts)
    return Job(row.id, drop, row.digest, row.files, row.interruptions, row.created_at)


def _last_turn() -> Any:
    return select(func.coalesce(func.max(job.c.turn), 0) + 1).scalar_subquery()


def _put(db: Connection, table: Table, **values: Any) -> None:
    db.execute(insert(table).prefix_with("OR REPLACE").values(**values))


class Queue:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    def fingerprints(self) -> dict[str, str]:
        with self.engine.begin() as db:
            rows = db.execute(select(tables.seen.c.source, tables.seen.c.fingerprint))
            return {row.source: row.fingerprint for row in rows}

    def offer(
        self,
        drop: Drop,
        fingerprint: str,
        digest: str | None,
        files: dict[str, str],
        keep: Callable[[Job], object],
        refusal: Failure | None = None,
    ) -> Job | None:
        """Queue the drop, unless its path held these bytes last time.

        `keep` puts the job's files in place before the job can be seen. A drop with a `refusal`
        was not copied, has no digest, and fails at once.
        """
        with self.engine.begin() as db:
            seen = tables.seen
            before = db.scalar(select(seen.c.digest).where(seen.c.source == drop.source))
            _put(db, seen, source=drop.source, fingerprint=fingerprint, digest=digest)
            if digest is not None and digest == before:
                return None
            statement = insert(job).values(
                model=drop.model,
                source=drop.source,
                digest=digest,
                parts=asdict(drop),
                files=files,
                state="failed" if refusal else "queued",
                attempts=0,
                interruptions=0,
                turn=_last_turn(),
                kept=1,
                created_at=now(),
                finished_at=now() if refusal else None,
            )
            offered = _job(db.execute(statement.returning(job)).one())
            if refusal:
                self._failure(db, offered.id, Place("snapshot"), refusal, None)
            keep(offered)
            return offered

    def claim(self, but: Collection[int] = ()) -> Job | None:
        """Start the first job in the queue, forgetting what an interrupted attempt recorded."""
        queued = select(job.c.id).where(job.c.state == "queued", job.c.id.not_in(but))
        first = queued.order_by(job.c.turn).limit(1).scalar_subquery()
        start = {"state": "running", "attempts": job.c.attempts + 1, "started_at": now()}
        with self.engine.begin() as db:
            statement = update(job).where(job.c.id == first).values(start).returning(job)
            if (row := db.execute(statement).first()) is None:
                return None
            for table in (tables.stage, tables.failure, tables.result):
                db.execute(delete(table).where(table.c.job_id == row.id))
            return _job(row)

    def running(self) -> list[Job]:
        with self.engine.begin() as db:
            return [_job(row) for row in db.execute(select(job).where(job.c.state == "running"))]

    def count_queued(self) -> int:
        with self.engine.begin() as db:
            return db.scalar(select(func.count()).where(job.c.state == "queued")) or 0

    def is_in(self, job_id: int, state: str) -> bool:
        with self.engine.begin() as db:
            return bool(db.scalar(select(job.c.state).where(job.c.id == job_id)) == state)

    def published_copy(self, source: str) -> int | None:
        """The job that holds what this path last had, if it succeeded and its snapshot is kept."""
        query = select(job).where(job.c.source == source).order_by(job.c.id.desc()).limit(1)
        with self.engine.begin() as db:
            row = db.execute(query).first()
        return row.id if row and row.state == "succeeded" and row.kept else None

    def requeue(self, job_id: int, interrupted: bool = False) -> None:
        """An interrupted job goes to the back, in case it is what brought the daemon down."""
        back = {"turn": _last_turn(), "interruptions": job.c.interruptions + 1}
        with self.engine.begin() as db:
            self._leave(db, job_id, ["running"], state="queued", **back if interrupted else {})

    def retry(self, job_id: int) -> None:
        """Queue a failed or cancelled job again, or raise LookupError."""
        again = {"state": "queued", "finished_at": None, "interruptions": 0, "turn": _last_turn()}
        with self.engine.begin() as db:
            self._leave(db, job_id, ["failed", "cancelled"], **again)
            row = db.execute(select(job).where(job.c.id == job_id)).one()
            if not row.kept or row.digest is None:
                raise LookupError(f"job {job_id} has no snapshot; change the drop, to start anew")

    def cancel(self, job_id: int) -> None:
        """Or raise LookupError. A version on its way out can no longer be called back."""
        with self.engine.begin() as db:
            if db.scalar(select(job.c.stage).where(job.c.id == job_id)) == "publish":
                raise LookupError(f"job {job_id} is being published")
            self._leave(db, job_id, ["queued", "running"], state="cancelled", finished_at=now())

    def enter(self, job_id: int, place: Place, progress: str = "") -> bool:
        """False if the job has been cancelled."""
        label = " ".join(filter(None, [*asdict(place).values(), progress]))
        statement = update(job).where(job.c.id == job_id, job.c.state == "running")
        with self.engine.begin() as db:
            return bool(db.execute(statement.values(stage=label)).rowcount)

    def record_stage(self, job_id: int, place: Place, seconds: float) -> None:
        with self.engine.begin() as db:
            _put(db, tables.stage, job_id=job_id, seconds=seconds, **asdict(place))

    def record_export(self, job_id: int, export: dict[str, Any], architecture: str) -> None:
        values = {"export": export, "architecture": architecture}
        with self.engine.begin() as db:
            db.execute(update(job).where(job.c.id == job_id).values(values))

    def last_winner(self, architecture: str, provider: str) -> dict[str, Any] | None:
        """The recipe that was last published for this architecture."""
        result = tables.result
        query = select(result.c.recipe).join(job).order_by(job.c.id.desc()).limit(1)
        won = (result.c.provider == provider, result.c.status == "published")
        with self.engine.begin() as db:
            recipe: dict[str, Any] | None = db.scalar(
                query.where(job.c.architecture == architecture, *won)
            )
        return recipe

    def record_failure(self, job_id: int, place: Place, failure: Failure, log: Path | None) -> None:
        """A candidate or a provider failed; the job goes on."""
        with self.engine.begin() as db:
            self._failure(db, job_id, place, failure, log)

    def last_version(self, model: str) -> int:
        with self.engine.begin() as db:
            return db.scalar(select(func.max(job.c.version)).where(job.c.model == model)) or 0

    def is_newest(self, candidate: Job) -> bool:
        """Whether `latest` should name this job: it follows the drops, not the finishes."""
        query = select(tables.latest.c.job_id).where(tables.latest.c.model == candidate.drop.model)
        with self.engine.begin() as db:
            return bool((db.scalar(query) or 0) <= candidate.id)

    def succeed(self, done: Job, folder: Path, results: Sequence[Result], is_latest: bool) -> None:
        with self.engine.begin() as db:
            published = {"version": int(folder.name), "path": str(folder)}
            self._finish(db, done.id, results, state="succeeded", **published)
            if is_latest:
                _put(db, tables.latest, model=done.drop.model, job_id=done.id)

    def fail(
        self,
        job_id: int,
        place: Place,
        failure: Failure,
        log: Path | None,
        results: Sequence[Result] = (),
    ) -> None:
        with self.engine.begin() as db:
            self._failure(db, job_id, place, failure, log)
            self._finish(db, job_id, results, state="failed")

    def _failure(
        self, db: Connection, job_id: int, place: Place, failure: Failure, log: Path | None
    ) -> None:
        details = asdict(place) | asdict(failure)
        _put(db, tables.failure, job_id=job_id, log=str(log) if log else None, **details)

    def _finish(
        self, db: Connection, job_id: int, results: Sequence[Result], **values: Any
    ) -> None:
        self._leave(db, job_id, ["running"], finished_at=now(), **values)
        if results:
            db.execute(insert(tables.result), [{"job_id": job_id, **asdict(r)} for r in results])

    def _leave(self, db: Connection, job_id: int, before: list[str], **values: Any) -> None:
        statement = update(job).where(job.c.id == job_id, job.c.state.in_(before))
        if not db.execute(statement.values(stage=None, **values)).rowcount:
            state = db.scalar(select(job.c.state).where(job.c.id == job_id))
            raise LookupError(f"job {job_id} is not {' or '.join(before)}; its state is {state}")
