"""What a job reports while it runs."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, Engine, Table, insert, select, update

from onnxd.messages import Exported, Failure, LabelScores
from onnxd.store import tables
from onnxd.store.tables import job


@dataclass(frozen=True)
class Place:
    """Where in a job something happened."""

    stage: str
    provider: str | None = None
    variant: str | None = None


def _put(db: Connection, table: Table, job_id: int, place: Place, **values: Any) -> None:
    row = {"job_id": job_id, **asdict(place), **values}
    db.execute(insert(table).prefix_with("OR REPLACE").values(row))


def insert_failure(
    db: Connection, job_id: int, place: Place, failure: Failure, log: Path | None
) -> None:
    cause = {key: getattr(failure, key) for key in ("kind", "message", "hint")}
    _put(db, tables.failure, job_id, place, log=str(log) if log else None, marks_private=1, **cause)


class Progress:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def _update(self, job_id: int, *conditions: Any, **values: Any) -> bool:
        statement = update(job).where(job.c.id == job_id, *conditions).values(values)
        with self._engine.begin() as db:
            return bool(db.execute(statement).rowcount)

    def is_in(self, job_id: int, state: str) -> bool:
        with self._engine.begin() as db:
            return bool(db.scalar(select(job.c.state).where(job.c.id == job_id)) == state)

    def enter(self, job_id: int, place: Place, progress: str = "", waiting: bool = False) -> bool:
        """Record the stage that the job is in. Return False if it has been cancelled."""
        label = " ".join(filter(None, [*asdict(place).values(), progress]))
        return self._update(job_id, job.c.state == "running", stage=label, is_waiting=waiting)

    def record_stage(self, job_id: int, place: Place, seconds: float, outcome: str) -> None:
        with self._engine.begin() as db:
            _put(db, tables.stage, job_id, place, seconds=seconds, outcome=outcome)

    def record_failure(self, job_id: int, place: Place, failure: Failure, log: Path | None) -> None:
        """A candidate or a provider failed; the job goes on."""
        with self._engine.begin() as db:
            insert_failure(db, job_id, place, failure, log)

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
