"""Every state transition of a job, each in one transaction."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, Engine, Select, Table, delete, func, insert, select, update

from onnxd.messages import Change, Drop, Exported, Failure, LabelScores, Result, wire
from onnxd.store import latest, positions, seen, tables, turns
from onnxd.store.tables import File, job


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


def _job(row: Any) -> Job:
    drop = wire.decode(Drop, row.parts)
    return Job(row.id, drop, row.digest, row.files, row.interruptions, row.created_at)


def _put(db: Connection, table: Table, **values: Any) -> None:
    db.execute(insert(table).prefix_with("OR REPLACE").values(**values))


def _insert(db: Connection, table: Table, job_id: int, rows: Sequence[Any], **more: int) -> None:
    if rows:
        db.execute(insert(table), [{"job_id": job_id, **asdict(row), **more} for row in rows])


def _insert_results(db: Connection, job_id: int, results: Sequence[Result]) -> None:
    opt_id = None
    for result in results:  # A candidate's row for the `opt` shape comes before its other rows.
        row = {key: value for key, value in asdict(result).items() if key in tables.result.c}
        row |= {"job_id": job_id, "opt_id": None if result.is_opt else opt_id}
        result_id = db.execute(insert(tables.result).values(row)).lastrowid
        _insert(db, tables.metric, job_id, result.metrics, result_id=result_id)
        if result.is_opt:
            opt_id = result_id


class Queue:
    def __init__(self, engine: Engine) -> None:
        self.engine, self.latest, self.seen = engine, latest.Latest(engine), seen.Seen(engine)

    def _rows(self, query: Select[Any]) -> Sequence[Any]:
        with self.engine.begin() as db:
            return db.execute(query).all()

    def _value(self, query: Select[Any]) -> Any:
        return next((row[0] for row in self._rows(query.limit(1))), None)

    def _update(self, job_id: int, *conditions: Any, **values: Any) -> bool:
        statement = update(job).where(job.c.id == job_id, *conditions).values(values)
        with self.engine.begin() as db:
            return bool(db.execute(statement).rowcount)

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
                self._failure(db, offered.id, Place("snapshot"), refusal, None)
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
    ) -> Job:
        """Queue a drop that does not come through the inbox, even if it is nothing new."""
        with self.engine.begin() as db:
            keep(submitted := self._add(db, drop, source, digest, files))
            return submitted

    def _add(
        self,
        db: Connection,
        drop: Drop,
        source: str,
        digest: str | None,
        files: dict[str, str],
        place: positions.Placer = positions.last,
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
        return int(self._value(select(func.count()).where(job.c.state == "queued")))

    def is_in(self, job_id: int, state: str) -> bool:
        return bool(self._value(select(job.c.state).where(job.c.id == job_id)) == state)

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

    def enter(self, job_id: int, place: Place, progress: str = "", waiting: bool = False) -> bool:
        """Record the stage that the job is in. Return False if it has been cancelled."""
        label = " ".join(filter(None, [*asdict(place).values(), progress]))
        return self._update(job_id, job.c.state == "running", stage=label, is_waiting=waiting)

    def record_stage(self, job_id: int, place: Place, seconds: float, outcome: str) -> None:
        with self.engine.begin() as db:
            _put(db, tables.stage, job_id=job_id, seconds=seconds, outcome=outcome, **asdict(place))

    def record_export(self, job_id: int, exported: Exported, architecture: str) -> None:
        export = asdict(exported)
        del export["sample_hints"], export["new_model_config"], export["bundle"]
        # Released keys of `onnxd show --json`.
        export |= {"graphs": exported.bundle.graphs, "libraries": exported.libraries}
        self._update(
            job_id,
            judged_rows=export.pop("judged_rows"),
            export=export,
            architecture=architecture,
            task=exported.task.name,
        )

    def record_scores(self, job_id: int, scores: Mapping[str, LabelScores]) -> None:
        self._update(job_id, scores={name: asdict(values) for name, values in scores.items()})

    def last_winner(self, architecture: str, provider: str) -> tuple[Any, Any]:
        """The recipe that was last published for this architecture, and what it was built with."""
        result = tables.result
        query = select(result.c.recipe, job.c.environment).join(job).order_by(job.c.id.desc())
        won = (result.c.provider == provider, result.c.status == "published")
        rows = self._rows(query.where(job.c.architecture == architecture, *won).limit(1))
        if not rows:
            return None, None
        return rows[0].recipe, rows[0].environment[provider]

    def record_failure(self, job_id: int, place: Place, failure: Failure, log: Path | None) -> None:
        """A candidate or a provider failed; the job goes on."""
        with self.engine.begin() as db:
            self._failure(db, job_id, place, failure, log)

    def last_version(self, model: str) -> int:
        return self._value(select(func.max(job.c.version)).where(job.c.model == model)) or 0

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
            _insert_results(db, done.id, published.results)
            _insert(db, tables.change, done.id, changes)
            _insert(db, tables.file, done.id, published.files)
            is_passed_over = latest.inherit_rollback(db, done.drop.model, done.id)
            for revision in () if is_passed_over else published.revisions:
                # Leave the version as it is if a rollback has chosen it or passed over it
                # meanwhile.
                later = update(job).where(job.c.id == revision.job_id, job.c.review.is_(None))
                db.execute(later.values(regression=revision.regression, held=revision.held))
            latest.advance(db, done.drop.model, done.id, point)

    def follow_outbox(self, outbox: Path) -> None:
        """Correct the paths of the versions that have moved here with their outbox."""
        elsewhere = select(job.c.id, job.c.model, job.c.version).where(
            ~job.c.path.startswith(f"{outbox}/", autoescape=True)
        )
        for row in self._rows(elsewhere):
            if (folder := outbox / row.model / str(row.version)).is_dir():
                self._update(row.id, path=str(folder))

    def unannounced(self) -> list[int]:
        """The ended jobs not yet announced to the index, Triton and the hook, oldest first."""
        query = select(job.c.id).where(job.c.is_news == 1).order_by(job.c.finished_at)
        return [row.id for row in self._rows(query)]

    def mark_announced(self, job_id: int) -> None:
        self._update(job_id, is_news=0)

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
            self._finish(db, job_id, state="failed")
            _insert_results(db, job_id, results)

    def _failure(
        self, db: Connection, job_id: int, place: Place, failure: Failure, log: Path | None
    ) -> None:
        details = asdict(place) | {
            key: getattr(failure, key) for key in ("kind", "message", "hint")
        }
        _put(
            db,
            tables.failure,
            job_id=job_id,
            log=str(log) if log else None,
            marks_private=1,
            **details,
        )

    def _finish(self, db: Connection, job_id: int, before: str = "running", **values: Any) -> None:
        self._leave(db, job_id, [before], finished_at=now(), is_news=1, **values)

    def _leave(self, db: Connection, job_id: int, before: list[str], **values: Any) -> None:
        statement = update(job).where(job.c.id == job_id, job.c.state.in_(before))
        if not db.execute(statement.values(stage=None, **values)).rowcount:
            state = db.scalar(select(job.c.state).where(job.c.id == job_id))
            raise LookupError(f"job {job_id} is not {' or '.join(before)}; its state is {state}")
