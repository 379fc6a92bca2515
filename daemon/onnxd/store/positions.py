"""A job's position among those of its model, which `latest` follows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields

from sqlalchemy import Connection, select, update

from onnxd.store.tables import job

_LOOKED_AT = 1000


@dataclass(frozen=True)
class Earlier:
    """Another job of the same model."""

    id: int
    position: int
    source: str
    files: dict[str, str]
    written: int | None


# From a model's last jobs, the last first: the new one's position, and whether it shares that.
Placer = Callable[[Sequence[Earlier]], tuple[int, bool]]


def last(earlier: Sequence[Earlier]) -> tuple[int, bool]:
    return earlier[0].position + 1 if earlier else 1, False


def reserve(db: Connection, model: str, place: Placer) -> int:
    """The position for a new job. Unless it shares that, the jobs from there on move up."""
    alike = job.c.model == model
    earlier = select(*(job.c[field.name] for field in fields(Earlier))).where(alike)
    rows = db.execute(earlier.order_by(job.c.position.desc(), job.c.id.desc()).limit(_LOOKED_AT))
    position, is_shared = place([Earlier(*row) for row in rows])
    if not is_shared:
        later = update(job).where(alike, job.c.position >= position)
        db.execute(later.values(position=job.c.position + 1))
    return position
