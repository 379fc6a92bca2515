"""What earlier jobs published, for a new version to follow and to be compared with."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Engine, func, select

from onnxd.messages import LabelScores, wire
from onnxd.store.latest import IS_FIT
from onnxd.store.positions import weight_digests
from onnxd.store.tables import CHOSEN, PASSED_OVER, job, latest, result

_MAX_VERSIONS = 1000
_COLUMNS = [
    "id",
    "version",
    "position",
    "source",
    "files",
    "scores",
    "review",
    "held",
    "regression",
]


@dataclass(frozen=True)
class Version:
    job_id: int
    number: int
    # By provider. Without labels, they are those of another build of its weights, if any has some.
    scores: Mapping[str, LabelScores]
    has_labels: bool = True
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
    # The other versions with the job's weights, whether fit or not, oldest first.
    same_weights: list[Version]


def decode_scores(stored: Mapping[str, object] | None) -> dict[str, LabelScores]:
    return {name: wire.decode(LabelScores, scores) for name, scores in (stored or {}).items()}


def rivals(engine: Engine, model: str, job_id: int, in_outbox: Collection[int]) -> Rivals:
    query = select(*(job.c[name] for name in _COLUMNS), IS_FIT.label("is_fit")).where(
        job.c.model == model, job.c.version.is_not(None), job.c.id != job_id
    )
    with engine.begin() as db:
        own = db.execute(
            select(job.c.position, job.c.source, job.c.files).where(job.c.id == job_id)
        ).one()
        latest_id = db.scalar(select(latest.c.job_id).where(latest.c.model == model))
        newest_first = query.order_by(job.c.position.desc(), job.c.id.desc())
        rows = db.execute(newest_first.limit(_MAX_VERSIONS)).all()[::-1]

    weights = {row.id: weight_digests(row.source, row.files) for row in rows}
    own_weights = weight_digests(own.source, own.files)
    scores = {weights[row.id]: row.scores for row in rows if row.scores and weights[row.id]}
    versions = [
        Version(
            row.id,
            row.version,
            decode_scores(row.scores or scores.get(weights[row.id])),
            has_labels=bool(row.scores),
            is_held=bool(row.held),
            is_chosen=row.review == CHOSEN,
            regression=row.regression,
        )
        for row in rows
    ]
    earlier: list[Version] = []
    later: list[Version] = []
    for row, version in zip(rows, versions, strict=True):
        if row.review == PASSED_OVER:
            continue
        if (row.position, row.id) < (own.position, job_id):
            if version.is_chosen:
                earlier.clear()
            if row.is_fit:
                earlier.append(version)
        elif version.is_chosen:
            break
        else:
            later.append(version)
    kept = [version for version in earlier if version.number in in_outbox]
    served = [version for version in kept if version.job_id == latest_id]
    same = [
        version for version in versions if own_weights and weights[version.job_id] == own_weights
    ]
    return Rivals(earlier, later, (served or kept)[-1] if kept else None, same)


def scores_of(engine: Engine, job_id: int) -> dict[str, LabelScores]:
    with engine.begin() as db:
        return decode_scores(db.scalar(select(job.c.scores).where(job.c.id == job_id)))


def last_version(engine: Engine, model: str) -> int:
    with engine.begin() as db:
        return db.scalar(select(func.max(job.c.version)).where(job.c.model == model)) or 0


def last_winner(engine: Engine, architecture: str, provider: str) -> tuple[Any, Any]:
    """The recipe that was last published for this architecture, and what it was built with."""
    query = select(result.c.recipe, job.c.environment).join(job).order_by(job.c.id.desc())
    won = (result.c.provider == provider, result.c.status == "published")
    with engine.begin() as db:
        row = db.execute(query.where(job.c.architecture == architecture, *won).limit(1)).first()
    return (row.recipe, row.environment[provider]) if row else (None, None)
