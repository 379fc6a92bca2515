"""What each path of the inbox held when it was last taken."""

from collections.abc import Iterable
from dataclasses import dataclass

from sqlalchemy import Connection, Engine, insert, select, update

from onnxd import __version__
from onnxd.store.tables import job, seen


@dataclass(frozen=True)
class Taken:
    """The files of a path's last job, with their digests, and when it was queued."""

    files: dict[str, str]
    created_at: str


def remember(db: Connection, source: str, fingerprint: str, digest: str | None) -> str | None:
    """Return the digest that the path had before."""
    before: str | None = db.scalar(select(seen.c.digest).where(seen.c.source == source))
    row = {"source": source, "fingerprint": fingerprint, "digest": digest, "release": __version__}
    db.execute(insert(seen).prefix_with("OR REPLACE").values(row))
    return before


class Seen:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def fingerprints(self) -> dict[str, str]:
        with self._engine.begin() as db:
            return {row.source: row.fingerprint for row in db.execute(select(seen))}

    def remember(self, source: str, fingerprint: str, digest: str | None) -> None:
        with self._engine.begin() as db:
            remember(db, source, fingerprint, digest)

    def by_other_releases(self) -> set[str]:
        query = select(seen.c.source).where(seen.c.release.is_distinct_from(__version__))
        with self._engine.begin() as db:
            return set(db.scalars(query))

    def confirm(self, sources: Iterable[str]) -> None:
        """This release finds the same files at these paths."""
        with self._engine.begin() as db:
            for source in sources:
                db.execute(update(seen).where(seen.c.source == source).values(release=__version__))

    def last_taken(self, source: str) -> Taken | None:
        query = select(job.c.files, job.c.created_at).where(job.c.source == source)
        with self._engine.begin() as db:
            row = db.execute(query.order_by(job.c.id.desc()).limit(1)).first()
        return Taken(row.files, row.created_at) if row and row.files else None

    def published_copy(self, source: str) -> int | None:
        """The job that holds what this path last had, if it succeeded and its snapshot is kept."""
        digest = select(seen.c.digest).where(seen.c.source == source).scalar_subquery()
        query = select(job).where(job.c.source == source, job.c.digest == digest)
        with self._engine.begin() as db:
            row = db.execute(query.order_by(job.c.id.desc()).limit(1)).first()
        return int(row.id) if row and row.state == "succeeded" and row.kept else None
