"""Queue jobs that do not come through the inbox: a model from anywhere, and a stale one again."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from onnxd.config import Config
from onnxd.executors.turns import between_timings
from onnxd.inbox import snapshot
from onnxd.inbox.group import Group, find_drops
from onnxd.inbox.listing import DropChangedError, Listing, list_inbox
from onnxd.messages import SNAPSHOT, Drop, StageError
from onnxd.outbox.publish import sync_tree
from onnxd.pipeline import storage
from onnxd.store.queue import Job, Queue

SUBMITTED = "submitted"
_FOLDER_PARTS = ("model.py", "onnxd.toml", "samples.npz", "samples", "config.json")


def _drops(
    config: Config, root: Path, enters: Callable[[str], bool]
) -> tuple[Listing, list[Group]]:
    # Whoever submits reads with their own rights, so their links may lead anywhere.
    ignore, most = config.inbox.ignore, config.limits.drop_files
    ignore = tuple(pattern for pattern in ignore if root == config.paths.inbox)
    listing = list_inbox(root, ignore, [Path("/")], most, enters)
    return listing, find_drops(listing)


def find(config: Config, path: Path) -> tuple[Listing, list[Group]]:
    """The drops that `path` would be in an inbox, with the parts that lie around it."""
    folder, stem = path.parent, path.name.partition(".")[0]
    has_own_parts = any((folder / f"{stem}{end}").exists() for end in (".py", ".toml", ".npz"))
    in_drop = any((folder / part).exists() for part in _FOLDER_PARTS) or stem == "model"
    if path.is_dir():
        in_drop = path.name.startswith("checkpoint-")
    elif has_own_parts and stem not in ("model", "train"):
        in_drop = False
    if in_drop and folder.name:
        listing, groups = _drops(config, folder.parent, folder.name.__eq__)
    else:
        listing, groups = _drops(config, folder, lambda n: n == path.name or n.endswith(".samples"))
        # External data may lie in a folder beside the file.
        if lacking := {part.partition("/")[0] for group in groups for part in group.missing}:
            wanted = {path.name, *lacking}
            listing, groups = _drops(
                config, folder, lambda n: n in wanted or n.endswith(".samples")
            )
    name = path.relative_to(listing.root).as_posix()
    own = [group for group in groups if f"{group.drop.source}/".startswith(f"{name}/")]
    # Or it is the weights of a Hugging Face folder, or a shard.
    own = own or [group for group in groups if name in group.files][:1]
    if not own:
        hint = "Give an ONNX file, a checkpoint, a training script, or a folder that holds one."
        raise StageError("unknown-format", f"{path} is no model that onnxd knows.", hint)
    return listing, own


@contextlib.contextmanager
def _staged(config: Config) -> Iterator[Path]:
    (parent := config.paths.state / SUBMITTED).mkdir(0o750, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent) as scratch, between_timings(config.lock):
        yield Path(scratch, SNAPSHOT)


def _queue(
    config: Config, queue: Queue, drop: Drop, source: str, files: dict[str, str], staging: Path
) -> Job:
    def keep(job: Job) -> None:
        storage.place_snapshot(staging, config.paths.job(job.id))

    sync_tree(staging)
    return queue.submit(drop, source, snapshot.drop_digest(files), files, keep)


def submit(config: Config, queue: Queue, listing: Listing, group: Group, name: str | None) -> Job:
    group = replace(group, drop=replace(group.drop, model=name or group.drop.model))
    snapshot.check(listing, group, config.limits)
    storage.require_room(config.paths.state, snapshot.size(listing, group))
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
    storage.require_room(config.paths.state, storage.total_bytes(kept))
    with _staged(config) as staging:
        shutil.copytree(kept, staging)
        return _queue(config, queue, old.drop, source, old.files, staging)
