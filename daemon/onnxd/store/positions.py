"""A job's position among those of its model, which `latest` follows."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields

from sqlalchemy import Connection, select, update

from onnxd.store.tables import job

_MAX_EARLIER_JOBS = 1000
_NOT_WEIGHTS = re.compile(
    r"(?i)\.(py|toml|jsonl?|ya?ml|txt|[ct]sv|xlsx|parquet|np[yz]|jinja|model|so)$"
    r"|(^|[/.])samples[/.]"
)


def weight_digests(source: str, files: Mapping[str, str]) -> tuple[str, ...]:
    """What stays the same when a checkpoint is built again with other samples or options."""
    if source.endswith(".py"):  # A training script makes new weights each time.
        return ()
    names = (name for name in files if name == source or not _NOT_WEIGHTS.search(name))
    return tuple(sorted(files[name] for name in names))


@dataclass(frozen=True)
class Earlier:
    """Another job of the same model."""

    id: int
    position: int
    source: str
    files: dict[str, str]
    written: int | None
    state: str


# Takes a model's jobs, highest position first. Returns the new job's position, and whether an
# earlier job shares that position.
Placer = Callable[[Sequence[Earlier]], tuple[int, bool]]


def last(earlier: Sequence[Earlier]) -> tuple[int, bool]:
    position = earlier[0].position + 1 if earlier else 1
    return position, False


def beside(job_id: int, earlier: Sequence[Earlier]) -> tuple[int, bool]:
    return next(((job.position, True) for job in earlier if job.id == job_id), last(earlier))


def reserve(db: Connection, model: str, place: Placer) -> int:
    """Return a new job's position. Unless it is shared, the jobs at or above it move up."""
    same_model = job.c.model == model
    earlier = select(*(job.c[field.name] for field in fields(Earlier))).where(same_model)
    rows = db.execute(
        earlier.order_by(job.c.position.desc(), job.c.id.desc()).limit(_MAX_EARLIER_JOBS)
    )
    position, is_shared = place([Earlier(*row) for row in rows])
    if not is_shared:
        later = update(job).where(same_model, job.c.position >= position)
        db.execute(later.values(position=job.c.position + 1))
    return position
