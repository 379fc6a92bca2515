"""A model's versions in training order, for comparing a new version with them."""

from collections.abc import Mapping
from dataclasses import dataclass

from sqlalchemy import Engine, select, tuple_

from onnxd.messages import LabelScores, wire
from onnxd.store.latest import IS_FIT
from onnxd.store.tables import CHOSEN, PASSED_OVER, job, latest

_MAX_VERSIONS = 1000


@dataclass(frozen=True)
class Version:
    job_id: int
    number: int
    # By provider. There are none without labels.
    scores: Mapping[str, LabelScores]
    is_pruned: bool = False
    is_held: bool = False
    # A rollback has put `latest` on it.
    is_chosen: bool = False
    regression: str | None = None


@dataclass(frozen=True)
class Rivals:
    """The versions before and after a job, each list in the order of training.

    `earlier` has only those that are fit to be served, while `later` has the held ones too. A
    rollback settles everything before the version that it chooses, so neither list reaches past
    such a version. `previous` is the version that the job's would replace.
    """

    earlier: list[Version]
    later: list[Version]
    previous: Version | None


def decode_scores(stored: Mapping[str, object] | None) -> dict[str, LabelScores]:
    return {name: wire.decode(LabelScores, scores) for name, scores in (stored or {}).items()}


def rivals(engine: Engine, model: str, job_id: int) -> Rivals:
    names = ("id", "version", "position", "scores", "path", "review", "held", "regression")
    query = select(*(job.c[name] for name in names)).where(
        job.c.model == model,
        job.c.version.is_not(None),
        job.c.review.is_not(PASSED_OVER),
        job.c.id != job_id,
    )
    with engine.begin() as db:
        place = db.scalar(select(job.c.position).where(job.c.id == job_id)), job_id
        latest_id = db.scalar(select(latest.c.job_id).where(latest.c.model == model))
        newest_first = query.order_by(job.c.position.desc(), job.c.id.desc())
        is_later = tuple_(job.c.position, job.c.id) > place
        rows = db.execute(newest_first.where(IS_FIT | is_later).limit(_MAX_VERSIONS)).all()

    earlier: list[Version] = []
    later: list[Version] = []
    for row in reversed(rows):
        version = Version(
            row.id,
            row.version,
            decode_scores(row.scores),
            is_pruned=row.path is None,
            is_held=bool(row.held),
            is_chosen=row.review == CHOSEN,
            regression=row.regression,
        )
        if (row.position, row.id) < place:
            if version.is_chosen:
                earlier.clear()
            earlier.append(version)
        elif version.is_chosen:
            break
        else:
            later.append(version)
    kept = [version for version in earlier if not version.is_pruned]
    served = [version for version in kept if version.job_id == latest_id]
    return Rivals(earlier, later, (served or kept)[-1] if kept else None)


def scores_of(engine: Engine, job_id: int) -> dict[str, LabelScores]:
    with engine.begin() as db:
        return decode_scores(db.scalar(select(job.c.scores).where(job.c.id == job_id)))
