"""Every state transition of a job, each in one transaction."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, Engine, Select, delete, func, insert, select, update

from onnxd.messages import Drop, Failure, Result, wire
from onnxd.store import latest, positions, seen, tables, turns
from onnxd.store.progress import Place, Progress, insert_failure
from onnxd.store.results import Published, insert_results, insert_version, regression_among
from onnxd.store.tables import job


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


def _job(row: Any) -> Job:
    drop = wire.decode(Drop, row.parts)
    return Job(row.id, drop, row.digest, row.files, row.interruptions, row.created_at)


class Queue:
    def __init__(self, engine: Engine) -> None:
        self.engine, self.progress = engine, Progress(engine)
        self.latest, self.seen = latest.Latest(engine), seen.Seen(engine)

    def _rows(self, query: Select[Any]) -> Sequence[Any]:
        with self.engine.begin() as db:
            return db.execute(query).all()

    def offer(
        self,
        drop: Drop,
        fingerprint: str,
        digest: str | None,
        files: dict[str, str],
        keep: Callable[[Job], object],
        refusal: Failure | None = None,
        place: positions.Placer = positions.last,
        written: int | None = None,
    ) -> Job | None:
        """Queue the drop, unless its path held these bytes last time.

        `keep` puts the job's files in place before the job can be seen. A drop with a `refusal`
        was not copied, has no digest, and fails at once.
        """
        with self.engine.begin() as db:
            before = seen.remember(db, drop.source, fingerprint, digest)
            if digest is not None and digest == before:
                return None
            offered = self._add(db, drop, drop.source, digest, files, place, written)
            if refusal:
                insert_failure(db, offered.id, Place("snapshot"), refusal, None)
                self._finish(db, offered.id, "queued", state="failed")
            keep(offered)
            return offered

    def submit(
        self,
        drop: Drop,
        source: str,
        digest: str,
        files: dict[str, str],
        keep: Callable[[Job], object],
        place: positions.Placer = positions.last,
    ) -> Job:
        """Queue a drop that does not come through the inbox, even if it is nothing new."""
        with self.engine.begin() as db:
            keep(submitted := self._add(db, drop, source, digest, files, place))
            return submitted

    def _add(
        self,
        db: Connection,
        drop: Drop,
        source: str,
        digest: str | None,
        files: dict[str, str],
        place: positions.Placer,
        written: int | None = None,
    ) -> Job:
        statement = insert(job).values(
            model=drop.model,
            source=source,
            digest=digest,
            parts=asdict(drop),
            files=files,
            state="queued",
            attempts=0,
            interruptions=0,
            turn=turns.last(),
            position=positions.reserve(db, drop.model, place),
            written=written,
            kept=1,
            is_news=0,
            created_at=now(),
        )
        return _job(db.execute(statement.returning(job)).one())

    def find(self, job_id: int) -> Job:
        return _job(*self._rows(select(job).where(job.c.id == job_id)))

    def claim(
        self, but: Collection[int] = (), only: Collection[int] = (), busy: Collection[str] = ()
    ) -> Job | None:
        """Start the job whose turn it is, forgetting what an interrupted attempt recorded.

        `busy` models are skipped, since each version is compared with the one before it.
        """
        eligible = [job.c.state == "queued", job.c.id.not_in(but), job.c.model.not_in(busy)]
        if only:
            eligible.append(job.c.id.in_(only))
        start = {"state": "running", "attempts": job.c.attempts + 1, "started_at": now()}
        with self.engine.begin() as db:
            if (job_id := turns.take_next(db, eligible)) is None:
                return None
            row = db.execute(
                update(job).where(job.c.id == job_id).values(start).returning(job)
            ).one()
            for table in (tables.stage, tables.failure, tables.metric, tables.result):
                db.execute(delete(table).where(table.c.job_id == row.id))
            return _job(row)

    def running(self) -> list[Job]:
        return [_job(row) for row in self._rows(select(job).where(job.c.state == "running"))]

    def count_queued(self) -> int:
        return int(self._rows(select(func.count()).where(job.c.state == "queued"))[0][0])

    def requeue(self, job_id: int, interrupted: bool = False) -> None:
        """An interrupted job goes to the back, in case it is what brought the daemon down."""
        values: dict[str, Any] = {"state": "queued"}
        if interrupted:
            values |= {"turn": turns.last(), "interruptions": job.c.interruptions + 1}
        with self.engine.begin() as db:
            self._leave(db, job_id, ["running"], **values)

    def retry(self, job_id: int) -> None:
        """Queue a failed or cancelled job again, or raise LookupError."""
        again = {"finished_at": None, "interruptions": 0, "is_news": 0}
        with self.engine.begin() as db:
            ended = ["failed", "cancelled"]
            self._leave(db, job_id, ended, state="queued", turn=turns.last(), **again)
            row = db.execute(select(job).where(job.c.id == job_id)).one()
            if not row.kept or row.digest is None:
                raise LookupError(f"job {job_id} has no snapshot; change the drop, to start anew")

    def cancel(self, job_id: int) -> None:
        """Raise LookupError if the job has ended, or its version is already being published."""
        with self.engine.begin() as db:
            if db.scalar(select(job.c.stage).where(job.c.id == job_id)) == "publish":
                raise LookupError(f"job {job_id} is being published")
            self._leave(db, job_id, ["queued", "running"], state="cancelled", finished_at=now())

    def succeed(self, done: Job, published: Published, point: Callable[[int], object]) -> None:
        """`point` moves the `latest` link, if that has to move."""
        version, changes = int(published.folder.name), published.changes
        with self.engine.begin() as db:
            self._finish(
                db,
                done.id,
                state="succeeded",
                version=version,
                path=str(published.folder),
                environment=published.environment,
                regression=regression_among(changes),
                held=published.held,
            )
            insert_version(db, done.drop.model, done.id, published)
            latest.advance(db, done.drop.model, done.id, point)

    def unannounced(self) -> list[int]:
        """The ended jobs not yet announced to the index, Triton and the hook, oldest first."""
        query = select(job.c.id).where(job.c.is_news == 1).order_by(job.c.finished_at)
        return [row.id for row in self._rows(query)]

    def mark_announced(self, job_id: int) -> None:
        with self.engine.begin() as db:
            db.execute(update(job).where(job.c.id == job_id).values(is_news=0))

    def fail(
        self,
        job_id: int,
        place: Place,
        failure: Failure,
        log: Path | None,
        results: Sequence[Result] = (),
    ) -> None:
        with self.engine.begin() as db:
            insert_failure(db, job_id, place, failure, log)
            self._finish(db, job_id, state="failed")
            insert_results(db, job_id, results)

    def _finish(self, db: Connection, job_id: int, before: str = "running", **values: Any) -> None:
        self._leave(db, job_id, [before], finished_at=now(), is_news=1, **values)

    def _leave(self, db: Connection, job_id: int, before: list[str], **values: Any) -> None:
        statement = update(job).where(job.c.id == job_id, job.c.state.in_(before))
        if not db.execute(statement.values(stage=None, **values)).rowcount:
            state = db.scalar(select(job.c.state).where(job.c.id == job_id))
            raise LookupError(f"job {job_id} is not {' or '.join(before)}; its state is {state}")
