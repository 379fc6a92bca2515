"""A model's versions in the order of training, as a new one is weighed against them."""

from collections.abc import Mapping
from dataclasses import dataclass

from sqlalchemy import Engine, select

from onnxd.messages import LabelScores, wire
from onnxd.store.latest import IS_FIT
from onnxd.store.tables import CHOSEN, job, latest

_MAX_VERSIONS = 1000


@dataclass(frozen=True)
class Version:
    job_id: int
    number: int
    # By provider. There are none without labels.
    scores: Mapping[str, LabelScores]
    is_pruned: bool


@dataclass(frozen=True)
class Rivals:
    """The versions around a job that are fit to be served, each list in the order of training.

    A rollback settles everything before the version that it chooses, so neither list reaches past
    such a version. `previous` is the one that the job's version would replace.
    """

    earlier: list[Version]
    later: list[Version]
    previous: Version | None


def decode_scores(stored: Mapping[str, object] | None) -> dict[str, LabelScores]:
    return {name: wire.decode(LabelScores, scores) for name, scores in (stored or {}).items()}


def rivals(engine: Engine, model: str, job_id: int) -> Rivals:
    columns = job.c.id, job.c.version, job.c.position, job.c.scores, job.c.path, job.c.review
    query = select(*columns).where(job.c.model == model, job.c.version.is_not(None), IS_FIT)
    with engine.begin() as db:
        place = db.scalar(select(job.c.position).where(job.c.id == job_id)), job_id
        latest_id = db.scalar(select(latest.c.job_id).where(latest.c.model == model))
        newest_first = query.order_by(job.c.position.desc(), job.c.id.desc()).limit(_MAX_VERSIONS)
        rows = db.execute(newest_first).all()

    earlier: list[Version] = []
    later: list[Version] = []
    for row in reversed(rows):
        version = Version(row.id, row.version, decode_scores(row.scores), row.path is None)
        if (row.position, row.id) < place:
            earlier = [version] if row.review == CHOSEN else [*earlier, version]
        elif row.review == CHOSEN:
            break
        elif row.id != job_id:
            later.append(version)
    kept = [version for version in earlier if not version.is_pruned]
    served = [version for version in kept if version.job_id == latest_id]
    return Rivals(earlier, later, (served or kept)[-1] if kept else None)


def scores_of(engine: Engine, job_id: int) -> dict[str, LabelScores]:
    with engine.begin() as db:
        return decode_scores(db.scalar(select(job.c.scores).where(job.c.id == job_id)))
