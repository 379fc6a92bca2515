"""Queue jobs that do not come through the inbox: a model from anywhere, and a stale one again."""

import contextlib
import functools
import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from onnxd.config import Config, ConfigError, load_options
from onnxd.executors.machine_lock import between_timings
from onnxd.files import listing_digest, sync_tree
from onnxd.inbox import snapshot
from onnxd.inbox.group import Group
from onnxd.inbox.listing import DropChangedError, Listing, list_inbox
from onnxd.inbox.pool import FilePool
from onnxd.messages import ADAPTER_CONFIG, GIVEN_SAMPLES, SNAPSHOT, Drop, StageError
from onnxd.store import disk, positions
from onnxd.store.queue import Job, Queue


class _Part(NamedTuple):
    """Files from one folder, and their folder in the snapshot."""

    listing: Listing
    group: Group
    prefix: str


@contextlib.contextmanager
def _staged(config: Config) -> Iterator[Path]:
    parent = config.paths.submitted
    parent.mkdir(0o750, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent) as scratch, between_timings(config.lock):
        yield Path(scratch, SNAPSHOT)


def _queue(
    config: Config,
    queue: Queue,
    drop: Drop,
    source: str,
    files: dict[str, str],
    staging: Path,
    place: positions.Placer = positions.last,
) -> Job:
    def keep(job: Job) -> None:
        disk.place_snapshot(staging, config.paths.job(job.id))

    return queue.submit(drop, source, listing_digest(files), files, keep, place)


def submit(
    config: Config, queue: Queue, listing: Listing, group: Group, samples: Path | None = None
) -> Job:
    """Snapshot and queue a drop. `samples`, if given, replace the drop's own."""
    drop, parts = group.drop, [_Part(listing, group, "")]
    if samples:
        name, limit = samples.name, config.limits.drop_files
        samples_listing = list_inbox(
            samples.parent, (), [Path("/")], limit, lambda entry: entry == name
        )
        given = frozenset(path for path in samples_listing.files if path.partition("/")[0] == name)
        if drop.kind != "script":  # A script keeps its samples, since it may train on them.
            kept = (path for path in group.files if not f"{path}/".startswith(f"{drop.samples}/"))
            parts = [_Part(listing, replace(group, files=frozenset(kept)), "")]
        parts.append(
            _Part(samples_listing, Group(replace(drop, source=name), given), GIVEN_SAMPLES)
        )
        unused = tuple(path for path in drop.unused if listing.root / path != samples)
        drop = replace(drop, samples=GIVEN_SAMPLES + name, unused=unused)
    for part in parts:
        snapshot.check(part.listing, part.group, config.limits)
    size = sum(snapshot.size(part.listing, part.group) for part in parts)
    disk.require_room(config.paths.state, size)
    source = f"hf://{drop.hub}" if drop.hub else str(listing.root / drop.source)
    files: dict[str, str] = {}
    pool = FilePool(config.paths.stored_files)
    with _staged(config) as staging:
        try:
            for listed, wanted, prefix in parts:
                taken = snapshot.take_snapshot(listed, wanted, staging / prefix, pool)
                files |= {prefix + name: digest for name, digest in taken.items()}
        except DropChangedError as error:
            message = f"{source} changed while it was copied."
            raise StageError("changed", message, "Submit it once it is written.") from error
        return _queue(config, queue, drop, source, files, staging)


def _link_or_copy(source: str, target: str) -> None:
    """A file of the pool gets one more link. Any other is copied."""
    with contextlib.suppress(OSError):
        if Path(source).stat().st_nlink > 1:
            os.link(source, target)
            return
    shutil.copyfile(source, target)


def _changed_base(config: Config, job: Job, kept: Path) -> Path | None:
    """An adapter's base outside the inbox is no part of the snapshot."""
    options = config.model
    if name := job.drop.options:
        with contextlib.suppress(ConfigError):  # The new job will explain that.
            options = load_options(config, kept / name, name)
    is_adapter = f"{job.drop.source}/{ADAPTER_CONFIG}" in job.files
    if not is_adapter or not (base := Path(options.base or "")).is_absolute():
        return None
    queued = datetime.fromisoformat(job.created_at).timestamp()
    has_changed = any(file.stat().st_ctime > queued for file in base.glob("*") if file.is_file())
    return base if has_changed else None


def rebuild(config: Config, queue: Queue, job_id: int, source: str) -> Job:
    """A new job on a finished job's snapshot, or LookupError."""
    old, kept = queue.find(job_id), config.paths.job(job_id) / SNAPSHOT
    if not kept.is_dir():
        raise LookupError("its snapshot was pruned; drop it again")
    if base := _changed_base(config, old, kept):
        raise LookupError(f"its base, {base}, has changed since; submit the adapter again")
    disk.require_room(config.paths.state, disk.total_bytes(kept))
    with _staged(config) as staging:
        shutil.copytree(kept, staging, copy_function=_link_or_copy)
        sync_tree(staging)
        place = functools.partial(positions.beside, job_id)
        return _queue(config, queue, old.drop, source, old.files, staging, place)
