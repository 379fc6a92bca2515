"""Queue jobs that do not come through the inbox: a model from anywhere, and a stale one again."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from onnxd.config import Config
from onnxd.executors.machine_lock import between_timings
from onnxd.files import sync_tree
from onnxd.inbox import snapshot
from onnxd.inbox.group import Group
from onnxd.inbox.listing import DropChangedError, Listing
from onnxd.messages import SNAPSHOT, Drop, StageError
from onnxd.store import disk
from onnxd.store.queue import Job, Queue


@contextlib.contextmanager
def _staged(config: Config) -> Iterator[Path]:
    (parent := config.paths.submitted).mkdir(0o750, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent) as scratch, between_timings(config.lock):
        yield Path(scratch, SNAPSHOT)


def _queue(
    config: Config, queue: Queue, drop: Drop, source: str, files: dict[str, str], staging: Path
) -> Job:
    def keep(job: Job) -> None:
        disk.place_snapshot(staging, config.paths.job(job.id))

    sync_tree(staging)
    return queue.submit(drop, source, snapshot.drop_digest(files), files, keep)


def submit(config: Config, queue: Queue, listing: Listing, group: Group) -> Job:
    snapshot.check(listing, group, config.limits)
    disk.require_room(config.paths.state, snapshot.size(listing, group))
    source = str(listing.root / group.drop.source)
    with _staged(config) as staging:
        try:
            files = snapshot.take_snapshot(listing, group, staging)
        except DropChangedError as error:
            message = f"{source} changed while it was copied."
            raise StageError("changed", message, "Submit it once it is written.") from error
        return _queue(config, queue, group.drop, source, files, staging)


def rebuild(config: Config, queue: Queue, job_id: int, source: str) -> Job:
    """A new job on a finished job's snapshot, or LookupError."""
    old, kept = queue.find(job_id), config.paths.job(job_id) / SNAPSHOT
    if not kept.is_dir():
        raise LookupError("its snapshot was pruned; drop it again")
    disk.require_room(config.paths.state, disk.total_bytes(kept))
    with _staged(config) as staging:
        shutil.copytree(kept, staging)
        return _queue(config, queue, old.drop, source, old.files, staging)
