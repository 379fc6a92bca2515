"""The drops at any path, as if the folder around them were the inbox."""

import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from onnxd.config import Config
from onnxd.inbox import references
from onnxd.inbox.group import Group, find_drops
from onnxd.inbox.listing import Listing, list_inbox
from onnxd.inbox.parts import PART_NAMES, is_samples_folder, model_stem, names_for
from onnxd.messages import StageError

_Found = tuple[Listing, list[Group]]
# Names that say nothing of the model, which is then named after the folder around them.
_GENERIC_NAME = re.compile(r"(pytorch_)?model(-\d{5}-of-\d{5})?|checkpoint-\d+|checkpoints|onnx")


def _drops(config: Config, path: Path, top: Path, beside: Collection[str] = ()) -> _Found:
    """The drops at `path`, if the folder that holds `top` were the inbox."""

    def enters(name: str) -> bool:
        return name in (top.name, *beside) or (top == path and is_samples_folder(name))

    # Whoever submits reads with their own rights, so their links may lead anywhere.
    listing = list_inbox(top.parent, (), [Path("/")], config.limits.drop_files, enters)
    name, groups = path.relative_to(top.parent).as_posix(), find_drops(listing)
    inside = [group for group in groups if f"{group.drop.source}/".startswith(f"{name}/")]
    if inside or not model_stem(name):
        return listing, inside
    # The path may be a Hugging Face folder's weights, or a shard.
    holders = [group for group in groups if name in group.files and group.drop.kind != "script"]
    return listing, holders[:1]


def _has_parts(folder: Path, stem: str | None) -> bool:
    """Whether `folder` holds a part for the model `stem`, or with no stem, for all its models."""
    present = {path.name.casefold() for path in folder.glob("*")}
    names = (name for part in PART_NAMES for name in names_for(part, stem, in_folder=not stem))
    return not present.isdisjoint(map(str.casefold, names))


def _enclosing(path: Path) -> Path | None:
    """The folder that a user would drop whole, if `path` is only a part of one."""
    folder, stem = path.parent, model_stem(path.name) or path.stem
    if not _GENERIC_NAME.fullmatch(stem):
        if path.is_dir() or (_has_parts(folder, stem) and path.name != "train.py"):
            return None
    elif path.is_dir() and not stem.startswith("checkpoint"):
        return None
    if _GENERIC_NAME.fullmatch(folder.name) and folder.name != "model":
        folder = folder.parent
    is_drop = _GENERIC_NAME.fullmatch(stem) or _has_parts(folder, None)
    return folder if (is_drop or path.name == "train.py") and folder.name else None


def find(config: Config, path: Path) -> _Found:
    """The drops that `path` would be in an inbox, with the parts that lie around it."""
    if folder := _enclosing(path):
        listing, groups = _drops(config, path, folder)
        if groups:
            return listing, groups
    listing, groups = _drops(config, path, path)
    # External data, or an adapter's base, may lie in a folder beside it.
    lacking = {part.partition("/")[0] for group in groups for part in group.missing}
    for group in groups:
        if base := references.options(listing, group.drop.options or "").get("base"):
            lacking.add(str(base).removeprefix("../").partition("/")[0])
    if lacking:
        listing, groups = _drops(config, path, path, lacking)
    if not groups:
        hint = "Give an ONNX file, a checkpoint, a training script, or a folder that holds one."
        raise StageError("unknown-format", f"{path} is no model that onnxd knows.", hint)
    if folder and _GENERIC_NAME.fullmatch(groups[0].drop.model):
        groups = [named(group, folder.name) for group in groups]
    return listing, groups


def named(group: Group, model: str) -> Group:
    return replace(group, drop=replace(group.drop, model=model))
