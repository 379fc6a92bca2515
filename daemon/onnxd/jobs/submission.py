"""Queue jobs that do not come through the inbox: a model from anywhere, and a stale one again."""

from __future__ import annotations

import contextlib
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

from onnxd.config import Config
from onnxd.executors.machine_lock import between_timings
from onnxd.files import sync_tree
from onnxd.inbox import snapshot
from onnxd.inbox.group import Group, find_drops, model_stem
from onnxd.inbox.listing import DropChangedError, Listing, list_inbox
from onnxd.messages import SNAPSHOT, Drop, StageError
from onnxd.store import disk
from onnxd.store.queue import Job, Queue

_Found = tuple[Listing, list[Group]]
_FOLDER_PARTS = ("model.py", "onnxd.toml", "samples.npz", "samples")
_OWN_PARTS = (".py", ".toml", ".npz", ".samples")
# Names that say nothing of the model, so the folder around them does.
_PLAIN = re.compile(r"(pytorch_)?model(-\d{5}-of-\d{5})?|checkpoint-\d+|checkpoints|onnx")


def _drops(config: Config, path: Path, top: Path, beside: Collection[str] = ()) -> _Found:
    """Those at `path`, if the folder that holds `top` were the inbox."""

    def enters(name: str) -> bool:
        return name in (top.name, *beside) or (top == path and name.endswith(".samples"))

    # Whoever submits reads with their own rights, so their links may lead anywhere.
    listing = list_inbox(top.parent, (), [Path("/")], config.limits.drop_files, enters)
    name, groups = path.relative_to(top.parent).as_posix(), find_drops(listing)
    own = [group for group in groups if f"{group.drop.source}/".startswith(f"{name}/")]
    # Or it is the weights of a Hugging Face folder, or a shard.
    whole = [g for g in groups if name in g.files and g.drop.kind != "script" and model_stem(name)]
    return listing, own or whole[:1]


def _enclosing(path: Path) -> Path | None:
    """The folder that a user would drop whole, if `path` is only a part of one."""
    folder, stem = path.parent, model_stem(path.name) or path.stem
    if not _PLAIN.fullmatch(stem):
        has_own = any((folder / f"{stem}{ending}").exists() for ending in _OWN_PARTS)
        if path.is_dir() or (has_own and path.name != "train.py"):
            return None
    elif path.is_dir() and not stem.startswith("checkpoint"):
        return None
    if _PLAIN.fullmatch(folder.name) and folder.name != "model":
        folder = folder.parent
    is_drop = _PLAIN.fullmatch(stem) or any((folder / part).exists() for part in _FOLDER_PARTS)
    return folder if (is_drop or path.name == "train.py") and folder.name else None


def find(config: Config, path: Path) -> _Found:
    """The drops that `path` would be in an inbox, with the parts that lie around it."""
    if (folder := _enclosing(path)) and (found := _drops(config, path, folder))[1]:
        return found
    listing, groups = _drops(config, path, path)
    # External data may lie in a folder beside the file.
    if lacking := {part.partition("/")[0] for group in groups for part in group.missing}:
        listing, groups = _drops(config, path, path, lacking)
    if not groups:
        hint = "Give an ONNX file, a checkpoint, a training script, or a folder that holds one."
        raise StageError("unknown-format", f"{path} is no model that onnxd knows.", hint)
    if folder and _PLAIN.fullmatch(groups[0].drop.model):
        groups = [named(group, folder.name) for group in groups]
    return listing, groups


def named(group: Group, model: str) -> Group:
    return replace(group, drop=replace(group.drop, model=model))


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
